"""Azure Sky: AdamW, or in V2 Muon, plus annealed parameter noise."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch.optim.adamw import adamw

from nexa_ds.keys import blocks, key64
from nexa_ds.optim.muon import muon_step, orthogonalised

_BLOCK, _TABLE = 2**20, 2**22
_STEEPNESS = 12.0


class Span(Protocol):
    """A slice of a flat ZeRO partition: `length` elements of the parameter `name`, from `start`, held at `offset`."""

    @property
    def name(self) -> str: ...
    @property
    def start(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def offset(self) -> int: ...


def exploration(step: int, explore_steps: int) -> float:
    """The noise schedule: a sigmoid from 1 at step 0 to exactly 0 at `explore_steps`."""
    if step >= explore_steps:
        return 0.0
    edge = math.tanh(_STEEPNESS / 4)
    return (1 - math.tanh(_STEEPNESS / 2 * (step / explore_steps - 0.5)) / edge) / 2


class AzureSky(torch.optim.Optimizer):
    """AdamW or Muon, with annealed Gaussian noise on the parameters.

    After the update at step t, it adds `lr * temperature * exploration(t)` times standard normal noise. With
    `noise="update"`, each element's own update takes the place of `lr`. The noise is a function of seed, step,
    parameter and element, with no RNG state, so no device, partitioning or resume changes it.

    With `base="muon"`, Muon updates each matrix, and each of a stack of them, by about `lr * muon_scale` an element.
    Vectors keep AdamW. So should embeddings, heads and routers: put them in a group with `"base": "adamw"`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        temperature: float = 0.3,
        explore_steps: int = 1000,
        seed: int = 0,
        *,
        fused: bool | None = None,
        base: str = "adamw",
        momentum: float = 0.95,
        muon_scale: float = 0.2,
        noise: str = "weights",
    ) -> None:
        settings = {
            "lr": lr,
            "eps": eps,
            "weight_decay": weight_decay,
            "temperature": temperature,
            "explore_steps": explore_steps,
            "muon_scale": muon_scale,
        }
        for name, value in settings.items():
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value}")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be at least 0 and below 1, not {betas}")
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be at least 0 and below 1, not {momentum}")
        more = {"betas": betas, "seed": seed, "fused": fused, "base": base, "momentum": momentum, "noise": noise}
        super().__init__(params, settings | more)
        # ZeRO hands over flat partitions. The trainer records here which parameters they hold.
        self.spans: dict[torch.Tensor, Sequence[Span]] = {}
        self.matrices: dict[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]] = {}  # orthogonalises a partition

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for name, known in (("base", ("adamw", "muon")), ("noise", ("weights", "update"))):
            if (value := (self.defaults | param_group)[name]) not in known:
                raise ValueError(f"{name} must be {' or '.join(known)}, not {value!r}")
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("spans", {})
        self.__dict__.setdefault("matrices", {})
        for group in (self.defaults, *self.param_groups):  # a saved state may be older than these settings
            group.setdefault("base", "adamw")
            group.setdefault("noise", "weights")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        first = 0
        for group in self.param_groups:
            names = group.get("param_names") or range(first, first + len(group["params"]))
            first += len(group["params"])
            moving = {
                param: str(name) for name, param in zip(names, group["params"], strict=True) if param.grad is not None
            }
            before = {param: param.clone() for param in moving if group["noise"] == "update" and group["temperature"]}
            self._descend(group, list(moving))
            for param, name in moving.items():
                self._explore(group, param, name, before.get(param))
        return loss

    def _descend(self, group: dict[str, Any], params: list[Any]) -> None:
        others = []
        for param in params:
            if group["base"] == "muon" and (param.ndim > 1 or param in self.matrices):
                state = self.state[param]
                if not state:
                    state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(param))
                state["step"] += 1
                muon_step(param, state["exp_avg"], group, self.matrices.get(param, orthogonalised))
            else:
                others.append(param)
        self._adamw_step(group, others)

    def _adamw_step(self, group: dict[str, Any], params: list[Any]) -> None:
        for param in params:
            if not self.state[param]:
                step = torch.zeros((), device=param.device if group["fused"] else "cpu")
                self.state[param].update(step=step, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
        means, squares, steps = (
            [self.state[param][key] for param in params] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        adamw(
            params,
            [param.grad for param in params],
            means,
            squares,
            [],
            steps,
            fused=group["fused"],
            has_complex=any(param.is_complex() for param in params),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def _explore(self, group: dict[str, Any], param: torch.Tensor, name: str, before: torch.Tensor | None) -> None:
        step = group.get("update") or int(self.state[param]["step"])  # the trainer's count avoids a host sync
        rate = float(group["lr"]) if before is None else 1.0
        size = rate * group["temperature"] * exploration(step, group["explore_steps"])
        if not size:
            return
        spans = [(name, 0, param.numel(), 0)]
        if param in self.spans:
            spans = [(span.name, span.start, span.length, span.offset) for span in self.spans[param]]
        table = _normal_table(param.device)
        flat = param.reshape(-1) if before is None else param.new_zeros(param.numel())
        targets, noise = [], []
        for key, start, length, offset in spans:
            for block, within, done, count in blocks(start, length, _BLOCK):
                at = key64(group["seed"], step, key, block) % _TABLE + within
                targets.append(flat[offset + done : offset + done + count])
                noise.append(table[at : at + count])
        if targets:
            torch._foreach_add_(targets, noise, alpha=size)
        if before is not None:
            param.addcmul_(flat.view(param.shape), param - before)
        elif flat.data_ptr() != param.data_ptr():  # a strided parameter was copied by reshape
            param.copy_(flat.view(param.shape))


@cache
def _normal_table(device: torch.device) -> torch.Tensor:
    """A circular table of normal values with mean exactly 0. A block's noise is a hashed window: one addition."""
    half = np.random.RandomState(0).standard_normal(_TABLE // 2).astype(np.float32)  # a stream that NumPy has frozen
    return torch.from_numpy(np.concatenate([half, -half, half[:_BLOCK]])).to(device)
