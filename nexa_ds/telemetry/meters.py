"""Measure a job's CPU, memory and GPU, within its cgroup, affinity and resource limits. What cannot be read is NaN."""

import math
import os
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pynvml


class HostMemory(NamedTuple):
    """The host memory that may be used, and how much of it is free."""

    total_bytes: float
    free_bytes: float


class Cgroup:
    """Reads cgroup v1 or v2 limits. SLURM sets them on a parent of the task's group, so all levels count."""

    def __init__(self, root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> None:
        self._root = root
        entries = [line.split(":", 2) for line in _read(membership).splitlines()]
        self._paths = {controller: path for _, controllers, path in entries for controller in controllers.split(",")}

    def memory(self) -> HostMemory:
        total = free = math.inf
        for level in self._levels("memory"):
            limit = _read(level / "memory.max") or _read(level / "memory.limit_in_bytes")
            if limit.isdigit():
                used = int(_read(level / "memory.current") or _read(level / "memory.usage_in_bytes") or 0)
                stat = _table(level / "memory.stat")
                cache = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("inactive_file", "active_file"))
                total, free = min(total, int(limit)), min(free, int(limit) - used + cache)
        return HostMemory(total, free)

    def cpu(self) -> tuple[float, float]:
        """The tightest quota in cores, and the CPU seconds used under it."""
        tightest = (math.inf, 0.0)
        for level in self._levels("cpu"):
            quota = _read(level / "cpu.max").split() or [
                _read(level / "cpu.cfs_quota_us"),
                _read(level / "cpu.cfs_period_us"),
            ]
            if quota[0].isdigit():
                used = (
                    _table(level / "cpu.stat").get("usage_usec", 0) / 1e6
                    or int(_read(level / "cpuacct.usage") or 0) / 1e9
                )
                tightest = min(tightest, (int(quota[0]) / int(quota[1]), used))
        return tightest

    def _levels(self, controller: str) -> Iterator[Path]:
        top = self._root / controller if controller in self._paths else self._root
        own = Path(self._paths.get(controller, self._paths.get("", "/")).lstrip("/"))
        return (top / level for level in (own, *own.parents))


def host_memory(cgroup: Cgroup, sharers: int = 1) -> HostMemory:
    """Return this process's part of the memory, when `sharers` ranks share the host and the cgroup."""
    machine, group, own = psutil.virtual_memory(), cgroup.memory(), psutil.Process().memory_info()
    total, free = min(machine.total, group.total_bytes) / sharers, min(machine.available, group.free_bytes) / sharers
    for kind, used in ((resource.RLIMIT_AS, own.vms), (resource.RLIMIT_DATA, own.data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            total, free = min(total, limit), min(free, limit - used)
    return HostMemory(total, free)


class CpuMeter:
    """Measures the utilisation of the job's cores, within its affinity and cgroup quota."""

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._last = self._counters()

    def sample(self) -> tuple[float, float]:
        """The busy and the I/O-waiting fraction of the job's cores since the last call."""
        before, self._last = self._last, self._counters()
        total, idle, waiting, used, seconds = (new - old for new, old in zip(self._last, before, strict=True))
        if total <= 0:
            return 0.0, 0.0
        of_quota = used / (seconds * self._cgroup.cpu()[0])
        return min(1.0, max(1 - (idle + waiting) / total, of_quota)), max(0.0, waiting / total)

    def _counters(self) -> tuple[float, ...]:
        cores = os.sched_getaffinity(0)
        times = [one for core, one in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
        total = sum(sum(one) - one.guest - one.guest_nice for one in times)
        return (
            total,
            sum(one.idle for one in times),
            sum(one.iowait for one in times),
            self._cgroup.cpu()[1],
            time.monotonic(),
        )


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _table(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value in map(str.split, _read(path).splitlines())}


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
