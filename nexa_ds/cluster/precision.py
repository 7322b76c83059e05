"""Choose a run's precision, and make matmuls as precise as their type says: no TF32, and no partial sums in 16 bits."""

import contextlib
from collections.abc import Iterator

import torch

from nexa_ds.config import RunConfig
from nexa_ds.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CUBLAS = torch.backends.cuda.matmul
_SETTINGS = (
    (_CUBLAS, "fp32_precision"),
    (torch.backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
    (_CUBLAS, "allow_bf16_reduced_precision_reduction"),
    (_CUBLAS, "allow_fp16_reduced_precision_reduction"),
)


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device supports bf16 natively, without emulation."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def choose_precision(config: RunConfig, device_type: str, fast_bf16: bool) -> str:
    """Resolve the config's precision for this hardware. Raises if it demands fp16 and that is unsupported."""
    if config.fp16.enabled is True:
        from deepspeed.accelerator import get_accelerator

        if not get_accelerator().is_fp16_supported():
            raise InputError("fp16.enabled is true, but this hardware cannot train in fp16. Leave it at auto.")
    return config.precision(device_type, fast_bf16)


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
