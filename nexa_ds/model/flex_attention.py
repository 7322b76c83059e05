"""FlexAttention on a packed sequence. Its mask skips the blocks of other chunks and of the future."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from nexa_ds.batching.packing import to_device

_BLOCK = 128


def bind_flex(lengths: Sequence[int], device: torch.device) -> Any:
    return partial(_attend, chunk_mask(lengths, device))


def chunk_mask(lengths: Sequence[int], device: torch.device) -> BlockMask:
    """From each block's first and last token. PyTorch's `create_block_mask` would look at every pair of tokens."""
    total = sum(lengths)
    sizes = torch.tensor([*lengths[:-1], lengths[-1] + -total % _BLOCK])  # the kernel reads whole blocks
    starts = to_device((sizes.cumsum(0) - sizes).repeat_interleave(sizes).int(), device)  # of each token's chunk
    keys = torch.arange(0, len(starts), _BLOCK, device=device)
    seen = (keys <= keys[:, None]) & (keys + _BLOCK > starts[::_BLOCK, None])
    whole = (keys < keys[:, None]) & (keys >= starts[_BLOCK - 1 :: _BLOCK, None])

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= starts[query])

    torch._dynamo.maybe_mark_dynamic(starts, 0)
    lists = (*_listed(seen & ~whole), *_listed(whole))
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=_BLOCK, mask_mod=is_visible, seq_lengths=(total, total))


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are marked, and those first."""
    marks = blocks[None, None].int()
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()


@torch.compiler.disable  # it has a graph of its own, which takes any length
def _attend(mask: BlockMask, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    inputs = (x.transpose(0, 1)[None] for x in (query, key, value))
    return _compiled()(*inputs, block_mask=mask, enable_gqa=True)[0].transpose(0, 1)


@cache
def _compiled() -> Any:
    return torch.compile(flex_attention)
