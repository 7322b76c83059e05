"""The training state, apart from tensors."""

from dataclasses import dataclass, field, replace
from typing import Any

from nexa_ds.dispatch.order import Position
from nexa_ds.optim.guard import History


@dataclass(frozen=True)
class Progress:
    """All that a run carries from step to step besides weights and optimizer state. Checkpoints hold it as JSON."""

    cursor: tuple[Position, ...]  # the dataloader's position in each domain
    router_load: list[list[float]]  # [layer][expert]: each expert's share of the tokens in the latest update
    step: int = 0
    updates: int = 0  # steps that were not skipped
    tokens: int = 0
    history: History = History()
    loss_scale: dict[str, float] = field(default_factory=dict)
    val_loss: float | None = None  # if measured at this step

    @classmethod
    def start(cls, domains: int, layers: int, experts: int) -> "Progress":
        return cls((Position(),) * domains, [[1 / experts] * experts] * layers)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Progress":
        cursor = tuple(Position(*position) for position in saved["cursor"])
        history = History(**{name: tuple(values) for name, values in saved["history"].items()})
        return replace(cls(**saved), cursor=cursor, history=history)
