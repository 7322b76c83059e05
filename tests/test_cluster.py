"""Real ssh hosts and real SLURM nodes, inside testbed.sh; and what a rank makes of its launcher."""

import math
import os
import shutil
import sys

import pytest
from helpers import ROOT, assert_same_run, events, layout, local_deepspeed, log, nexa, run, sample_records, write_jsonl

from nexa_ds.cluster.doctor import check_node
from nexa_ds.cluster.hostfile import read_hostfile
from nexa_ds.cluster.launcher import Placement, honour_grant, placement
from nexa_ds.cluster.stopping import parse_time_left
from nexa_ds.corpus.store import Corpus
from nexa_ds.errors import InputError

HAS_TESTBED = os.geteuid() == 0 and all(
    shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin") for name in ("sshd", "pdsh", "slurmd", "munged", "ip")
)
needs_testbed = pytest.mark.skipif(
    not HAS_TESTBED and not os.environ.get("CI"), reason="needs root and the packages in testbed.sh"
)


def in_testbed(kind, script, *arguments, cwd):
    env = {"NEXA_ROOT": str(ROOT), "NEXA_PYTHON": sys.executable}
    return run(ROOT / "tests/testbed.sh", kind, "bash", "-ec", script, "-", *arguments, cwd=cwd, env=env, timeout=600)


@pytest.mark.slow
@needs_testbed
def test_two_ssh_hosts(reference, job, tmp_path):
    script = """
        nexa doctor --hostfile $TESTBED/hostfile
        nexa doctor --hostfile $TESTBED/hostfile --out /dev/shm/run || echo "doctor status $?"
        deepspeed --hostfile $TESTBED/hostfile $NEXA_ROOT/launch/pretrain.py "$@"
    """
    done = in_testbed("hosts", script, *job, tmp_path / "run", *layout(2, 2), cwd=tmp_path)
    assert (
        "GB/s over 2 ranks" in done.stdout
        and "not shared with this node" in done.stdout
        and "doctor status 1" in done.stdout
    )
    assert_same_run(reference, tmp_path / "run")


@pytest.mark.slow
@needs_testbed
def test_slurm_signals_requeues_and_finishes(reference, job, tmp_path):
    # SLURM sends the signal as soon as less than 120 s are left. Here that is at once, so that the job cannot
    # finish first; after the requeue it gets more time.
    script = """
        wait_for_all() { while [[ -n $(squeue -h) ]]; do sleep 0.5; done; }
        submit() { sbatch --parsable --nodes 2 --ntasks-per-node 1 --output "$1" "${@:2}"; }
        id=$(submit train.out --time 10 $NEXA_ROOT/launch/pretrain.sbatch "$@")
        until [[ -f run/config.json ]]; do sleep 0.1; done
        scontrol update job $id TimeLimit=1
        until grep -q requeueing train.out; do sleep 0.1; done
        until [[ $(squeue -h -j $id -o %T) == PENDING ]]; do sleep 0.2; done
        scontrol update job $id TimeLimit=10  # SLURM refuses a start before the old credential expires
        wait_for_all
        scontrol show job $id
        id=$(submit bad.out $NEXA_ROOT/launch/pretrain.sbatch --config nonsense)
        wait_for_all
        scontrol show job $id
    """
    slow_python = tmp_path / "python"  # steps of 2.5 s until the first save, as SLURM looks at its clock twice a minute
    slow_python.write_text(
        f'#!/bin/bash\nFAULT="slow $([[ -d run/checkpoints ]] && echo 0 || echo 2500)" exec {sys.executable} '
        f'{ROOT}/tests/inject.py "${{@:4}}"\n'
    )
    slow_python.chmod(0o755)
    done = in_testbed(
        "slurm", f"export NEXA_PYTHON={slow_python}\n{script}", *job, tmp_path / "run", *layout(2, 2), cwd=tmp_path
    )
    good, bad = done.stdout.split("JobId=")[1:]
    assert "JobState=COMPLETED" in good and "Restarts=1" in good and "JobState=FAILED" in bad and "Restarts=0" in bad
    assert len(events(tmp_path / "run", "stop")) == 1 and "a signal" in events(tmp_path / "run", "stop")[0]
    assert_same_run(reference, tmp_path / "run")
    assert "\x1b" not in (tmp_path / "train.out").read_text()


@pytest.mark.slow
@needs_testbed
def test_a_slurm_array_prepares_parts_and_the_time_limit_is_read(config, tmp_path):
    for index in range(4):
        write_jsonl(tmp_path / f"raw/shard-{index}.jsonl", sample_records(10, seed=index))
    script = """
        sbatch --wait --array 0-1 --wrap 'nexa prepare raw --out corpus --vocab-size 400 --part $SLURM_ARRAY_TASK_ID/2'
        srun --time 1 nexa pretrain --config $1 --data corpus --out run --steps 1000000 || echo "status $?"
    """
    done = in_testbed("slurm", script, config, cwd=tmp_path)
    corpus = Corpus([tmp_path / "corpus"])
    assert sum(1 for split in ("train", "validation") for _ in corpus.documents(split)) == 120
    assert "status 75" in done.stdout and "time limit" in done.stdout and log(tmp_path / "run")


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


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\ufeffa slots=1", "byte-order mark"),
        ("a slots=1\nb slot=2", ":2:"),
        ("a slots=1\na slots=1", "twice"),
        ("# a", "no host"),
    ],
)
def test_hostfile_mistakes(tmp_path, content, message):
    (tmp_path / "hosts").write_text(content)
    with pytest.raises(InputError, match=message):
        read_hostfile(tmp_path / "hosts")
    assert sum(read_hostfile(ROOT / "hostfiles/two-nodes.example").values()) == 16


def test_doctor(tmp_path):
    assert "GB/s over 2 ranks" in nexa("doctor", cwd=tmp_path).stdout
    assert "does not exist" in nexa("doctor", "--hostfile", tmp_path / "typo", status=1).stdout
    node = {
        "versions": {"deepspeed": "0.19.0"},
        "gpus": ["A100"] * 2,
        "bf16": True,
        "flash_problem": "broken",
        "unlinked": [[0, 1]],
        "sees_marker": True,
    }
    found = {one.topic: one.status for one in check_node("n", 4, node, node["versions"], tmp_path)}
    assert [found[f"n: {topic}"] for topic in ("versions", "devices", "flash-attn", "peer-to-peer")] == [
        "FAIL",
        "FAIL",
        "warn",
        "warn",
    ]
