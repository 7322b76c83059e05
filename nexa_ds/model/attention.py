"""Causal attention over packed sequences, masked at chunk boundaries, and the choice of its kernel."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from nexa_ds.batching.packing import to_device
from nexa_ds.model.grouped_attention import ChunkGroups, blocked_attention

# Takes query, key and value, each [tokens, heads, head size], and a layer's `window` and `cap` if it has them.
Attend = Callable[..., Tensor]
Bind = Callable[[Sequence[int], torch.device], Attend]  # takes one micro-batch's chunk lengths

# On Hopper and Blackwell SDPA prefers cuDNN, which builds a plan for each new shape, and Nexa's shapes keep changing.
# On a B200 it also decodes wrongly with fewer than 8 key-value heads (PyTorch issue 193893).
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Attention(NamedTuple):
    """An attention backend, with the reason it was chosen."""

    name: str
    reason: str
    bind: Bind


def choose_attention(device: torch.device, dtype: torch.dtype) -> Attention:
    """Pick the backend expected to be fastest, untested. Training validates its choice in the start-up check."""
    name = attention_choices(device, dtype)[0]
    attention = attention_named(name)
    return attention._replace(reason=flash_attention_problem()) if name == "varlen" else attention


def attention_choices(device: torch.device, dtype: torch.dtype, blocks_in_fp32: bool = False) -> list[str]:
    """The kernels that this machine should be able to run, likely fastest first. The last is plain PyTorch."""
    if device.type == "cpu":
        return ["blocked", "sdpa"] if dtype == torch.bfloat16 or blocks_in_fp32 else ["sdpa"]
    generation = torch.cuda.get_device_capability(device)[0]
    if dtype == torch.float32 or generation < 8:
        return ["sdpa"]
    usable = {
        "flash3": generation == 9 and find_spec("flash_attn_interface"),
        "flash4": generation in (9, 10) and _has_flash4(),
        "flash2": not flash_attention_problem(),
    }
    return [*filter(usable.get, usable), "varlen", "flex", "sdpa"]


def attention_named(name: str, longest: int = 0) -> Attention:
    """Build a backend. `longest` bounds chunk lengths, so variable-length kernels compile once for all batches."""
    if name == "blocked":
        return Attention("blocked matmuls", "for a CPU", partial(_grouped, _blocked))
    if name == "sdpa":
        return Attention("PyTorch SDPA by chunk", "the plain kernel, for any hardware", partial(_grouped, _sdpa))
    if name == "flex":
        from nexa_ds.model.flex_attention import bind_flex

        return Attention("FlexAttention", "compiled for this GPU, with a mask for the chunks", bind_flex)
    if name == "flash2":
        kernel = partial(_flash, import_module("flash_attn").flash_attn_varlen_func)
        bind = partial(_variable_length, kernel, longest)
        return Attention("FlashAttention variable-length", "flash-attn is installed", bind)
    from torch.nn.attention import varlen

    # torch 2.11 takes grouped heads without being asked, and has no such argument.
    grouped: dict[str, Any] = {"enable_gqa": True}
    if "enable_gqa" not in inspect.signature(varlen.varlen_attn).parameters:
        grouped = {}
    kernel = partial(_torch_varlen, partial(varlen.varlen_attn, **grouped))
    bind = partial(_variable_length, kernel, longest)
    if name == "varlen":
        if torch.nn.attention.current_flash_attention_impl():
            torch.nn.attention.restore_flash_attention_impl()
        return Attention("PyTorch variable-length", "FlashAttention 2, as built into PyTorch", bind)
    torch.nn.attention.activate_flash_attention_impl(f"FA{name[-1]}")  # redirects PyTorch's kernel
    return Attention(f"FlashAttention {name[-1]}", "it is installed", bind)


def _has_flash4() -> bool:
    """Detect FlashAttention 4 without importing flash_attn, whose version 2 may be broken beside it."""
    package = find_spec("flash_attn")
    folders = package and package.submodule_search_locations
    return any(Path(folder, "cute").is_dir() for folder in folders or ())


def flash_attention_problem() -> str:
    """Return why the flash-attn package is unusable, or ""."""
    if find_spec("flash_attn") is None:
        return "flash-attn is not installed"
    try:
        _ = import_module("flash_attn").flash_attn_varlen_func
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        return f"flash-attn is installed but does not import ({error}); rebuild it for this PyTorch"
    return ""


def _grouped(kernel: Attend, lengths: Sequence[int], device: torch.device) -> Attend:
    return partial(ChunkGroups(lengths, device).attend, kernel)


def _blocked(query: Tensor, key: Tensor, value: Tensor, window: int = 0, cap: float = 0) -> Tensor:
    if cap or 0 < window < query.shape[1]:
        return _sdpa(query, key, value, window, cap)
    return blocked_attention(query, key, value)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, window: int = 0, cap: float = 0) -> Tensor:
    length, visible = query.shape[1], None
    if cap or not query.is_cpu:  # a GPU's memory-efficient kernel takes no grouped heads
        key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if cap or 0 < window < length:
        visible = query.new_ones(length, length, dtype=torch.bool).tril_().triu_(1 - (window or length))
    if cap and visible is not None:  # which no fused kernel of PyTorch's has
        scores = (query @ key.mT * (query.shape[-1] ** -0.5 / cap)).tanh() * cap
        shares = scores.where(visible, -torch.inf).softmax(-1, dtype=torch.float32)
        return (shares.to(value.dtype) @ value).transpose(1, 2)
    with sdpa_kernel(WITHOUT_CUDNN):
        out = scaled_dot_product_attention(
            query, key, value, visible, is_causal=visible is None, enable_gqa=query.is_cpu
        )
    return out.transpose(1, 2)


def _variable_length(
    kernel: Callable[..., Tensor], longest: int, lengths: Sequence[int], device: torch.device
) -> Attend:
    offsets = to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)
    torch._dynamo.maybe_mark_dynamic(offsets, 0)
    return partial(kernel, offsets=offsets, longest=max(longest, *lengths))


def _flash(
    kernel: Any, query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, window: int = 0
) -> Tensor:
    limits = {"window_size": (window - 1, 0)} if window else {}
    return kernel(query, key, value, offsets, offsets, longest, longest, causal=True, **limits)


def _torch_varlen(
    kernel: Any, query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, window: int = 0
) -> Tensor:
    # Contiguous, since the compiler takes the results to be laid out as the inputs are.
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    return kernel(query, key, value, offsets, offsets, longest, longest, window_size=(window - 1, 0))


def _for_transformers(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Adapt `attend` to `transformers`: [1, heads, tokens, head size] in, [1, tokens, heads, head size] out."""
    if scaling and scaling != query.shape[-1] ** -0.5:  # which every kernel applies
        query = query * (scaling * query.shape[-1] ** 0.5)
    limits = {name: limit for name, limit in (("window", sliding_window), ("cap", softcap)) if limit}
    return attend(*(x.squeeze(0).transpose(0, 1) for x in (query, key, value)), **limits).unsqueeze(0), None


AttentionInterface.register("nexa", _for_transformers)
