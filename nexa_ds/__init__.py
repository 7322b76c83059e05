"""Nexa pretrains domain-specialised Mixture-of-Experts language models with DeepSpeed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nexa_ds.inference.generator import Generator
    from nexa_ds.inference.sampling import Sampling
    from nexa_ds.optim.azure_sky import AzureSky

__all__ = ["AzureSky", "Generator", "Sampling"]
_HOMES = {"AzureSky": "optim.azure_sky", "Generator": "inference.generator", "Sampling": "inference.sampling"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `nexa --help` does not wait for PyTorch.
    if name not in _HOMES:
        raise AttributeError(f"module 'nexa_ds' has no attribute {name!r}")
    return getattr(import_module(f"nexa_ds.{_HOMES[name]}"), name)
