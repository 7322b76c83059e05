"""A GPU's experts in Triton, with the gather and SwiGLU inside the grouped matmuls. Importing it needs Triton.

The rows are the tokens' choices, sorted by expert. Each expert's rows fill whole tiles, so a tile meets one expert's
weights. A token's values are read where they lie, through `sources`, and no sorted copy of them is made.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake  # noqa: PLC2701

from nexa_ds.model.experts import arrange_rows, combine

_ROWS, _COLUMNS, _DEPTH = 128, 128, 64  # of a tile. A kernel that holds two results takes half the columns
_LAUNCH = {"ROWS": _ROWS, "DEPTH": _DEPTH, "num_warps": 8, "num_stages": 3}


def fused_experts(x: Tensor, chosen: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> Tensor:
    """As `routed_experts`."""
    return _FusedExperts.apply(x, chosen, weights.float(), w1, w2, w3)


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, chosen: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> Tensor:
        counts, places, sources, row_weights = arrange_rows(chosen, weights, w1.shape[0], _ROWS, static=True)
        ends = counts.cumsum(0)
        owners = torch.searchsorted(ends, torch.arange(0, sources.shape[0], _ROWS, device=x.device), right=True)
        gate, up, hidden = swiglu_matmul(x, sources, owners, row_weights, w1, w3)
        ctx.save_for_backward(x, gate, up, row_weights, sources, places, ends, owners, w1, w2, w3)
        return combine(down_matmul(hidden, owners, w2), places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, row_weights, sources, places, ends, owners, w1, w2, w3 = ctx.saved_tensors
        grad_gate, grad_up, grad_weights, hidden = swiglu_backward_matmul(
            grad, sources, owners, row_weights, w2, gate, up
        )
        grad_w2 = weight_matmul(hidden, grad, sources, ends, True)
        del hidden
        grad_x = combine(input_matmul(grad_gate, grad_up, owners, w1, w3), places)
        grad_w1 = weight_matmul(grad_gate, x, sources, ends, False)
        grad_w3 = weight_matmul(grad_up, x, sources, ends, False)
        return grad_x, None, grad_weights.sum(0)[places], grad_w1, grad_w2, grad_w3


def _operator(function: Callable[..., Any]) -> Any:
    """Hide a launch from the compiler, which calls the same function for the results' shapes."""
    operator = torch.library.custom_op(f"nexa::{function.__name__}", function, mutates_args=())
    operator.register_fake(function)
    return operator


def _launch(kernel: Any, grid: tuple[int, ...], *tensors: Tensor, **sizes: int) -> None:
    if not (tensors[0].is_meta or is_fake(tensors[0])):
        kernel[grid](*(tensor.contiguous() for tensor in tensors), **sizes, **_LAUNCH)


def _by_tiles(kernel: Any, owners: Tensor, *tensors: Tensor, inner: int, outer: int, columns: int) -> None:
    """For products of [rows, inner] by [inner, outer]. Programs that follow each other share their rows."""
    grid = (owners.shape[0] * triton.cdiv(outer, columns),)
    _launch(kernel, grid, owners, *tensors, INNER=inner, OUTER=outer, COLUMNS=columns)


