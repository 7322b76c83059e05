"""Additions to DeepSpeed's expert-parallel layers: listening to routers, recomputation and the CPU path."""

from functools import partial
from typing import Any

import torch
from deepspeed.module_inject.auto_ep_layer import _AllToAllV, compute_split_plan
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nexa_ds.model.experts import routed_experts
from nexa_ds.model.objective import Objective


def adapt_layers(objective: Objective, device: torch.device, recompute: bool | str) -> None:
    for layer in objective.model.layers:
        moe = layer.mlp
        moe.router.gate.register_forward_hook(lambda module, inputs, logits: objective.note_logits(logits))
        moe.router.register_forward_hook(lambda module, inputs, outputs: objective.note_choices(outputs[1]))
        if device.type == "cpu":
            moe.experts.forward = partial(_run_experts, moe.experts)
            moe.forward = partial(_cpu_forward, moe)
        if recompute:
            # Selective recomputation leaves attention out: its cost grows with length, and its memory does not.
            module = moe if recompute == "selective" else layer
            module.forward = partial(checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False)


def _run_experts(experts: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return routed_experts(x, chosen, weights, experts.w1, experts.w2, experts.w3)


def _cpu_forward(moe: Any, hidden: Tensor) -> Tensor:
    """DeepSpeed's router, split plan and all-to-all, without the permutations that only GPU kernels make cheap."""
    x = hidden.flatten(0, 1)
    weights, chosen, counts = moe.router(x)
    if moe.ep_size == 1:
        return moe.experts(x, chosen, weights).view_as(hidden)
    plan = compute_split_plan(chosen, moe.num_experts, moe.ep_size, moe.num_local_experts, moe.ep_group, counts)
    order = chosen.flatten().argsort(stable=True)
    rows = _AllToAllV.apply(moe.ep_group, x.index_select(0, order // moe.top_k), plan.input_splits, plan.output_splits)
    local = torch.arange(moe.num_local_experts).repeat(moe.ep_size)
    local = local.repeat_interleave(plan.local_counts_by_source.flatten().long())[:, None]
    rows = moe.experts(rows, local, torch.ones(local.shape))
    rows = _AllToAllV.apply(moe.ep_group, rows, plan.output_splits, plan.input_splits)
    rows = rows.index_select(0, order.argsort()).view(len(x), moe.top_k, -1)
    return (rows * weights[..., None].to(rows.dtype)).sum(1).view_as(hidden)
