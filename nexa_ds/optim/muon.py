"""Muon: Nesterov momentum, orthogonalised, so that a step moves a matrix equally far in every direction.

A gradient is dominated by a few directions, and Adam's step is too. Muon (Jordan et al., 2024) replaces the momentum
U S V' by U V', which five Newton-Schulz iterations approximate with matmuls alone. That needs whole matrices, where
ZeRO holds slices: `matrix_shards.py` brings them together.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of the quintic, which takes singular values to between 0.7 and 1.2
_ITERATIONS = 5
_TINY_NORM = 1e-12  # below this a matrix counts as 0, as behind an output projection that starts at 0


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Orthogonalise each of [..., rows, columns], and scale it so that its elements' root mean square is near 1."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x.mT if tall else x  # the Gram matrix of the shorter side is the cheaper
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=_TINY_NORM)
    a, b, c = _COEFFICIENTS
    for left in reversed(range(_ITERATIONS)):
        scale = 1.0 if left else x.shape[2] ** 0.5
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a * scale, alpha=scale)
    return (x.mT if tall else x).reshape(matrices.shape)


def _muon_step(
    param: Tensor, momentum: Tensor, group: dict[str, Any], orthogonalise: Callable[[Tensor], Tensor]
) -> None:
    """Update `param` and `momentum` in place, from a gradient that is already clipped."""
    assert param.grad is not None
    momentum.lerp_(param.grad, 1 - group["momentum"])
    update = orthogonalise(param.grad.lerp(momentum, group["momentum"]))
    param.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"] * group["muon_scale"])
