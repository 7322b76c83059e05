"""Real ssh hosts and real SLURM nodes, inside testbed.sh; and what a rank makes of its launcher."""

import ipaddress
import math
import os
import shutil
import sys

import psutil
import pytest
from helpers import (
    NEXA,
    ROOT,
    assert_same_run,
    events,
    finish,
    layout,
    local_deepspeed,
    log,
    nexa,
    printed,
    run,
    sample_records,
    start,
    start_ranks,
    wait_until,
    write_jsonl,
)

from nexa_ds.cluster.doctor import check_node
from nexa_ds.cluster.hostfile import read_hostfile
from nexa_ds.cluster.launcher import Placement, export_rendezvous, honour_grant, placement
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
        compgen -G '/dev/nvidia[0-9]*' || unset CUDA_VISIBLE_DEVICES  # the value that `deepspeed` makes up is no grant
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


# A request, and the GPUs that it gets on each node. Another job holds GPU 0 of node1, so three are free there.
GPU_REQUESTS = {
    "--nodes 2 --ntasks-per-node 1 --cpus-per-task 6 --gres gpu:3": [3, 3],
    "--nodes 2 --ntasks-per-node 2 --cpus-per-task 3 --gres gpu:a100:2": [2, 2],
    "--nodes 2 --gres gpu:3": [3, 3],  # fewer CPUs than GPUs
    "--nodes 2 --gpus-per-node 2 --cpus-per-gpu 3": [2, 2],
    "--nodes 2 --gpus-per-node 3 --ntasks-per-node 3 --gpu-bind single:1": [3, 3],
    "--nodes 2 --ntasks-per-node 3 --gpus-per-task 1 --cpus-per-task 2": [3, 3],
    "--nodes 2 --ntasks-per-node 1 --gpus-per-task 3 --cpus-per-task 6": [3, 3],
    "--ntasks 7 --gpus-per-task 1": [3, 4],
    "--gpus 7 --cpus-per-gpu 2": [3, 4],
    "--gpus 7 --nodes 2 --ntasks-per-node 1 --cpus-per-task 4": [3, 4],
    "--gpus 7 --ntasks 7": [3, 4],
    "--gpus a100:4 --nodes 1 --ntasks-per-gpu 1 --mem-per-gpu 100": [0, 4],
}


@pytest.mark.slow
@needs_testbed
def test_each_way_to_ask_slurm_for_gpus_starts_one_rank_a_gpu(job, tmp_path):
    recorder = tmp_path / "python"
    recorder.write_text(
        '#!/bin/bash\necho "$SLURM_PROCID $SLURMD_NODENAME $SLURM_LOCALID $CUDA_VISIBLE_DEVICES $SLURM_CPUS_PER_TASK"\n'
    )
    recorder.chmod(0o755)
    (tmp_path / "requests").write_text("".join(f"{request}\n" for request in GPU_REQUESTS))
    script = """
        submit() {
          id=$(sbatch --parsable --output "$1" $2 $NEXA_ROOT/launch/pretrain.sbatch "${@:3}")
          while [[ -n $(squeue -h -j $id) ]]; do sleep 0.1; done
        }
        other=$(sbatch --parsable --nodelist node1 --gres gpu:1 --wrap 'sleep 600')
        until [[ $(squeue -h -j $other -o %T) == RUNNING ]]; do sleep 0.1; done
        while read -r request; do NEXA_PYTHON=$PWD/python submit "$((n++)).out" "$request"; done <requests
        mkdir bin && ln -s /bin/false bin/scontrol
        n=0
        while read -r request; do
          PATH=$PWD/bin:$PATH NEXA_PYTHON=$PWD/python submit "$((n++)).without-scontrol" "$request"
        done <requests
        submit real.out "--nodes 2 --gres gpu:1" "$@"
        scontrol show job $id
    """
    done = in_testbed("slurm", script, *job, tmp_path / "run", cwd=tmp_path)
    for index, (request, counts) in enumerate(GPU_REQUESTS.items()):
        text = (tmp_path / f"{index}.out").read_text()
        ranks = sorted(line.split(" ") for line in text.splitlines())
        expected = [
            [node, str(local), ",".join(str(first + gpu) for gpu in range(count))]
            for node, first, count in zip(("node1", "node2"), (1, 0), counts, strict=True)
            for local in range(count)
        ]
        assert [rank[1:4] for rank in ranks] == expected, f"{request}\n{text}"
        assert sorted((tmp_path / f"{index}.without-scontrol").read_text().splitlines()) == sorted(text.splitlines())
        assert index or {rank[4] for rank in ranks} == {"2"}  # the node's six CPUs are shared out
    # The testbed's GPUs do not exist, so the real thing must refuse them, once.
    said = (tmp_path / "real.out").read_text()
    assert "ExitCode=2:0" in done.stdout and "Restarts=0" in done.stdout, said
    assert said.count("SLURM grants GPUs") == 2 and "attempt" not in said and not (tmp_path / "run").exists()


