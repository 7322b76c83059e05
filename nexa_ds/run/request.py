"""The arguments of `nexa pretrain` and `Trainer`, and the config that they describe."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nexa_ds.arguments import as_path, as_paths, check_number
from nexa_ds.checkpoint.store import checkpoints_of, newest_manifest
from nexa_ds.config import RunConfig
from nexa_ds.config.loading import recipe_version_in
from nexa_ds.errors import InputError, require
from nexa_ds.hf.hub import is_hub_name
from nexa_ds.ingest.inputs.listing import split_domain_name
from nexa_ds.run.init_source import InitSource, keys_to_fit, new_config
from nexa_ds.run.saved import branch_points, inherited_config, parse_branch, record_of


@dataclass(frozen=True)
class Request:
    """What to train, on what, and where. The fields are the flags of `nexa pretrain`."""

    out: Path
    config: str | None = "tiny"  # None is the run's own settings, or its parent's, or else tiny or upcycle
    overrides: tuple[str, ...] = ()
    data: tuple[str, ...] = ()
    stop_after: int | None = None
    init_from: Path | None = None
    allow_changes: bool = False
    branch_from: str | None = None
    anneal: int | None = None

    def load_config(self, ranks: int = 1) -> RunConfig:
        """Load the config, for a job of `ranks`. With `init_from`, the model's shape defaults to that model's.

        A run that has begun keeps the version of the shipped recipe that it began with.
        """
        own = list(checkpoints_of(self.out).values())[::-1]
        if self.config is None and (saved := self._saved_settings(own)):
            return _with_monitors(inherited_config(saved, self.overrides, ranks, bool(self.branch_from and not own)))
        points = branch_points(self.branch_from) if self.branch_from and not own else own
        version = recipe_version_in([*(point / "manifest.json" for point in points), self.out / "config.json"])
        was_fine_tuned = points and newest_manifest(points[0]).get("init_from")
        # A run that has begun keeps its own model. Its source may be gone, or may read differently now.
        if points and (self.init_from or was_fine_tuned):
            source: InitSource | None = InitSource.continuing(self.out if own else points[0])
        else:
            source = InitSource.at(self.init_from) if self.init_from else None
        fitted = next(filter(None, map(newest_manifest, points)), {}).get("fitted", {}) if points else None
        return _with_monitors(new_config(self.config, self.overrides, source, version, fitted))

    @property
    def names_a_run(self) -> bool:
        """False for the short form of the command, which goes on with whatever `out` holds."""
        return bool(self.config or self.data or self.init_from or self.branch_from)

    def keys_to_fit(self) -> list[str]:
        """For a new run, the keys that are left to follow its corpus. Saved settings have been fitted already."""
        if self._earlier_request():
            return []
        return keys_to_fit(self.config, self.overrides, None)

    def _saved_settings(self, own: list[Path]) -> dict[str, Any] | None:
        if own:
            return record_of(self.out).get("config")
        if self.branch_from:
            return next(filter(None, map(newest_manifest, branch_points(self.branch_from))), {}).get("config")
        return self._earlier_request().get("config")

    def _earlier_request(self) -> dict[str, Any]:
        """What a run was started with that has saved no checkpoint yet, if this request names nothing of its own."""
        if self.names_a_run or checkpoints_of(self.out):
            return {}
        return record_of(self.out).get("request", {})

    def as_last_started(self) -> "Request":
        if not (earlier := self._earlier_request()):
            return self
        source = Path(earlier["init_from"]) if earlier["init_from"] else None
        data, branch_from, anneal = tuple(earlier["data"]), earlier["branch_from"], earlier["anneal"]
        return replace(self, data=data, init_from=source, branch_from=branch_from, anneal=anneal)

    def sources(self) -> dict[str, Any]:
        """Where its text and weights come from, as they would be named from any working directory."""
        source = self.init_from
        return {
            "data": list(map(_absolute_input, self.data)),
            "init_from": source and (str(source) if is_hub_name(source) else os.path.abspath(source)),
            "branch_from": self.branch_from and os.path.abspath(self.branch_from),
            "anneal": self.anneal,
        }


def checked_request(
    config: object,
    data: object,
    out: object,
    steps: int | None,
    overrides: Mapping[str, Any] | Sequence[str] | None,
    stop_after: int | None,
    init_from: object,
    allow_changes: bool,
    time_limit: float | None,
    branch_from: object = None,
    anneal: int | None = None,
) -> Request:
    """Check the arguments of `Trainer`, and put them in the command line's form."""
    check_number("steps", steps, 1)
    check_number("stop_after", stop_after, 1)
    check_number("time_limit", time_limit, 0.0)
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items()]
    settings: list[Any] = list(overrides) if isinstance(overrides, list | tuple) else [overrides] * bool(overrides)
    if not all(isinstance(setting, str) for setting in settings):
        raise InputError(f'overrides is {overrides!r:.80}. Pass a dictionary, such as {{"nexa.seed": 1}}.')
    flags = {"nexa.steps": steps, "nexa.time_limit_minutes": time_limit}
    settings += [f"{key}={value}" for key, value in flags.items() if value is not None]
    _check_branch(branch_from, anneal, init_from, out, settings)
    name = "tiny" if config is None else as_path("config", config).stem
    run = Path("runs", name) if out is None else as_path("out", out)
    source = None if init_from is None else as_path("init_from", init_from)
    parent = None if branch_from is None else str(as_path("branch_from", branch_from))
    named, paths = None if config is None else str(config), as_paths("data", data)
    return Request(run, named, tuple(settings), paths, stop_after, source, allow_changes, parent, anneal)


def _check_branch(branch_from: object, anneal: int | None, init_from: object, out: object, settings: list[str]) -> None:
    check_number("anneal", anneal, 1)
    if branch_from is None:
        if anneal:
            raise InputError("--anneal makes a branch. Pass --branch-from RUN, and a new --out.")
        return
    if init_from is not None:
        raise InputError("--branch-from and --init-from exclude each other. Pass one.")
    if out is None:
        raise InputError("--branch-from needs --out, to name the new run.")
    parent, run = parse_branch(str(as_path("branch_from", branch_from)))[0].resolve(), as_path("out", out).resolve()
    if parent == run:
        raise InputError(f"--branch-from and --out both name {out}. A branch needs its own --out.")
    if anneal and (clash := [one for one in settings if one.startswith(("nexa.steps", "nexa.schedule"))]):
        raise InputError(f"--anneal sets the run's length and schedule, so {clash[0]} cannot hold. Leave one out.")


def _absolute_input(given: str) -> str:
    name, path = split_domain_name(given)
    return f"{name}={os.path.abspath(os.path.expanduser(path))}" if name else os.path.abspath(path)


def _with_monitors(config: RunConfig) -> RunConfig:
    for name in ("tensorboard", "wandb"):
        if getattr(config, name).enabled:
            require(name, name)
    return config
