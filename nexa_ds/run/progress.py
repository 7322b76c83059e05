"""The training state, apart from tensors."""

from dataclasses import dataclass, field, replace
from typing import Any

from nexa_ds.config.nexa_section import Nexa
from nexa_ds.dispatch.order import Position
from nexa_ds.optim.guard import Health, History
from nexa_ds.optim.schedule import Bridge, bridged_rate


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
    health: Health = Health()
    bridge: Bridge | None = None
    rollbacks: int = 0
    lowered_lr: float | None = None  # after a rollback, the peak rate in place of nexa.optimizer.lr

    @classmethod
    def start(cls, domains: int, layers: int, experts: int) -> "Progress":
        return cls((Position(),) * domains, [[1 / experts] * experts] * layers)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Progress":
        cursor = tuple(Position(*position) for position in saved["cursor"])
        history = History(**{name: tuple(values) for name, values in saved["history"].items()})
        health = Health(*saved["health"]) if "health" in saved else Health(healthy_step=saved["step"] - 1)
        bridge = Bridge(*saved["bridge"]) if saved.get("bridge") else None
        return replace(cls(**saved), cursor=cursor, history=history, health=health, bridge=bridge)

    def in_effect(self, nexa: Nexa) -> Nexa:
        """The settings, with the peak rate that a rollback chose."""
        if self.lowered_lr is None:
            return nexa
        return nexa.model_copy(update={"optimizer": nexa.optimizer.model_copy(update={"lr": self.lowered_lr})})

    def rate(self, nexa: Nexa, step: int) -> float:
        return bridged_rate(self.in_effect(nexa), step, self.bridge)
