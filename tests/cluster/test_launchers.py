"""What a rank makes of its launcher."""

import math
import os

import pytest
from helpers import (
    local_deepspeed,
    run,
)

from nexa_ds.cluster.launcher import Placement, export_rendezvous, honour_grant, placement
from nexa_ds.cluster.stopping import parse_time_left
from nexa_ds.errors import InputError


@pytest.mark.parametrize(
    ("nodes", "count", "master"),
    [("gpu[07-09,12],big1", 5, "gpu07"), ("a,b[1-2]", 3, "a"), ("r[1-2]n[3,5]", 4, "r1n3"), ("gpu07", 1, "127.0.0.1")],
)
def test_the_master_is_found_without_scontrol(monkeypatch, nodes, count, master):
    step = {"SLURM_STEP_NODELIST": nodes, "SLURM_STEP_NUM_NODES": str(count), "SLURM_STEP_NUM_TASKS": "8", "PATH": ""}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", step)
        export_rendezvous(Placement(5, 8, 1))
    assert step["MASTER_ADDR"] == master
    assert step.get("NCCL_SOCKET_IFNAME") == step.get("GLOO_SOCKET_IFNAME") == ("lo" if count == 1 else None)


def test_the_deepspeed_launcher_keeps_to_the_granted_gpus(tmp_path):
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    (tmp_path / "rank.py").write_text(
        "import os\nfrom nexa_ds.cluster.launcher import restore_granted_devices\n"
        "restore_granted_devices()\nprint('sees', os.environ['CUDA_VISIBLE_DEVICES'], 'only')\n"
    )
    launcher = local_deepspeed(tmp_path / "hosts")
    # The CUDA accelerator's class, so that the launcher sets the variable that it would on a GPU node.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'deepspeed.launcher.launch' in sys.orig_argv:\n"
        "    from deepspeed.accelerator import get_accelerator\n"
        "    type(get_accelerator()).visible_devices_envs = lambda self: ['CUDA_VISIBLE_DEVICES']\n"
        "    type(get_accelerator()).set_visible_devices_envs = "
        "lambda self, env, ids: env.update(CUDA_VISIBLE_DEVICES=','.join(map(str, ids)))\n"
    )
    done = run(*launcher, tmp_path / "rank.py", env={"CUDA_VISIBLE_DEVICES": "4,5,6,7", "PYTHONPATH": str(tmp_path)})
    assert done.stdout.count("4,5 ") == 2
    assert honour_grant("5,6", "4,5,6,7") == "5,6" and honour_grant("0,1", "GPU-a,GPU-b") == "GPU-a,GPU-b"
    with pytest.raises(InputError, match="Lower its slots"):
        honour_grant("0,1,2", "4,5")


def test_ranks_come_from_any_launcher():
    slurm = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
    assert placement(slurm) == Placement(5, 8, 1)
    assert placement(slurm | {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "2"}) == Placement(2, 4, 2)
    assert placement({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None  # a batch script itself
    assert [parse_time_left(text) for text in ("4:05\n", "1-02:00:00", "UNLIMITED")] == [245, 93_600, math.inf]
