"""The matmul of the experts and the head, in whichever of PyTorch's two CPU libraries is faster on this processor."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_LEAST_WORK = 2**25  # multiplications; for fewer, generating oneDNN's code costs more than it saves
_PANEL = 1024  # columns of a result that MKL computes at once; with tens of thousands it loses a quarter of its rate
_CACHE_LINE = 16  # fp32 values


@cache
def _mkl_is_slow() -> bool:
    """PyTorch gives fp32 to MKL, which leaves AMD's AVX-512 unused, and so takes twice as long as oneDNN there."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def _is_cpu_fp32(matrix: Tensor) -> bool:
    return matrix.is_cpu and matrix.dtype == torch.float32


def _takes_onednn(left: Tensor, right: Tensor) -> bool:
    is_large = left.numel() * right.shape[1] >= _LEAST_WORK
    return _is_cpu_fp32(left) and is_large and _mkl_is_slow()


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    """It reads the right matrix in either layout, but copies a transposed left one. So that is the smaller one."""
    if not left.is_contiguous() and left.numel() > right.numel():
        return _by_onednn(right.T, left.T).T
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.T, None, "none", [], "")


def wide_matrix(like: Tensor, rows: int, columns: int) -> Tensor:
    """Room for a result with long rows. MKL's are spaced, or a power of two would put a column in one cache set."""
    spacing = _CACHE_LINE if _is_cpu_fp32(like) and not _mkl_is_slow() else 0
    return like.new_empty(rows, columns + spacing)[:, :columns]


def matmul(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """As `torch.mm`. No gradient passes through it."""
    if _takes_onednn(left, right):
        return out.copy_(_by_onednn(left, right))
    if not _is_cpu_fp32(left):
        return torch.mm(left, right, out=out)
    for panel, place in zip(right.split(_PANEL, 1), out.split(_PANEL, 1), strict=True):
        torch.mm(left, panel, out=place)
    return out


def add_matmul_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """As `total.addmm_`. No gradient passes through it."""
    return total.add_(_by_onednn(left, right)) if _takes_onednn(left, right) else total.addmm_(left, right)
