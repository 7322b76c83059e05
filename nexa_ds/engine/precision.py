"""Choose a run's precision: fp32, bf16 or fp16."""

import torch

from nexa_ds.config import RunConfig
from nexa_ds.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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
