"""Load a run or an export for inference."""

from pathlib import Path
from typing import Any

import torch

from nexa_ds.checkpoint.stored import StoredModel, load_stock_model, open_model
from nexa_ds.cluster.devices import _usable_gpus
from nexa_ds.engine.precision import has_fast_bf16
from nexa_ds.errors import InputError, did_you_mean
from nexa_ds.inference.quantize import quantize_layer
from nexa_ds.telemetry.terminal import say

DTYPES = ("auto", "float32", "bfloat16", "int8")
_SMALL_BYTES = 2**28


def preload(path: Path, dtype: str) -> tuple[Any, StoredModel]:
    """Load a model in `dtype`, onto the GPU if there is one. Returns the model and its description on disk.

    `auto` is bfloat16 where the hardware has it, unless the model is too small for that to save much.
    """
    _check_dtype(dtype)
    stored = open_model(path, say)
    return load_on_device(stored, dtype), stored


def load_on_device(stored: StoredModel, dtype: str) -> Any:
    device = torch.device("cuda" if _usable_gpus() else "cpu")
    if dtype == "auto":
        dtype = "bfloat16" if has_fast_bf16(device) and 4 * stored.parameters > _SMALL_BYTES else "float32"
    compute = torch.float32 if dtype == "float32" else torch.bfloat16
    model = load_stock_model(stored, compute, quantize_layer if dtype == "int8" else lambda layer: None)
    return model.to(device)


def _check_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise InputError(f"{dtype} is not a weight format. {did_you_mean(dtype, DTYPES)}")
