"""Measure a rank: utilisation, free memory, peak FLOP/s and `torch.profiler` traces."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from nexa_ds.cluster.datasheets import datasheet_flops
from nexa_ds.cluster.threads import wait_for
from nexa_ds.model.matmul import matmul
from nexa_ds.telemetry.meters import Cgroup, CpuMeter, GpuMeter, GpuSample, host_memory

_PERIOD_SECONDS = 1.0


class Sample(NamedTuple):
    """One reading of a rank's CPU, memory and GPU. Without a GPU, the `gpu_` fields are NaN."""

    cpu_load: float
    io_wait: float
    host_memory: float  # the fraction in use
    gpu_load: float
    gpu_memory: float
    gpu_watts: float
    spare_bytes: float  # device memory available to a step, including the allocator's cache


class Probes:
    """Samples utilisation and memory into `latest`, every second, on a background thread.

    Create it after loading the model: memory in use by then is not counted as spare.
    """

    def __init__(self, device: torch.device, local_ranks: int) -> None:
        self._device, self._local_ranks, self._cgroup = device, local_ranks, Cgroup()
        self._cpu, self._gpu = CpuMeter(self._cgroup), None
        self._at_rest_bytes = psutil.Process().memory_info().data
        if device.type == "cuda":
            uuid = str(torch.cuda.get_device_properties(device).uuid)
            self._gpu = GpuMeter(device.index, os.environ.get("CUDA_VISIBLE_DEVICES"), uuid)
            self._at_rest_bytes = torch.cuda.memory_allocated(device)
        self.latest = self._sample()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="nexa-probes", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        wait_for(self._thread)

    def _run(self) -> None:
        while not self._closed.wait(_PERIOD_SECONDS):
            self.latest = self._sample()

    def _sample(self) -> Sample:
        memory = host_memory(self._cgroup, self._local_ranks)
        if self._gpu:
            within_reach: float = torch.cuda.mem_get_info(self._device)[0] + torch.cuda.memory_reserved(self._device)
        else:
            within_reach = memory.free_bytes + psutil.Process().memory_info().data
        gpu = self._gpu.sample() if self._gpu else GpuSample()
        return Sample(
            *self._cpu.sample(), 1 - memory.free_bytes / memory.total_bytes, *gpu, within_reach - self._at_rest_bytes
        )


def device_bytes(device: torch.device, local_ranks: int) -> float:
    """Return this rank's total device memory: its GPU's, or its part of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory(Cgroup(), local_ranks).total_bytes


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the peak FLOP/s for MFU: a GPU's dense bf16 rate by its datasheet, or else a measured matmul."""
    listed = datasheet_flops(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return listed or matmul_rate(device, dtype)


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int | None = None, repeats: int = 4) -> float:
    """Measure the best FLOP/s of a square matmul."""
    size = size or (4096 if device.type == "cuda" else 256 if dtype == torch.float16 else 1024)
    a, b, out = torch.randn(3, size, size, device=device).to(dtype)
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        float(matmul(a, b.T, out)[0, 0])  # reading the result waits for the device
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


@contextmanager
def profiled(wanted: bool, run: Path, step: int, rank: int) -> Iterator[None]:
    """If `wanted`, profile the block and write a Chrome trace to RUN/profile."""
    if not wanted:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    (run / "profile").mkdir(exist_ok=True)
    profile.export_chrome_trace(str(run / "profile" / f"step-{step:08d}-rank-{rank}.json"))
