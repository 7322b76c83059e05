"""The arguments of `nexa pretrain` and `Trainer`, and the config that they describe."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nexa_ds.arguments import _check_number, _path, _paths
from nexa_ds.checkpoint.store import checkpoints_of, stored_architecture
from nexa_ds.config import RunConfig, load_config, parse_config
from nexa_ds.config.loading import _recipe_version_in
from nexa_ds.errors import InputError, require


@dataclass(frozen=True)
class Request:
    """What to train, on what, and where. The fields are the flags of `nexa pretrain`."""

    out: Path
    config: str = "tiny"
    overrides: tuple[str, ...] = ()
    data: tuple[str, ...] = ()
    stop_after: int | None = None
    init_from: Path | None = None
    allow_changes: bool = False

    def load_config(self) -> RunConfig:
        """Load the config. With `init_from`, the model's shape defaults to that model's.

        A run that has begun keeps the version of the shipped recipe that it began with. A new one from
        trained weights takes v1: v2's rates are for its own starting sizes, and would erase what those weights know.
        """
        manifests = [directory / "manifest.json" for directory in reversed(checkpoints_of(self.out).values())]
        version = _recipe_version_in([*manifests, self.out / "config.json"])
        if self.init_from is None:
            return _with_monitors(load_config(self.config, self.overrides, recipe_version=version))
        model = self._inherited_model(self.init_from)
        unset = 2**31 - 1
        base = {"nexa": {"model": model | {"max_position_embeddings": unset}}}
        config = load_config(self.config, self.overrides, base, version or 1)
        if config.nexa.model.max_position_embeddings == unset:
            context = max(model["max_position_embeddings"], config.nexa.batch.seq_len)
            config = parse_config(config.model_dump(), [f"nexa.model.max_position_embeddings={context}"])
        return _with_monitors(config)

    def _inherited_model(self, source: Path) -> dict[str, Any]:
        # A resumed run has no further need of its source, which may have been pruned since.
        return stored_architecture(
            self.out if checkpoints_of(self.out) and not source.exists() else source
        ).model_dump()


def _request(
    config: object,
    data: object,
    out: object,
    steps: int | None,
    overrides: Mapping[str, Any] | Sequence[str] | None,
    stop_after: int | None,
    init_from: object,
    allow_changes: bool,
    time_limit: float | None,
) -> Request:
    """Check the arguments of `Trainer`, and put them in the command line's form."""
    _check_number("steps", steps, 1)
    _check_number("stop_after", stop_after, 1)
    _check_number("time_limit", time_limit, 0.0)
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items()]
    settings: list[Any] = list(overrides) if isinstance(overrides, list | tuple) else [overrides] * bool(overrides)
    if not all(isinstance(setting, str) for setting in settings):
        raise InputError(f'overrides is {overrides!r:.80}. Pass a dictionary, such as {{"nexa.seed": 1}}.')
    flags = {"nexa.steps": steps, "nexa.time_limit_minutes": time_limit}
    settings += [f"{key}={value}" for key, value in flags.items() if value is not None]
    name = _path("config", config).stem
    run = Path("runs", name) if out is None else _path("out", out)
    source = None if init_from is None else _path("init_from", init_from)
    return Request(run, str(config), tuple(settings), _paths("data", data), stop_after, source, allow_changes)


def _with_monitors(config: RunConfig) -> RunConfig:
    for name in ("tensorboard", "wandb"):
        if getattr(config, name).enabled:
            require(name, name)
    return config
