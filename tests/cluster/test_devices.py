"""GPUs that are there but unusable. Only the hardware's answers are faked."""

import os
import warnings

import pytest
import torch
from helpers import NEXA, finish, free_port, nexa, start

from nexa_ds.cluster import devices
from nexa_ds.errors import InputError, NexaError

ABSENT = {"CUDA_VISIBLE_DEVICES": "99"}  # so that it is unusable on a machine with GPUs too


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    def is_available():
        warnings.warn("The NVIDIA driver on your system is too old (Triggered internally at x.cpp:1.)", stacklevel=1)
        return False

    for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_VISIBLE"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(devices, "_DEVICE_FILES", str(tmp_path / "nvidia[0-9]*"))
    monkeypatch.setattr(devices, "_PCI_DEVICES", str(tmp_path / "pci/*"))
    warnings.simplefilter("ignore")  # as `nexa pretrain` does


@pytest.mark.parametrize("grant", ["CUDA_VISIBLE_DEVICES=0,1", "SLURM_GPUS_ON_NODE=4", "SLURM_STEP_GPUS=0"])
def test_a_grant_that_torch_cannot_use_is_refused_unless_the_cpu_is_asked_for(old_driver, monkeypatch, grant):
    monkeypatch.setenv(*grant.split("="))
    with pytest.raises(InputError, match=r"grants GPUs .* too old\. .*install a"):
        devices.usable_gpus()
    for nothing in ("", "-1", "NoDevFiles"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", nothing)
        assert devices.choose_device(0).type == "cpu" and not devices.unused_gpus_notice()


def test_gpus_without_a_grant_are_never_passed_over_in_silence(old_driver, monkeypatch, tmp_path):
    assert devices.usable_gpus() == 0 and not devices.unused_gpus_notice()
    (tmp_path / "pci/0").mkdir(parents=True)
    (tmp_path / "pci/0/vendor").write_text("0x10de\n")
    (tmp_path / "pci/0/class").write_text("0x030200\n")
    assert "Training on the CPU" in devices.unused_gpus_notice()  # a card without a driver
    (tmp_path / "nvidia0").touch()
    with pytest.raises(InputError, match="NVIDIA devices .* too old"):
        devices.usable_gpus()
    monkeypatch.setenv("SLURM_JOB_ID", "1")  # a CPU job beside other jobs' GPUs
    assert "Ask SLURM" in devices.unused_gpus_notice()


@pytest.mark.parametrize(("cause", "status"), [("no kernel image is available", 2), ("out of memory", 1)])
def test_a_gpu_that_is_counted_but_runs_nothing(monkeypatch, cause, status):
    def set_device(device):
        raise RuntimeError(f"CUDA error: {cause}\nCompile with TORCH_USE_CUDA_DSA")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,7")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    with pytest.raises(NexaError, match=cause) as caught:
        devices.choose_device(0)
    assert caught.value.exit_status == status and "only 1 of" in devices.unused_gpus_notice()


@pytest.mark.slow
def test_one_bad_rank_ends_all_with_its_cause_and_the_doctor_gives_it_too(job, tmp_path):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [*NEXA, "pretrain", *job, tmp_path / "run"]
    statuses, outputs = finish([start(*command, env=shared | own) for own in ({"RANK": "0"}, {"RANK": "1"} | ABSENT)])
    assert statuses == [2, 2] and all("=99 grants GPUs" in output for output in outputs), outputs
    assert not (tmp_path / "run/run.json").exists()
    assert "cannot use them" in nexa("doctor", env=ABSENT, cwd=tmp_path, status=1).stdout
