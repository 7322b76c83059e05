"""SwiGLU experts as one matmul each, with dispatch and combine folded in and weight gradients written in place.

This is the CPU's kernel. It reads the experts' token counts on the host, so a GPU uses it only as a last resort.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from nexa_ds.model.kernels import swiglu, swiglu_backward

_ROW_MULTIPLE = 32  # oneDNN generates code for each new matmul shape, which takes longer than the matmul


@torch.compiler.disable  # its shapes depend on the routing
def routed_experts(x: Tensor, chosen: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> Tensor:
    """Run each token through its top-k SwiGLU experts, and return the weighted sum [tokens, hidden].

    x is [tokens, hidden]; chosen and weights [tokens, k]; w1 and w3 [experts, width, hidden]; w2 [experts, hidden,
    width].
    """
    return _RoutedExperts.apply(x, chosen, weights.float(), w1, w2, w3)


def _arrange_rows(
    chosen: Tensor, weights: Tensor, experts: int, static: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sort the tokens by expert, as the rows of one matrix. Padding rows read token 0 and have weight 0.

    Returns each expert's number of rows, each choice's row [tokens, k], and each row's token and weight.
    With `static` the rows' total follows from the shapes alone, so there is no host sync, and no expert is empty.
    """
    by_expert, order = chosen.flatten().sort(stable=True)
    counts = torch.searchsorted(by_expert, torch.arange(experts + 1, device=chosen.device)).diff()
    index = torch.arange(order.shape[0], device=chosen.device)
    if static:
        total = ((order.shape[0] + _ROW_MULTIPLE - 1) // _ROW_MULTIPLE + experts) * _ROW_MULTIPLE
        spare = _ROW_MULTIPLE - counts % _ROW_MULTIPLE
        spare = torch.cat([spare[:-1], total - order.shape[0] - spare[:-1].sum(0, keepdim=True)])
    else:
        spare = -counts % _ROW_MULTIPLE
        total = order.shape[0] + int(spare.sum())
    places = torch.zeros_like(order).index_copy(0, order, index + (spare.cumsum(0) - spare)[by_expert])
    sources = order.new_zeros(total).index_copy(0, places, index // chosen.shape[1])
    row_weights = weights.new_zeros(total).index_copy(0, places, weights.flatten())
    return counts + spare, places.view_as(chosen), sources, row_weights


class _RoutedExperts(torch.autograd.Function):
    """The forward and backward pass of `routed_experts`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, chosen: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> Tensor:
        counts, places, sources, row_weights = _arrange_rows(chosen, weights, len(w1))
        ctx.sizes = sizes = counts.tolist()
        rows = x.index_select(0, sources)
        gate, up = _grouped(rows, w1.mT, sizes), _grouped(rows, w3.mT, sizes)
        del rows
        ctx.save_for_backward(x, gate, up, row_weights, sources, places, w1, w2, w3)
        return embedding_bag(places, _grouped(swiglu(gate, up, row_weights), w2.mT, sizes), mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, row_weights, sources, places, w1, w2, w3 = ctx.saved_tensors
        sizes, grad = ctx.sizes, grad.index_select(0, sources)
        grad_gate, grad_up, grad_weights, hidden = swiglu_backward(
            _grouped(grad, w2, sizes), gate.detach(), up.detach(), row_weights
        )
        grad_w2 = _outer(grad, hidden, sizes)
        del grad, hidden
        grad_rows = _grouped(grad_gate, w1, sizes)
        for out, part, weight in zip(grad_rows.split(sizes), grad_up.split(sizes), w3, strict=True):
            out.addmm_(part, weight)
        grad_x = embedding_bag(places, grad_rows, mode="sum")
        rows = torch.index_select(x, 0, sources, out=grad_rows)
        return grad_x, None, grad_weights[places], _outer(grad_gate, rows, sizes), grad_w2, _outer(grad_up, rows, sizes)


def _grouped(rows: Tensor, weights: Tensor, sizes: list[int]) -> Tensor:
    result = rows.new_empty(len(rows), weights.shape[2])
    for part, weight, out in zip(rows.split(sizes), weights, result.split(sizes), strict=True):
        torch.mm(part, weight, out=out)
    return result


def _outer(left: Tensor, right: Tensor, sizes: list[int]) -> Tensor:
    result = left.new_empty(len(sizes), left.shape[1], right.shape[1])
    for a, b, out in zip(left.split(sizes), right.split(sizes), result, strict=True):
        torch.mm(a.T, b, out=out)
    return result
