"""The forward pass of DeepSpeed's expert-parallel layers: routing, the all-to-all, recomputation and compilation.

DeepSpeed holds the parameters and the process groups. Its own forward pass reads counts on the host three times a
layer, and moves every token several times more than it has to.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nexa_ds.model.blocks import CompiledBlocks, recomputed
from nexa_ds.model.build import decoder_layers, expert_layers
from nexa_ds.model.embedding import sum_gradient_in_fp32
from nexa_ds.model.experts import grouped_experts, routed_experts
from nexa_ds.model.kernels import replace_forward
from nexa_ds.model.objective import Objective
from nexa_ds.model.router import Router


@dataclass
class _Routing:
    """A layer's routing settings and latest router outputs. They are stored, since compiled blocks run no hooks."""

    router: Router
    recompute: bool
    logits: Any = None
    chosen: Any = None


def experts_named(name: str) -> Callable[..., Tensor]:
    """The kernel for a value of `nexa.kernels.experts`. Each is called as `routed_experts` is."""
    if name == "fused":
        from nexa_ds.model.fused_experts import fused_experts

        return fused_experts
    return routed_experts if name == "loop" else partial(grouped_experts, name)


def adapt_layers(
    objective: Objective,
    recompute: bool | str,
    experts: str = "loop",
    blocks: CompiledBlocks | None = None,
) -> None:
    """Install Nexa's embedding, and its MoE forward pass and activation checkpointing (`recompute`) in every layer.

    `experts` names the experts' kernel. With `blocks`, each whole layer is compiled.
    """
    # Selective recomputation leaves attention out: its cost grows with length, and its memory does not.
    selective, routed = recompute == "selective", expert_layers(objective)
    sum_gradient_in_fp32(objective.parts.embedding)
    for layer in decoder_layers(objective):
        if layer in routed:
            moe = layer.mlp
            moe.routing = _Routing(Router.of(objective.config), selective and not blocks)
            moe.experts.kernel = experts_named(experts)
            if moe.routing.router.is_sigmoid:
                replace_forward(moe.router.gate, _linear_in_fp32)
            replace_forward(moe, _moe_forward)
            replace_forward(moe.experts, _run_experts)
            layer.register_forward_hook(partial(_note_routing, objective, moe.routing))
        elif selective and hasattr(layer, "mlp"):
            layer.mlp.forward = partial(recomputed, layer.mlp.forward)
        if blocks:
            layer.forward = partial(blocks.run_recomputing_experts if selective else blocks.run, layer)
        if recompute is True:
            layer.forward = partial(recomputed, layer.forward)
    if blocks:
        objective.router_losses = blocks.router_losses


def _linear_in_fp32(linear: Any, x: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, linear.weight.float())


def _moe_forward(moe: Any, hidden: Tensor) -> Tensor:
    routing = moe.routing
    mix = partial(recomputed, _mix_experts) if routing.recompute else _mix_experts
    out, routing.logits, routing.chosen = mix(moe, hidden, routing.router)
    return out if moe.shared_experts is None else out + moe.shared_experts(hidden)


def _note_routing(objective: Objective, routing: _Routing, *_: Any) -> None:
    objective.note_logits(routing.logits)
    objective.note_choices(routing.chosen)
    routing.logits = routing.chosen = None


def _mix_experts(moe: Any, hidden: Tensor, router: Router) -> tuple[Tensor, Tensor, Tensor]:
    """The experts' output, the router's logits [tokens, experts] and its choices [tokens, k]."""
    x = hidden.flatten(0, 1)
    logits, weights, chosen = router.route(moe.router, x)
    if moe.ep_size == 1:
        return moe.experts(x, chosen, weights).view_as(hidden), logits, chosen
    rows = _across_ranks(moe, x, chosen)
    return (rows * weights[..., None].to(rows.dtype)).sum(1).view_as(hidden), logits, chosen


def _run_experts(experts: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    kernel = experts.kernel if x.shape[0] else routed_experts  # under expert parallelism a rank may receive no token
    return kernel(x, chosen, weights, experts.w1, experts.w2, experts.w3)


@torch.compiler.disable
def _across_ranks(moe: Any, x: Tensor, chosen: Tensor) -> Tensor:
    """Expert-parallel dispatch and return, giving [tokens, k, hidden]. Split sizes cost one host sync per layer."""
    from deepspeed.module_inject.auto_ep_layer import _AllToAllV as AllToAll  # noqa: PLC2701
    from deepspeed.module_inject.auto_ep_layer import compute_split_plan, count_tokens_per_expert

    counts = count_tokens_per_expert(chosen, moe.num_experts)
    pending = moe._start_async_split_plan(counts) if moe.async_split_plan and x.is_cuda else None
    order = chosen.flatten().argsort(stable=True)
    rows = x.index_select(0, order // chosen.shape[1])
    if pending:
        plan = moe._wait_async_split_plan(pending)
    else:
        plan = compute_split_plan(chosen, moe.num_experts, moe.ep_size, moe.num_local_experts, moe.ep_group, counts)
    rows = AllToAll.apply(moe.ep_group, rows, plan.input_splits, plan.output_splits)
    local = torch.arange(moe.num_local_experts, device=x.device).repeat(moe.ep_size)
    local = local.repeat_interleave(plan.local_counts_by_source.flatten().long(), output_size=len(rows))[:, None]
    rows = moe.experts(rows, local, torch.ones(local.shape, device=x.device))
    rows = AllToAll.apply(moe.ep_group, rows, plan.output_splits, plan.input_splits)
    return rows.index_select(0, order.argsort()).view(*chosen.shape, -1)
