"""One GPU's utilisation, memory and power, through NVML. What cannot be read is NaN."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml


class GpuSample(NamedTuple):
    """One GPU reading. `load` and `memory_fraction` run from 0 to 1."""

    load: float = math.nan
    memory_fraction: float = math.nan
    watts: float = math.nan


class GpuMeter:
    """Reads one GPU through NVML.

    NVML ignores CUDA_VISIBLE_DEVICES (`visible`) and may number GPUs differently, so CUDA's `uuid` takes precedence.
    """

    def __init__(self, index: int, visible: str | None, uuid: str | None = None) -> None:
        self._handle: Any = None
        names = [name.strip() for name in visible.split(",") if name.strip()] if visible is not None else None
        if names is not None and index >= len(names):
            return
        name = str(index) if names is None else names[index]
        name = f"GPU-{uuid}" if uuid and not name.startswith("MIG-") else name
        try:
            pynvml.nvmlInit()
            self._handle = (
                pynvml.nvmlDeviceGetHandleByIndex(int(name))
                if name.isdigit()
                else pynvml.nvmlDeviceGetHandleByUUID(name)
            )
        except pynvml.NVMLError:
            self._handle = None

    def sample(self) -> GpuSample:
        def memory_fraction(handle: Any) -> float:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            return memory.used / memory.total

        return GpuSample(
            self._ask(lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100),
            self._ask(memory_fraction),
            self._ask(lambda handle: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000),
        )

    def _ask(self, query: Callable[[Any], float]) -> float:
        try:
            return math.nan if self._handle is None else query(self._handle)
        except pynvml.NVMLError:  # a MIG slice reports its memory alone
            return math.nan
