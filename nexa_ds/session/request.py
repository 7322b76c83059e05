"""What the user asked `pretrain` for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.store import checkpoints_of, stored_architecture
from nexa_ds.config import RunConfig, load_config, parse_config
from nexa_ds.errors import require


@dataclass(frozen=True)
class Request:
    out: Path
    config: str = "tiny"
    overrides: tuple[str, ...] = ()
    data: tuple[str, ...] = ()
    stop_after: int | None = None
    init_from: Path | None = None
    allow_changes: bool = False

    def load_config(self) -> RunConfig:
        """With --init-from, the model is that one's, but for what the user's own file and flags say."""
        if self.init_from is None:
            return _with_monitors(load_config(self.config, self.overrides))
        model = self._inherited_model(self.init_from)
        unset = 2**31 - 1
        config = load_config(
            self.config, self.overrides, {"nexa": {"model": model | {"max_position_embeddings": unset}}}
        )
        if config.nexa.model.max_position_embeddings == unset:
            context = max(model["max_position_embeddings"], config.nexa.batch.seq_len)
            config = parse_config(config.model_dump(), [f"nexa.model.max_position_embeddings={context}"])
        return _with_monitors(config)

    def _inherited_model(self, source: Path) -> dict[str, Any]:
        # A resumed run has no further need of its source, which may have been pruned since.
        return stored_architecture(
            self.out if checkpoints_of(self.out) and not source.exists() else source
        ).model_dump()


def _with_monitors(config: RunConfig) -> RunConfig:
    for name in ("tensorboard", "wandb"):
        if getattr(config, name).enabled:
            require(name, name)
    return config
