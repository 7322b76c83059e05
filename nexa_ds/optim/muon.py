"""Muon: Nesterov momentum, orthogonalised, so that a step moves a matrix equally far in every direction.

A gradient is dominated by a few directions, and Adam's step is too. Muon (Jordan et al., 2024) replaces the momentum
U S V' by U V', which five Newton-Schulz iterations approximate with matmuls alone.

That needs whole matrices, where ZeRO holds slices. A matrix that a rank holds whole stays there. One that is split goes
to whichever of its holders has the least work, and comes back, in two all-to-alls a partition. Under ZeRO-1 and 2 those
are only the matrices at a partition's edges.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nexa_ds.keys import blocks

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of the quintic, which takes singular values to between 0.7 and 1.2
_ITERATIONS = 5
_TINY_NORM = 1e-12  # below this a matrix counts as 0, as behind an output projection that starts at 0
_BATCH_ELEMENTS = {"cpu": 2**19, "cuda": 2**25}  # a CPU's batch stays in its cache; a GPU's takes few launches
_Held = Sequence[Sequence[tuple[str, int, int, int]]]  # by rank: (parameter, start, length, offset in the partition)


def orthogonalised(matrices: Tensor) -> Tensor:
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


def muon_step(
    param: Tensor, momentum: Tensor, group: dict[str, Any], orthogonalise: Callable[[Tensor], Tensor]
) -> None:
    """Update `param` and `momentum` in place, from a gradient that is already clipped."""
    assert param.grad is not None
    momentum.lerp_(param.grad, 1 - group["momentum"])
    update = orthogonalise(param.grad.lerp(momentum, group["momentum"]))
    param.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"] * group["muon_scale"])


class _Slice(NamedTuple):
    """`length` elements of a matrix, at `offset` in the partition of `rank`."""

    rank: int
    offset: int
    length: int


class _Matrix(NamedTuple):
    """A weight matrix, or one expert's: its slices in order, and the rank that orthogonalises it."""

    shape: tuple[int, ...]
    slices: list[_Slice]
    worker: int


def _share_out(held: _Held, shapes: Mapping[str, Sequence[int]]) -> list[_Matrix]:
    """Give each matrix a worker. Every rank computes the same list."""
    found: dict[tuple[str, int], dict[int, _Slice]] = defaultdict(dict)
    for rank, spans in enumerate(held):
        for name, start, length, offset in spans:
            for index, within, done, count in blocks(start, length, math.prod(shapes[name][-2:])):
                found[name, index][within] = _Slice(rank, offset + done, count)
    work, matrices = [0] * len(held), []
    for (name, _), parts in sorted(found.items(), key=lambda item: len(item[1])):  # those with no choice come first
        shape, slices = tuple(shapes[name][-2:]), [parts[within] for within in sorted(parts)]
        assert sum(part.length for part in slices) == math.prod(shape), f"{name} is spread over several partitions"
        worker = min((part.rank for part in slices), key=work.__getitem__)
        work[worker] += math.prod(shape) * min(shape)
        matrices.append(_Matrix(shape, slices, worker))
    return matrices


class ShardedMatrices:
    """Orthogonalises a flat partition. All ranks call it together, each with its own partition of the same group.

    The work is done on `device` and in `dtype`, also when the partition is offloaded.
    """

    def __init__(
        self, held: _Held, shapes: Mapping[str, Sequence[int]], rank: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._device, self._dtype, self._rank = device, dtype, rank
        matrices = _share_out(held, shapes)
        self._any_is_split = any(len(matrix.slices) > 1 for matrix in matrices)
        self._lent: list[list[_Slice]] = [[] for _ in held]  # by worker
        self._borrowed = [0] * len(held)  # elements, by holder
        self._work: dict[tuple[int, ...], list[list[_Slice]]] = defaultdict(list)  # by shape
        for shape, slices, worker in matrices:
            if worker != rank:
                self._lent[worker] += [part for part in slices if part.rank == rank]
                continue
            self._work[shape].append([part if part.rank == rank else self._borrow(part) for part in slices])

    def _borrow(self, part: _Slice) -> _Slice:
        """Give a slice its place in what its holder sends."""
        self._borrowed[part.rank] += part.length
        return part._replace(offset=self._borrowed[part.rank] - part.length)

    def __call__(self, direction: Tensor) -> Tensor:
        flat = direction.to(self._device, self._dtype)
        lent = [flat.narrow(0, part.offset, part.length) for parts in self._lent for part in parts]
        lent_sizes = [sum(part.length for part in parts) for parts in self._lent]
        outgoing, incoming = torch.cat([flat[:0], *lent]), flat.new_empty(sum(self._borrowed))
        if self._any_is_split:
            dist.all_to_all_single(incoming, outgoing, self._borrowed, lent_sizes)
        sources = list(incoming.split(self._borrowed))
        sources[self._rank] = flat
        for shape, matrices in self._work.items():
            size = max(1, _BATCH_ELEMENTS[self._device.type] // math.prod(shape))
            for first in range(0, len(matrices), size):
                parts = [part for slices in matrices[first : first + size] for part in slices]
                views = [sources[part.rank].narrow(0, part.offset, part.length) for part in parts]
                _scatter(orthogonalised(torch.cat(views).view(-1, *shape)), views)
        if self._any_is_split:
            dist.all_to_all_single(outgoing, incoming, lent_sizes, self._borrowed)
            _scatter(outgoing, lent)
        return flat.to(direction.device)


def _scatter(values: Tensor, views: list[Tensor]) -> None:
    if views:
        torch._foreach_copy_(views, values.reshape(-1).split([len(view) for view in views]))
