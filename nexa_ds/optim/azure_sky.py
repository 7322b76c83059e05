"""Azure Sky: AdamW plus annealed parameter noise."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch.optim.adamw import adamw

from nexa_ds.keys import blocks, key64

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
    """AdamW with annealed Gaussian noise on the parameters.

    After AdamW's update at step t, it adds `lr * temperature * exploration(t)` times standard normal noise. The noise
    is a function of seed, step, parameter and element, with no RNG state, so it is the same on any device, under any
    partitioning and after a resume.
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
    ) -> None:
        settings = {
            "lr": lr,
            "eps": eps,
            "weight_decay": weight_decay,
            "temperature": temperature,
            "explore_steps": explore_steps,
        }
        for name, value in settings.items():
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value}")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be at least 0 and below 1, not {betas}")
        super().__init__(params, {**settings, "betas": betas, "seed": seed, "fused": fused})
        # ZeRO hands over flat partitions. The trainer records here which parameters they hold.
        self.spans: dict[torch.Tensor, Sequence[Span]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("spans", {})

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
            self._descend(group, list(moving))
            for param, name in moving.items():
                self._explore(group, param, name)
        return loss

    def _descend(self, group: dict[str, Any], params: list[Any]) -> None:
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

    def _explore(self, group: dict[str, Any], param: torch.Tensor, name: str) -> None:
        step = group.get("update") or int(self.state[param]["step"])  # the trainer's count avoids a host sync
        size = float(group["lr"]) * group["temperature"] * exploration(step, group["explore_steps"])
        if not size:
            return
        spans = [(name, 0, param.numel(), 0)]
        if param in self.spans:
            spans = [(span.name, span.start, span.length, span.offset) for span in self.spans[param]]
        table, flat = _normal_table(param.device), param.reshape(-1)
        targets, noise = [], []
        for key, start, length, offset in spans:
            for block, within, done, count in blocks(start, length, _BLOCK):
                at = key64(group["seed"], step, key, block) % _TABLE + within
                targets.append(flat[offset + done : offset + done + count])
                noise.append(table[at : at + count])
        if targets:
            torch._foreach_add_(targets, noise, alpha=size)
        if flat.data_ptr() != param.data_ptr():  # a strided parameter was copied by reshape
            param.copy_(flat.view(param.shape))


@cache
def _normal_table(device: torch.device) -> torch.Tensor:
    """A circular table of normal values with mean exactly 0. A block's noise is a hashed window: one addition."""
    half = np.random.RandomState(0).standard_normal(_TABLE // 2).astype(np.float32)  # a stream that NumPy has frozen
    return torch.from_numpy(np.concatenate([half, -half, half[:_BLOCK]])).to(device)
