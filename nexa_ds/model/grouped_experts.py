"""SwiGLU experts for a GPU: six grouped matmuls a layer, with fixed shapes and no host sync.

Dispatch is one gather and combine is one gather-and-sum, forward and backward, so nothing is zero-filled or
scattered. The router's weights are applied inside the activation, where rows are narrowest.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from nexa_ds.model.experts import _arrange_rows
from nexa_ds.model.kernels import swiglu, swiglu_backward


def _grouped_experts(
    kernel: str, x: Tensor, chosen: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor
) -> Tensor:
    """As `routed_experts`. `kernel` is "grouped_mm" for PyTorch's grouped matmul, or "triton" for DeepSpeed's."""
    return _GroupedExperts.apply(kernel, x, chosen, weights.float(), w1, w2, w3)


class _GroupedExperts(torch.autograd.Function):
    """The forward and backward pass of `_grouped_experts`."""

    @staticmethod
    def forward(
        ctx: Any, kernel: str, x: Tensor, chosen: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor
    ) -> Tensor:
        counts, places, sources, row_weights = _arrange_rows(chosen, weights, w1.shape[0], static=True)
        ends = counts.cumsum(0).int()
        gate_up = _matmul(x.index_select(0, sources), torch.cat([w1, w3], 1).mT, ends, kernel)
        ctx.kernel = kernel
        ctx.save_for_backward(x, gate_up, row_weights, sources, places, ends, w1, w2, w3)
        return _combine(_matmul(swiglu(*gate_up.chunk(2, 1), row_weights), w2.mT, ends, kernel), places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_up, row_weights, sources, places, ends, w1, w2, w3 = ctx.saved_tensors
        kernel, grad = ctx.kernel, grad.index_select(0, sources)
        grad_gate, grad_up, grad_weights, hidden = swiglu_backward(
            _matmul(grad, w2, ends, kernel), *gate_up.detach().chunk(2, 1), row_weights
        )
        grad_w2 = _matmul(grad.T, hidden, ends, kernel)
        grad_gate_up = torch.cat([grad_gate, grad_up], 1)
        del grad, hidden, grad_gate, grad_up
        grad_x = _combine(_matmul(grad_gate_up, torch.cat([w1, w3], 1), ends, kernel), places)
        grad_w1, grad_w3 = _matmul(grad_gate_up.T, x.index_select(0, sources), ends, kernel).chunk(2, 1)
        return None, grad_x, None, grad_weights[places], grad_w1.contiguous(), grad_w2, grad_w3.contiguous()


def _combine(rows: Tensor, places: Tensor) -> Tensor:
    """Sum each token's expert outputs. Either form is one kernel; the compiler fuses the first with what follows."""
    return rows[places].sum(1) if torch.compiler.is_compiling() else embedding_bag(places, rows, mode="sum")


def _matmul(left: Tensor, right: Tensor, ends: Tensor, kernel: str) -> Tensor:
    return (_opaque_matmul if torch.compiler.is_compiling() else _grouped_matmul)(left, right, ends, kernel)


def _grouped_matmul(left: Tensor, right: Tensor, ends: Tensor, kernel: str) -> Tensor:
    """[rows, a] by [experts, a, b] gives [rows, b]; [a, rows] by [rows, b] gives [experts, a, b]."""
    if kernel == "triton":
        from deepspeed.ops.triton_ops.group_gemm_triton import _group_gemm, _grouped_dw

        return _group_gemm(left, right, ends) if right.ndim == 3 else _grouped_dw(left.T, right, ends, len(ends))
    if right.data_ptr() % 16:  # ZeRO-3 gathers a weight to any offset of a shared buffer
        right = right.clone()
    return torch._grouped_mm(left, right, offs=ends)


_opaque_matmul = torch.library.custom_op("nexa::grouped_matmul", _grouped_matmul, mutates_args=())


@_opaque_matmul.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor, kernel: str) -> Tensor:
    return left.new_empty(*[ends.shape[0]] * (right.ndim == 2), left.shape[0], right.shape[-1])
