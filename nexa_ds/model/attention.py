"""Attention within chunks, by the best kernel that this machine has."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from nexa_ds.batching.packing import to_device
from nexa_ds.model.blocked_attention import blocked_attention
from nexa_ds.model.chunk_groups import ChunkGroups

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # each [tokens, heads, head size]


class Attention(NamedTuple):
    name: str
    reason: str
    bind: Callable[[Sequence[int], torch.device], Attend]  # to the chunk lengths of one micro-batch


def choose_attention(device: torch.device, dtype: torch.dtype) -> Attention:
    grouped_sdpa = partial(_grouped, _sdpa)
    if device.type == "cpu":
        if dtype == torch.bfloat16:
            return Attention("blocked matmuls", "the fastest in bf16 on a CPU", partial(_grouped, blocked_attention))
        return Attention("PyTorch SDPA by chunk", "the fastest on a CPU without bf16", grouped_sdpa)
    if dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        return Attention("PyTorch SDPA by chunk", "variable-length kernels need 16 bits and Ampere", grouped_sdpa)
    if problem := flash_attention_problem():
        return Attention("PyTorch variable-length", problem, partial(_variable_length, _torch_varlen))
    return Attention("FlashAttention variable-length", "flash-attn is installed", partial(_variable_length, _flash))


def flash_attention_problem() -> str:
    if find_spec("flash_attn") is None:
        return "flash-attn is not installed"
    try:
        _ = import_module("flash_attn").flash_attn_varlen_func
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        return f"flash-attn is installed but does not import ({error}); rebuild it for this PyTorch"
    return ""


def _grouped(kernel: Attend, lengths: Sequence[int], device: torch.device) -> Attend:
    return partial(ChunkGroups(lengths, device).attend, kernel)


def _sdpa(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if query.is_cuda:  # its memory-efficient kernel takes no grouped heads
        key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=not query.is_cuda).transpose(1, 2)


def _variable_length(kernel: Callable[..., Tensor], lengths: Sequence[int], device: torch.device) -> Attend:
    offsets = to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)
    return partial(kernel, offsets=offsets, longest=max(lengths))


def _flash(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int) -> Tensor:
    kernel = import_module("flash_attn").flash_attn_varlen_func
    return kernel(query, key, value, offsets, offsets, longest, longest, causal=True)


def _torch_varlen(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn(query, key, value, offsets, offsets, longest, longest, window_size=(-1, 0), enable_gqa=True)


def _for_transformers(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, head size] to [1, tokens, heads, head size]."""
    return attend(*(x.squeeze(0).transpose(0, 1) for x in (query, key, value))).unsqueeze(0), None


AttentionInterface.register("nexa", _for_transformers)
