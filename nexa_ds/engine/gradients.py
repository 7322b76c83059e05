"""Changes to how ZeRO handles gradients: sums in fp32, a faster norm on CPUs, and fewer copies.

In bf16 a sum stops growing once it is 256 times larger than what is added to it. On a CPU, ZeRO's fp64 copy of each
gradient takes longer than the update itself.
"""

from typing import Any

import torch
from torch import Tensor

_CACHED_ELEMENTS = 2**17
_PIECE = 2**18


def accumulate_in_fp32(zero: Any) -> None:
    """Make DeepSpeed's 16-bit optimizer of stage 1 sum its micro-batches in fp32, in each parameter's `grad_accum`.

    It can, but asked through the config, DeepSpeed replaces it in bf16 with another optimizer, which lays out its
    state differently. Stages 2 and 3 need only the config.
    """
    zero.gradient_accumulation_dtype = torch.float32
    zero.use_separate_grad_accum = zero.use_grad_accum_attribute = True
    zero._fill_param_grad_accum_attribute = _move_to_sum


def _move_to_sum(param: Any) -> None:
    """As DeepSpeed's own method, without its fp32 copy of every gradient."""
    if param.grad is None:
        return
    if param.grad_accum is None:
        param.grad_accum = param.grad.float()
    else:
        _add_(param.grad_accum, param.grad)
    param.grad = None


def _add_(total: Tensor, part: Tensor) -> None:
    if not total.is_cpu:
        total.add_(part)
        return
    # A CPU first converts `part`, so it takes pieces that stay in the cache.
    size = _CACHED_ELEMENTS * torch.get_num_threads()
    for place, piece in zip(total.view(-1).split(size), part.reshape(-1).split(size), strict=True):
        place.add_(piece)


def take_norms_in_cache(zero: Any) -> None:
    """Patch ZeRO to compute the gradient norm from the norms of cache-sized pieces, which gives the same value."""
    whole = zero.get_grad_norm_direct

    def reduced(gradient: torch.Tensor) -> torch.Tensor:
        if gradient.numel() <= _PIECE or getattr(gradient, "_zero_padding", False):
            return gradient
        pieces = (piece.float() for piece in gradient.reshape(-1).split(_PIECE))
        return torch.stack([piece.dot(piece) for piece in pieces]).sqrt()

    zero.get_grad_norm_direct = lambda gradients, *more, **options: whole(
        list(map(reduced, gradients)), *more, **options
    )


def spare_gradient_copies(zero: Any, ranks: int) -> None:
    """Patch `zero`, which must be DeepSpeed's optimizer of stage 1 or 2, without offload."""
    if ranks == 1 and not zero.partition_gradients:  # it would copy all into buckets and out again, to reduce nothing
        zero.reduce_ready_partitions_and_remove_grads = lambda *_: None
        zero._use_compact_grad_partition_buffer = lambda _: False  # only the reduction fills that buffer
    if zero.single_partition_of_fp32_groups[0].is_cpu:  # on a GPU, one launch for each tensor would cost more
        ready = zero._get_preflattened_grad_partition

        def flat_gradient(group: int) -> Tensor:
            flat = ready(group)
            return _widened(zero.averaged_gradients[group], int(zero.partition_size[group])) if flat is None else flat

        zero._get_preflattened_grad_partition = flat_gradient


def _widened(gradients: list[Tensor], size: int) -> Tensor:
    """Concatenate gradients into a padded fp32 partition in one pass."""
    flat, sizes = torch.empty(size, dtype=torch.float32), [gradient.numel() for gradient in gradients]
    *places, padding = flat.split([*sizes, size - sum(sizes)])
    for place, gradient in zip(places, gradients, strict=True):
        place.copy_(gradient.reshape(-1))
    padding.zero_()
    return flat
