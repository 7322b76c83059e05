"""Real ssh hosts inside testbed.sh, and the addresses at which ranks meet."""

import ipaddress

import psutil
import pytest
from helpers import (
    NEXA,
    ROOT,
    assert_same_run,
    in_testbed,
    layout,
    local_deepspeed,
    log,
    needs_testbed,
    printed,
    start,
    wait_until,
)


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
    started = start(*command, *job, tmp_path / "run", "--steps", 100_000, "--set", "nexa.compile=false")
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
