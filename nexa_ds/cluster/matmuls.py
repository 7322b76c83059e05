"""Make matmuls as precise as their type says: no TF32 in place of fp32, and no partial sums in 16 bits."""

import contextlib
from collections.abc import Iterator

import torch

_CUBLAS = torch.backends.cuda.matmul
_SETTINGS = (
    (_CUBLAS, "fp32_precision"),
    (torch.backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
    (_CUBLAS, "allow_bf16_reduced_precision_reduction"),
    (_CUBLAS, "allow_fp16_reduced_precision_reduction"),
)


def use_full_precision() -> None:
    """Set PyTorch's switches for the whole process. Triton has its own, TRITON_F32_DEFAULT."""
    torch.set_float32_matmul_precision("highest")
    _CUBLAS.allow_bf16_reduced_precision_reduction = False
    _CUBLAS.allow_fp16_reduced_precision_reduction = False


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Use full precision within this block, and then give the caller's settings back."""
    with contextlib.ExitStack() as stack:
        for owner, name in _SETTINGS:
            stack.callback(setattr, owner, name, getattr(owner, name))
        with contextlib.suppress(RuntimeError):  # PyTorch has no one answer once a backend's own switch was set
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        use_full_precision()
        yield
