"""Batch chunks of similar length, for attention kernels without variable-length support."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from nexa_ds.batching.packing import to_device

_MULTIPLE = 32
_GROUP_TOKENS = 4096  # keeps a group's scores in the cache


class ChunkGroups:
    """Regroups a packed sequence into right-padded batches of equal length. Causal attention ignores the padding."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        rounded = [-(-length // _MULTIPLE) * _MULTIPLE for length in lengths]
        order = sorted(range(len(lengths)), key=rounded.__getitem__)
        self.shapes: list[tuple[int, int]] = []
        for length, members in groupby(order, rounded.__getitem__):
            count = len(list(members))
            most = max(1, _GROUP_TOKENS // length) if device.type == "cpu" else count
            self.shapes += [(min(most, count - done), length) for done in range(0, count, most)]
        starts = dict(zip(order, accumulate((rounded[index] for index in order), initial=0), strict=False))
        places = torch.cat([torch.arange(length) + starts[index] for index, length in enumerate(lengths)])
        sources = torch.full((sum(rounded),), -1).index_copy_(0, places, torch.arange(len(places)))
        self.places, self.sources = to_device(places, device), to_device(sources.clamp(min=0), device)
        self.spare = to_device((sources < 0).nonzero()[:, 0], device)

    @torch.compiler.disable  # its shapes change with every micro-batch
    def attend(self, kernel: Callable[[Tensor, Tensor, Tensor], Tensor], *tensors: Tensor) -> Tensor:
        """Run `kernel` on each group, as [chunks, length, heads, head size]. Inputs are [tokens, heads, head size]."""
        sizes = [count * length for count, length in self.shapes]
        groups = zip(*(_Move.apply(tensor, self, True).split(sizes) for tensor in tensors), strict=True)
        outputs = [
            kernel(*(part.unflatten(0, shape) for part in group)).flatten(0, 1)
            for shape, group in zip(self.shapes, groups, strict=True)
        ]
        return _Move.apply(torch.cat(outputs), self, False)


class _Move(torch.autograd.Function):
    """Permutes tokens from packed to grouped order, or back. Both directions are gathers, which beat a scatter-add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: ChunkGroups, inward: bool) -> Tensor:
        ctx.groups, ctx.inward = groups, inward
        if inward:
            return x.index_select(0, groups.sources).index_fill_(0, groups.spare, 0)
        return x.index_select(0, groups.places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(grad, ctx.groups, not ctx.inward), None, None
