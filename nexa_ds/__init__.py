"""Nexa pretrains domain-specialised Mixture-of-Experts language models with DeepSpeed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nexa_ds.errors import InputError, Interrupted, NexaError

if TYPE_CHECKING:
    from nexa_ds.api import evaluate, export, merge, prepare, study
    from nexa_ds.inference.generator import Generator
    from nexa_ds.inference.sampling import Sampling
    from nexa_ds.model.objective import TokenOutputs
    from nexa_ds.optim.azure_sky import AzureSky
    from nexa_ds.run.extensions import Scorer
    from nexa_ds.trainer import Trainer

__version__ = "0.2.0"
__all__ = [
    "AzureSky",
    "Generator",
    "InputError",
    "Interrupted",
    "NexaError",
    "Sampling",
    "Scorer",
    "TokenOutputs",
    "Trainer",
    "evaluate",
    "export",
    "merge",
    "prepare",
    "study",
]
_HOMES = {
    "Trainer": "trainer",
    "prepare": "api",
    "evaluate": "api",
    "export": "api",
    "merge": "api",
    "study": "api",
    "Generator": "inference.generator",
    "Sampling": "inference.sampling",
    "AzureSky": "optim.azure_sky",
    "TokenOutputs": "model.objective",
    "Scorer": "run.extensions",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `nexa --help` does not wait for PyTorch.
    if name not in _HOMES:
        raise AttributeError(f"module 'nexa_ds' has no attribute {name!r}")
    return getattr(import_module(f"nexa_ds.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
