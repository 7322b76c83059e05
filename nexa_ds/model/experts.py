"""SwiGLU experts, with dispatch and combine folded in.

The CPU's kernel has one matmul for each expert. It reads their token counts on the host, so a GPU uses it only as a
last resort. A GPU's kernel has six grouped matmuls a layer, with fixed shapes and no host sync. There dispatch is one
gather and combine is one gather-and-sum, so nothing is zero-filled or scattered, and the router's weights are applied
inside the activation, where rows are narrowest.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from nexa_ds.model.kernels import swiglu, swiglu_backward
from nexa_ds.model.matmul import add_matmul_, matmul

_ROW_MULTIPLE = 32  # oneDNN generates code for each new matmul shape, which takes longer than the matmul


@torch.compiler.disable  # its shapes depend on the routing
def routed_experts(x: Tensor, chosen: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> Tensor:
    """Run each token through its top-k SwiGLU experts, and return the weighted sum [tokens, hidden].

    x is [tokens, hidden]; chosen and weights [tokens, k]; w1 and w3 [experts, width, hidden]; w2 [experts, hidden,
    width].
    """
    return _RoutedExperts.apply(x, chosen, weights.float(), w1, w2, w3)


def arrange_rows(
    chosen: Tensor, weights: Tensor, experts: int, multiple: int = _ROW_MULTIPLE, static: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sort the tokens by expert, as the rows of one matrix. Padding rows read token 0 and have weight 0.

    Returns each expert's number of rows, a `multiple`; each choice's row [tokens, k]; and each row's token and weight.
    With `static` the rows' total follows from the shapes alone, so there is no host sync, and no expert is empty.
    """
    by_expert, order = chosen.flatten().sort(stable=True)
    counts = torch.searchsorted(by_expert, torch.arange(experts + 1, device=chosen.device)).diff()
    index = torch.arange(order.shape[0], device=chosen.device)
    if static:
        total = ((order.shape[0] + multiple - 1) // multiple + experts) * multiple
        spare = multiple - counts % multiple
        spare = torch.cat([spare[:-1], total - order.shape[0] - spare[:-1].sum(0, keepdim=True)])
    else:
        spare = -counts % multiple
        total = order.shape[0] + int(spare.sum())
    places = torch.zeros_like(order).index_copy(0, order, index + (spare.cumsum(0) - spare)[by_expert])
    sources = order.new_zeros(total).index_copy(0, places, index // chosen.shape[1])
    row_weights = weights.new_zeros(total).index_copy(0, places, weights.flatten())
    return counts + spare, places.view_as(chosen), sources, row_weights


class _RoutedExperts(torch.autograd.Function):
    """The forward and backward pass of `routed_experts`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, chosen: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> Tensor:
        counts, places, sources, row_weights = arrange_rows(chosen, weights, len(w1))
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
            add_matmul_(out, part, weight)
        grad_x = embedding_bag(places, grad_rows, mode="sum")
        rows = torch.index_select(x, 0, sources, out=grad_rows)
        return grad_x, None, grad_weights[places], _outer(grad_gate, rows, sizes), grad_w2, _outer(grad_up, rows, sizes)


def _grouped(rows: Tensor, weights: Tensor, sizes: list[int]) -> Tensor:
    result = rows.new_empty(len(rows), weights.shape[2])
    for part, weight, out in zip(rows.split(sizes), weights, result.split(sizes), strict=True):
        matmul(part, weight, out)
    return result


def _outer(left: Tensor, right: Tensor, sizes: list[int]) -> Tensor:
    result = left.new_empty(len(sizes), left.shape[1], right.shape[1])
    for a, b, out in zip(left.split(sizes), right.split(sizes), result, strict=True):
        matmul(a.T, b, out)
    return result


def grouped_experts(
    kernel: str, x: Tensor, chosen: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor
) -> Tensor:
    """As `routed_experts`. `kernel` is "grouped_mm" for PyTorch's grouped matmul, or "triton" for DeepSpeed's."""
    return _GroupedExperts.apply(kernel, x, chosen, weights.float(), w1, w2, w3)


class _GroupedExperts(torch.autograd.Function):
    """The forward and backward pass of `grouped_experts`."""

    @staticmethod
    def forward(
        ctx: Any, kernel: str, x: Tensor, chosen: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor
    ) -> Tensor:
        counts, places, sources, row_weights = arrange_rows(chosen, weights, w1.shape[0], static=True)
        ends = counts.cumsum(0).int()
        gate_up = _matmul(x.index_select(0, sources), torch.cat([w1, w3], 1).mT, ends, kernel)
        ctx.kernel = kernel
        ctx.save_for_backward(x, gate_up, row_weights, sources, places, ends, w1, w2, w3)
        return combine(_matmul(swiglu(*gate_up.chunk(2, 1), row_weights), w2.mT, ends, kernel), places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_up, row_weights, sources, places, ends, w1, w2, w3 = ctx.saved_tensors
        kernel, grad = ctx.kernel, grad.index_select(0, sources)
        grad_gate, grad_up, grad_weights, hidden = swiglu_backward(
            _matmul(grad, w2, ends, kernel), *gate_up.detach().chunk(2, 1), row_weights
        )
        grad_w2 = _matmul(grad.T, hidden, ends, kernel)
        # In the other order than in the forward pass, or the compiler would keep that pass's copy of the weights.
        grad_up_gate = torch.cat([grad_up, grad_gate], 1)
        del grad, hidden, grad_gate, grad_up
        grad_x = combine(_matmul(grad_up_gate, torch.cat([w3, w1], 1), ends, kernel), places)
        grad_w3, grad_w1 = _matmul(grad_up_gate.T, x.index_select(0, sources), ends, kernel).chunk(2, 1)
        return None, grad_x, None, grad_weights[places], grad_w1.contiguous(), grad_w2, grad_w3.contiguous()


def combine(rows: Tensor, places: Tensor) -> Tensor:
    """Sum each token's expert outputs. Either form is one kernel; the compiler fuses the first with what follows."""
    return rows[places].sum(1) if torch.compiler.is_compiling() else embedding_bag(places, rows, mode="sum")


def _matmul(left: Tensor, right: Tensor, ends: Tensor, kernel: str) -> Tensor:
    return (_opaque_matmul if torch.compiler.is_compiling() else _grouped_matmul)(left, right, ends, kernel)


def _grouped_matmul(left: Tensor, right: Tensor, ends: Tensor, kernel: str) -> Tensor:
    """[rows, a] by [experts, a, b] gives [rows, b]; [a, rows] by [rows, b] gives [experts, a, b]."""
    if kernel == "triton":
        from deepspeed.ops.triton_ops.group_gemm_triton import _group_gemm, _grouped_dw  # noqa: PLC2701

        return _group_gemm(left, right, ends) if right.ndim == 3 else _grouped_dw(left.T, right, ends, len(ends))
    if right.data_ptr() % 16:  # ZeRO-3 gathers a weight to any offset of a shared buffer
        right = right.clone()
    return torch._grouped_mm(left, right, offs=ends)


_opaque_matmul = torch.library.custom_op("nexa::grouped_matmul", _grouped_matmul, mutates_args=())


@_opaque_matmul.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor, kernel: str) -> Tensor:
    return left.new_empty(*([ends.shape[0]] if right.ndim == 2 else []), left.shape[0], right.shape[-1])