@pytest.mark.slow
@needs_testbed
def test_host_names_that_lead_nowhere(tmp_path):
    (tmp_path / "rank.py").write_text(
        "import os, sys\nfrom nexa_ds.cluster.launcher import placement\nfrom nexa_ds.cluster.ranks import join\n"
        "world = join(placement(), float(sys.argv[1]))\nprint(world.team.gather(os.environ['GLOO_SOCKET_IFNAME']))\n"
    )
    script = """
        for i in 1 2; do  # a network that each node has, but that joins it to no other
          ip -n node$i link add island type bridge
          ip -n node$i addr add 10.88.0.$i/24 dev island
          ip -n node$i link set island up
        done
        rank() {  # NODE, what its own name resolves to, then variables and the command
          printf '%s\\n' "127.0.0.1 localhost" "$2 node$1" "10.77.0.$((3 - $1)) node$((3 - $1))" >hosts$1
          ip netns exec node$1 unshare --uts sh -c 'hostname node$0; mount --bind hosts$0 /etc/hosts; exec "$@"' $1 \\
            env RANK=$(($1 - 1)) WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500 "${@:3}" || echo "status $?"
        }
        both() { rank 1 $2 "${@:4}" &>$1-1.out & rank 2 $3 "${@:4}" &>$1-2.out; wait; }
        both loopback 127.0.1.1 127.0.1.1 $NEXA_PYTHON rank.py 120
        both unrouted 10.88.0.1 10.88.0.2 $NEXA_PYTHON rank.py 120
        both interface 10.77.0.1 10.77.0.2 GLOO_SOCKET_IFNAME=island $NEXA_PYTHON rank.py 8
        both master 10.77.0.1 10.77.0.2 MASTER_ADDR=10.88.0.1 $NEXA_PYTHON rank.py 3
    """
    in_testbed("hosts", script, cwd=tmp_path)
    for node in (1, 2):
        said = {path.name.split("-")[0]: path.read_text() for path in tmp_path.glob(f"*-{node}.out")}
        assert "['eth0', 'eth0']" in said["loopback"] and "['eth0', 'eth0']" in said["unrouted"], said
        assert "Name an interface that joins all nodes" in said["interface"] and "status 1" in said["interface"], said
        assert "Set MASTER_ADDR to" in said["master"] and "status 1" in said["master"], said


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["nexa", "deepspeed"])
def test_a_job_on_one_machine_listens_on_loopback_alone(job, tmp_path, launcher):
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    command = [*NEXA, "pretrain", "--ranks", 2]
    if launcher == "deepspeed":
        command = [*local_deepspeed(tmp_path / "hosts"), ROOT / "launch/pretrain.py"]
    started = start(*command, *job, tmp_path / "run", "--steps", 100_000)
    try:
        wait_until(lambda: log(tmp_path / "run") or started.poll() is not None)
        assert started.poll() is None, printed(started)
        family = [psutil.Process(started.pid), *psutil.Process(started.pid).children(recursive=True)]
        listening = [one.laddr.ip for process in family for one in process.net_connections() if one.status == "LISTEN"]
        for process in family:
            if "RANK" in process.environ():
                process.terminate()
        started.wait(120)
    finally:
        started.kill()
    assert len(listening) > 2 and all(ipaddress.ip_address(address).is_loopback for address in listening), listening


@pytest.mark.slow
def test_a_rescue_save_that_blocks_is_given_up_and_the_run_goes_on(reference, job, tmp_path):
    flags = layout(2, 2, batch__adaptive=True, batch__micro_tokens=512, guard__hang_seconds=15)
    command = [sys.executable, ROOT / "tests/stuck_rescue.py", *job, tmp_path, *flags]
    statuses, outputs = finish(start_ranks(2, *command, env={"FAULT": "memory 7 200"}))
    assert statuses == [0, 0] and "since the last checkpoint are lost" in outputs[0], outputs
    assert events(tmp_path, "resume")[0] == "Resuming from step 5."
    assert_same_run(reference, tmp_path)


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
