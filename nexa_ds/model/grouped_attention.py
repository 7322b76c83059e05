"""Attention without a variable-length kernel: chunks are grouped by length, and on a CPU go by blocks of queries."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from nexa_ds.batching.packing import to_device
from nexa_ds.model.spec import KEEP_UP_TO

_MULTIPLE = 32
_GROUP_TOKENS = 4096  # keeps a group's scores in the cache
# Queries in a block. A small one wastes less on what the mask hides, and bf16's faster matmuls need a large one.
_BLOCK_IN_FP32, _BLOCK = 64, 128
_NARROW_SUM_UP_TO = 512  # keys; more blocks than that are summed in fp32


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
    def attend(self, kernel: Callable[..., Tensor], *tensors: Tensor, **limits: float) -> Tensor:
        """Run `kernel` on each group, as [chunks, length, heads, head size]. Inputs are [tokens, heads, head size]."""
        sizes = [count * length for count, length in self.shapes]
        groups = zip(*(_Move.apply(tensor, self, True).split(sizes) for tensor in tensors), strict=True)
        outputs = [
            kernel(*(part.unflatten(0, shape) for part in group), **limits).flatten(0, 1)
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


def blocked_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention for CPUs. Inputs are [chunks, length, heads, head size]; key and value may have fewer heads."""
    chunks, length, kv_heads, size = key.shape
    # The heads that share a key become rows of one matrix.
    rows = query.view(chunks, length, kv_heads, -1).transpose(1, 2).reshape(chunks * kv_heads, -1, size)
    key, value = (x.transpose(1, 2).reshape(-1, length, size).contiguous() for x in (key, value))
    out = _Blocked.apply(rows * size**-0.5, key, value)
    return out.view(chunks, kv_heads, length, -1).transpose(1, 2).reshape(query.shape)


class _Blocked(torch.autograd.Function):
    """Attention by blocks of queries. Beyond KEEP_UP_TO tokens, backward recomputes the probabilities."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        out, kept = torch.empty_like(query), []
        for rows, end in _blocks(query, key):
            probabilities = _probabilities(query, key, rows, end)
            out[:, rows] = torch.bmm(probabilities, value[:, :end])
            if key.shape[1] <= KEEP_UP_TO:
                kept.append(probabilities)
        ctx.save_for_backward(query, key, value, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, *kept = ctx.saved_tensors
        grad_query = torch.empty_like(query)
        dtype = key.dtype if key.shape[1] <= _NARROW_SUM_UP_TO else torch.float32
        grad_key, grad_value = torch.zeros_like(key, dtype=dtype), torch.zeros_like(value, dtype=dtype)
        for index, (rows, end) in enumerate(_blocks(query, key)):
            probabilities = kept[index] if kept else _probabilities(query, key, rows, end)
            grad_out = grad[:, rows].contiguous()
            grad_value[:, :end] += torch.bmm(probabilities.mT, grad_out)
            grad_scores = torch.bmm(grad_out, _transposed(value[:, :end]))
            torch._softmax_backward_data(grad_scores, probabilities, -1, key.dtype, grad_input=grad_scores)
            grad_query[:, rows] = torch.bmm(grad_scores, key[:, :end])
            grad_key[:, :end] += torch.bmm(grad_scores.mT, query[:, rows])
        return grad_query, grad_key.to(key.dtype), grad_value.to(key.dtype)


def _blocks(query: Tensor, key: Tensor) -> Iterator[tuple[slice, int]]:
    """Each block's rows and how many keys it sees. Largest first, so that freed buffers fit the next."""
    length, block = key.shape[1], _BLOCK_IN_FP32 if key.dtype == torch.float32 else _BLOCK
    group = query.shape[1] // length
    for start in reversed(range(0, length, block)):
        end = min(start + block, length)
        yield slice(start * group, end * group), end


def _probabilities(query: Tensor, key: Tensor, rows: slice, end: int) -> Tensor:
    group = query.shape[1] // key.shape[1]
    start = rows.start // group
    scores = torch.bmm(query[:, rows], _transposed(key[:, :end]))
    scores[:, :, start:] += _future(end - start, group, scores.dtype)
    return torch.softmax(scores, -1, out=scores)  # in place, while the scores are in the cache


def _transposed(matrices: Tensor) -> Tensor:
    """MKL, which has fp32, reads a batch with gaps between its matrices. For oneDNN they are closed first."""
    return (matrices if matrices.dtype == torch.float32 else matrices.contiguous()).mT


@cache
def _future(size: int, group: int, dtype: torch.dtype) -> Tensor:
    return torch.full((size, size), -torch.inf, dtype=dtype).triu(1).repeat_interleave(group, 0)
