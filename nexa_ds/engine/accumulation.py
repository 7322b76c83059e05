"""Sum gradients in fp32. In bf16 a sum stops growing once it is 256 times larger than what is added to it."""

from typing import Any

import torch
from torch import Tensor

_CACHED_ELEMENTS = 2**17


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
