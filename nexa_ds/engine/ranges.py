"""Map this rank's ZeRO partitions of the fp32 master weights to ranges of named parameters.

This relies on internals of ZeRO's optimizers, which is why setup.py pins DeepSpeed's minor version.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nexa_ds.model.build import expert_layers
from nexa_ds.model.spec import is_expert_matrix


class Range(NamedTuple):
    """A slice of a parameter that this rank owns: `length` elements, stored at `offset` in `partition`."""

    name: str
    start: int  # in the whole, flattened parameter, with all its experts
    length: int
    partition: torch.Tensor
    offset: int


def partitions(engine: Any) -> list[torch.Tensor]:
    """Return this rank's flat partitions of the fp32 master weights."""
    if engine.zero_optimization_stage() == 3:
        return engine.optimizer.fp32_partitioned_groups_flat
    return engine.optimizer.single_partition_of_fp32_groups


def with_groups(engine: Any) -> list[tuple[torch.Tensor, dict[str, Any]]]:
    """Pair each partition with its parameter group. Stage 3 cuts a large group into several."""
    groups = engine.basic_optimizer.param_groups
    if engine.zero_optimization_stage() == 3:
        groups = [groups[index] for index in engine.optimizer.sub_group_to_group_id.values()]
    return list(zip(partitions(engine), groups, strict=True))


def on_every_rank(own: list[Range]) -> list[list[tuple[str, int, int, int]]]:
    """Gather each rank's ranges, as (name, start, length, offset)."""
    held: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(held, [(span.name, span.start, span.length, span.offset) for span in own])
    return held


def owned_ranges(engine: Any) -> list[Range]:
    """List the parameter ranges in this rank's partitions."""
    names = {id(param): name for name, param in engine.module.named_parameters()}
    ep_rank = next((layer.mlp.ep_rank for layer in expert_layers(engine.module)), 0)
    ranges = []
    for param, start, length, partition, offset in (_stage3 if engine.zero_optimization_stage() == 3 else _flat)(
        engine
    ):
        name = names[id(param)]
        earlier_experts = ep_rank * math.prod(getattr(param, "ds_shape", param.shape)) if is_expert_matrix(name) else 0
        if length > 0:
            ranges.append(Range(name, earlier_experts + start, length, partition, offset))
    return ranges


def _flat(engine: Any) -> Iterator[tuple[Any, int, int, torch.Tensor, int]]:
    """Stages 1 and 2: a group's parameters are views of one buffer, which is split evenly over its ranks."""
    zero = engine.optimizer
    for index, partition in enumerate(partitions(engine)):
        flat = zero.bit16_groups_flat[index]
        low = dist.get_rank(zero.real_dp_process_group[index]) * partition.numel()
        for param in zero.bit16_groups[index]:
            at = (param.data_ptr() - flat.data_ptr()) // flat.element_size()
            first, last = max(at, low), min(at + param.numel(), low + partition.numel())
            yield param, first - at, last - first, partition, first - low


def _stage3(engine: Any) -> Iterator[tuple[Any, int, int, torch.Tensor, int]]:
    """Stage 3: each parameter is split on its own."""
    for group, partition in zip(engine.optimizer.fp16_groups, partitions(engine), strict=True):
        offset = 0
        for param in group:
            size = param.partition_numel()
            start = dist.get_rank(param.ds_process_group) * size
            yield param, start, min(size, param.ds_numel - start), partition, offset
            offset += size


@torch.no_grad()
def refresh_working_weights(engine: Any) -> None:
    """Copy the fp32 master weights to the weights that the model computes with."""
    zero = engine.optimizer
    if engine.zero_optimization_stage() < 3:
        zero.update_lp_params()
        return
    zero.checkpoint_event_prologue()
    for working, partition in zip(zero.fp16_partitioned_groups_flat, partitions(engine), strict=True):
        working.copy_(partition)
    zero.checkpoint_event_epilogue()