@_operator
def swiglu_matmul(
    x: Tensor, sources: Tensor, owners: Tensor, row_weights: Tensor, w1: Tensor, w3: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's gate, up and weighted activation, as [rows, width]. `owners` holds each tile's expert."""
    _, width, size = w1.shape
    gate, up, hidden = (x.new_empty(sources.shape[0], width) for _ in range(3))
    tensors = x, sources, row_weights, w1, w3, gate, up, hidden
    _by_tiles(_swiglu, owners, *tensors, inner=size, outer=width, columns=_COLUMNS // 2)
    return gate, up, hidden


@_operator
def down_matmul(hidden: Tensor, owners: Tensor, w2: Tensor) -> Tensor:
    out = hidden.new_empty(hidden.shape[0], w2.shape[1])
    _by_tiles(_down, owners, hidden, w2, out, inner=w2.shape[2], outer=w2.shape[1], columns=_COLUMNS)
    return out


@_operator
def swiglu_backward_matmul(
    grad: Tensor, sources: Tensor, owners: Tensor, row_weights: Tensor, w2: Tensor, gate: Tensor, up: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `swiglu_backward`, from the tokens' gradients. That of the rows' weights comes in parts, [parts, rows]."""
    (_, size, width), columns = w2.shape, _COLUMNS // 2
    grad_gate, grad_up, hidden = (gate.new_empty(gate.shape) for _ in range(3))
    grad_weights = row_weights.new_empty(triton.cdiv(width, columns), gate.shape[0])
    tensors = grad, sources, row_weights, w2, gate, up, grad_gate, grad_up, grad_weights, hidden
    _by_tiles(_swiglu_backward, owners, *tensors, inner=size, outer=width, columns=columns)
    return grad_gate, grad_up, grad_weights, hidden


@_operator
def input_matmul(grad_gate: Tensor, grad_up: Tensor, owners: Tensor, w1: Tensor, w3: Tensor) -> Tensor:
    out = grad_gate.new_empty(grad_gate.shape[0], w1.shape[2])
    tensors = grad_gate, grad_up, w1, w3, out
    _by_tiles(_input_gradient, owners, *tensors, inner=w1.shape[1], outer=w1.shape[2], columns=_COLUMNS)
    return out


@_operator
def weight_matmul(rows: Tensor, x: Tensor, sources: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    """For each expert, its rows [·, width] transposed times their tokens [·, size]; or the transpose of that."""
    width, size = rows.shape[1], x.shape[1]
    out = rows.new_empty(ends.shape[0], *((size, width) if transposed else (width, size)))
    grid = triton.cdiv(width, _ROWS), triton.cdiv(size, _COLUMNS), ends.shape[0]
    sizes = {"WIDTH": width, "SIZE": size, "TRANSPOSED": transposed, "COLUMNS": _COLUMNS}
    _launch(_weight_gradient, grid, rows, x, sources, ends, out, **sizes)
    return out


@triton.jit
def _tile(owners: tl.tensor, OUTER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """This program's expert, rows and columns."""
    across = (OUTER + COLUMNS - 1) // COLUMNS
    tile, part = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across
    return tl.load(owners + tile), tile * ROWS + tl.arange(0, ROWS), part * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _block(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(matrix + rows[:, None] * WIDTH + columns[None, :], columns[None, :] < WIDTH, 0)


@triton.jit
def _weights(
    w: tl.tensor, expert: tl.tensor, rows: tl.tensor, columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    inside = (rows[:, None] < HEIGHT) & (columns[None, :] < WIDTH)
    return tl.load(w + expert * HEIGHT * WIDTH + rows[:, None] * WIDTH + columns[None, :], inside, 0)


@triton.jit
def _store(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    tl.store(matrix + rows[:, None] * WIDTH + columns[None, :], values, columns[None, :] < WIDTH)


@triton.jit
def _swiglu(
    owners: tl.tensor, x: tl.tensor, sources: tl.tensor, row_weights: tl.tensor, w1: tl.tensor, w3: tl.tensor,
    gates: tl.tensor, ups: tl.tensor, hidden: tl.tensor, INNER: tl.constexpr, OUTER: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, rows, columns = _tile(owners, OUTER, ROWS, COLUMNS)
    tokens = tl.load(sources + rows)
    gate, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INNER, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        values = _block(x, tokens, inner, INNER)
        gate = tl.dot(values, _weights(w1, expert, columns, inner, OUTER, INNER).T, gate)
        up = tl.dot(values, _weights(w3, expert, columns, inner, OUTER, INNER).T, up)
    _store(gates, rows, columns, gate, OUTER)
    _store(ups, rows, columns, up, OUTER)
    _store(hidden, rows, columns, gate * tl.sigmoid(gate) * up * tl.load(row_weights + rows)[:, None], OUTER)


@triton.jit
def _down(
    owners: tl.tensor, hidden: tl.tensor, w2: tl.tensor, out: tl.tensor, INNER: tl.constexpr, OUTER: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, rows, columns = _tile(owners, OUTER, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INNER, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        total = tl.dot(_block(hidden, rows, inner, INNER), _weights(w2, expert, columns, inner, OUTER, INNER).T, total)
    _store(out, rows, columns, total, OUTER)


@triton.jit
def _swiglu_backward(
    owners: tl.tensor, grad: tl.tensor, sources: tl.tensor, row_weights: tl.tensor, w2: tl.tensor, gates: tl.tensor,
    ups: tl.tensor, grad_gates: tl.tensor, grad_ups: tl.tensor, grad_weights: tl.tensor, hidden: tl.tensor,
    INNER: tl.constexpr, OUTER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, rows, columns = _tile(owners, OUTER, ROWS, COLUMNS)
    tokens, total = tl.load(sources + rows), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INNER, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        total = tl.dot(_block(grad, tokens, inner, INNER), _weights(w2, expert, inner, columns, INNER, OUTER), total)
    gate, up = _block(gates, rows, columns, OUTER).to(tl.float32), _block(ups, rows, columns, OUTER).to(tl.float32)
    weight, sigmoid = tl.load(row_weights + rows)[:, None], tl.sigmoid(gate)
    silu = gate * sigmoid
    _store(grad_gates, rows, columns, total * weight * up * (sigmoid + silu * (1 - sigmoid)), OUTER)
    _store(grad_ups, rows, columns, total * weight * silu, OUTER)
    _store(hidden, rows, columns, silu * up * weight, OUTER)
    across = (OUTER + COLUMNS - 1) // COLUMNS
    first = tl.program_id(0) % across * (tl.num_programs(0) // across * ROWS)
    tl.store(grad_weights + first + rows, tl.sum(total * silu * up, 1))


@triton.jit
def _input_gradient(
    owners: tl.tensor, grad_gates: tl.tensor, grad_ups: tl.tensor, w1: tl.tensor, w3: tl.tensor, out: tl.tensor,
    INNER: tl.constexpr, OUTER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, rows, columns = _tile(owners, OUTER, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INNER, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        total = tl.dot(
            _block(grad_gates, rows, inner, INNER), _weights(w1, expert, inner, columns, INNER, OUTER), total
        )
    for start in range(0, INNER, DEPTH):  # a loop of its own, so that one pair of blocks is in shared memory at a time
        inner = start + tl.arange(0, DEPTH)
        total = tl.dot(_block(grad_ups, rows, inner, INNER), _weights(w3, expert, inner, columns, INNER, OUTER), total)
    _store(out, rows, columns, total, OUTER)


@triton.jit
def _weight_gradient(
    values: tl.tensor, x: tl.tensor, sources: tl.tensor, ends: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr,
    SIZE: tl.constexpr, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    down, across = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    expert, total = tl.program_id(2).to(tl.int64), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert), DEPTH):
        rows = start + tl.arange(0, DEPTH).to(tl.int64)
        total = tl.dot(_block(values, rows, down, WIDTH).T, _block(x, tl.load(sources + rows), across, SIZE), total)
    places = down[:, None] + across[None, :] * WIDTH if TRANSPOSED else down[:, None] * SIZE + across[None, :]
    tl.store(out + expert * WIDTH * SIZE + places, total, (down[:, None] < WIDTH) & (across[None, :] < SIZE))
