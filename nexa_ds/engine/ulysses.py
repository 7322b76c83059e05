"""Ulysses sequence parallelism: around attention, all-to-alls switch from sharding tokens to sharding heads."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from deepspeed.sequence.layer import DistributedAttention
from torch import Tensor

from nexa_ds.model.attention import Attend, Bind


def across_ranks(bind: Bind, size: int) -> Bind:
    """Make an attention backend sequence-parallel over groups of `size` consecutive ranks.

    DeepSpeed's own `mpu` route does not work with expert parallelism.
    """
    group, _ = dist.new_subgroups(size)

    def bind_group(lengths: Sequence[int], device: torch.device) -> Attend:
        attend = bind(lengths, device)

        def whole_sequence(query: Tensor, key: Tensor, value: Tensor, **limits: float) -> Tensor:
            return attend(query.squeeze(0), key.squeeze(0), value.squeeze(0), **limits).unsqueeze(0)

        ulysses = DistributedAttention(whole_sequence, group, scatter_idx=2, gather_idx=1)
        return partial(_exchange_and_attend, ulysses)

    return bind_group


@torch.compiler.disable  # collectives run outside the compiled graph
def _exchange_and_attend(
    ulysses: DistributedAttention, query: Tensor, key: Tensor, value: Tensor, **limits: float
) -> Tensor:
    return ulysses(query[None], key[None], value[None], batch_dim_idx=0, **limits).squeeze(0)
