"""The KV cache, and the attention function that uses it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from nexa_ds.errors import InputError
from nexa_ds.model.attention import WITHOUT_CUDNN
from nexa_ds.telemetry.meters import Cgroup, host_memory


class KeyValuePool:
    """A preallocated KV cache that every batch reuses. It holds `tokens` in all: many short sequences or a few long."""

    def __init__(self, model: Any, tokens: int) -> None:
        config = model.config
        self._heads = config.num_key_value_heads
        self._size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        # Zeros, so that the pages are committed now and masked positions never hold NaN.
        shape = (config.num_hidden_layers, 2, tokens * self._heads * self._size)
        _check_room(tokens, math.prod(shape) * model.dtype.itemsize, model.device)
        self._buffer = torch.zeros(shape, dtype=model.dtype, device=model.device)

    def lend(self, rows: int, length: int) -> Tensor:
        """Return a view for one batch: [layers, key or value, rows, heads, length, head size]."""
        if (size := rows * length * self._heads * self._size) > self._buffer.shape[-1]:
            _check_room(rows * length, size * self._buffer[..., 0].nbytes, self._buffer.device)
            self._buffer = self._buffer.new_zeros(*self._buffer.shape[:-1], size)
        return self._buffer[..., :size].unflatten(-1, (rows, self._heads, length, self._size))


def _check_room(tokens: int, size: int, device: torch.device) -> None:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host_memory(Cgroup(), 1).free_bytes
    if size > free:
        raise InputError(
            f"A cache of {tokens:,} tokens takes {size / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB are free. "
            "Lower --cache-tokens."
        )


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    memory: Tensor,
    start: int,
    visible: Tensor,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Store the new keys and values at `start`, and attend to the `visible` ones, [rows, 1, new, so far]."""
    end = start + key.shape[2]
    keys, values = memory[module.layer_idx]
    keys[:, :, start:end], values[:, :, start:end] = key, value
    first = 0
    if sliding_window:
        first = max(0, start + 1 - sliding_window)
        visible = visible.triu(start + 1 - sliding_window)[..., first:]
    keys, values = keys[:, :, first:end], values[:, :, first:end]
    return _attend_in_groups(query, keys, values, visible, scaling).transpose(1, 2), None


def _attend_in_groups(
    query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float | None = None
) -> Tensor:
    """Attend without cuDNN, to give [rows, heads, new, head size].

    The only other fused kernel that takes a mask takes no grouped heads. So the heads that share keys become one longer
    run of queries, which needs no copy of the cache. In bf16 on a CPU, that also decodes four times as fast.
    """
    rows, heads, _, size = query.shape
    runs = query.reshape(rows, keys.shape[1], -1, size)
    with sdpa_kernel(WITHOUT_CUDNN):
        out = scaled_dot_product_attention(
            runs, keys, values, visible.repeat(1, 1, heads // keys.shape[1], 1), scale=scale
        )
    return out.reshape(query.shape)


AttentionInterface.register("nexa_cached", _attend)
