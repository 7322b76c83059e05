"""Remove redundant gradient copies from ZeRO-1 and 2. The results stay the same, bit for bit."""

from typing import Any

import torch
from torch import Tensor


def _spare_gradient_copies(zero: Any, ranks: int) -> None:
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
