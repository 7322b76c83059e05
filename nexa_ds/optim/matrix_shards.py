"""Orthogonalise the matrices in a flat ZeRO partition, each on one rank.

A matrix that a rank holds whole stays there. One that is split goes to whichever of its holders has the least work, and
comes back, in two all-to-alls a partition. Under ZeRO-1 and 2 those are only the matrices at a partition's edges.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nexa_ds.keys import blocks
from nexa_ds.optim.muon import _orthogonalised

_BATCH_ELEMENTS = {"cpu": 2**19, "cuda": 2**25}  # a CPU's batch stays in its cache; a GPU's takes few launches
_Held = Sequence[Sequence[tuple[str, int, int, int]]]  # by rank: (parameter, start, length, offset in the partition)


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


class _ShardedMatrices:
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
                _scatter(_orthogonalised(torch.cat(views).view(-1, *shape)), views)
        if self._any_is_split:
            dist.all_to_all_single(outgoing, incoming, lent_sizes, self._borrowed)
            _scatter(outgoing, lent)
        return flat.to(direction.device)


def _scatter(values: Tensor, views: list[Tensor]) -> None:
    if views:
        torch._foreach_copy_(views, values.reshape(-1).split([len(view) for view in views]))
