import math
from types import SimpleNamespace

import pynvml
import pytest
from helpers import log

from nexa_ds.dashboard.status import health
from nexa_ds.telemetry.meters import Cgroup, GpuMeter


@pytest.fixture
def nvml(monkeypatch):
    def by_uuid(name):
        if name not in ("GPU-abc", "MIG-def"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return {"GPU-abc": 30, "MIG-def": 40}[name]

    def rates(handle):
        if handle == 40:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=50)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", by_uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", rates)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: SimpleNamespace(used=handle, total=100))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", lambda handle: 300_000)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((1, None), (0.5, 0.01, 300)),
        ((1, "4, 5,6"), (0.5, 0.05, 300)),
        ((0, "GPU-abc"), (0.5, 0.3, 300)),
        ((0, "2", "abc"), (0.5, 0.3, 300)),
        ((0, "MIG-def", "abc"), (math.nan, 0.4, 300)),
        ((0, ""), (math.nan,) * 3),
        ((0, "GPU-gone"), (math.nan,) * 3),
    ],
)
def test_gpus_by_index_or_uuid(nvml, arguments, expected):
    assert GpuMeter(*arguments).sample() == pytest.approx(expected, nan_ok=True)


def test_no_nvml(monkeypatch):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    assert all(map(math.isnan, GpuMeter(0, None).sample()))


@pytest.mark.parametrize(
    "files",
    [
        {"own": "0::/job/task", "job/task/memory.max": "max", "job/memory.max": "1000", "job/memory.current": "700"}
        | {"job/memory.stat": "inactive_file 100", "job/cpu.max": "50000 100000", "job/cpu.stat": "usage_usec 2000000"},
        {
            "own": "4:memory:/job\n3:cpu,cpuacct:/job",
            "memory/job/memory.limit_in_bytes": "1000",
            "memory/job/memory.usage_in_bytes": "700",
        }
        | {
            "memory/job/memory.stat": "total_inactive_file 100",
            "cpu/job/cpu.cfs_quota_us": "50000",
            "cpu/job/cpu.cfs_period_us": "100000",
        }
        | {"cpu/job/cpuacct.usage": "2000000000"},
    ],
)
def test_cgroup_limits(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    cgroup = Cgroup(tmp_path, tmp_path / "own")
    assert cgroup.memory() == (1000, 400) and cgroup.cpu() == (0.5, 2)


def test_phases_fit_in_the_step_and_health_says_what_to_change(expert_parallel):
    row = log(expert_parallel, "ranks")[-1]
    phases = [row[f"{name}_seconds"][1] for name in ("compute", "communication", "optimizer")]
    assert min(phases) > 0 and sum(phases) <= row["step_seconds"][1]
    checks = {
        one.name: one
        for one in health([row | {"compute_seconds": [1, 3], "data_wait_seconds": [9, 0], "host_memory": [0.2, 0.2]}])
    }
    assert "Rank 1" in checks["Load split"].advice and not checks["I/O wait"].healthy and checks["Memory"].healthy
