"""`nexa doctor`: check a machine or cluster before a long job. Each problem comes with its remedy."""

import codecs
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from nexa_ds.errors import InputError

OK, WARNING, FAILURE = "ok", "warn", "FAIL"
_HERE = "localhost"
_SSH = ("ssh", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10")
_SLOW_BYTES_PER_SECOND = 5e9
_MAX_BYTES = 2**20


class Finding(NamedTuple):
    """The result of one check. `status` is OK, WARNING or FAILURE."""

    status: str
    topic: str
    text: str


def examine(hostfile: Path | None, run: Path) -> Iterator[Finding]:
    """Run all checks on this machine, or over ssh on every host of `hostfile`."""
    hosts = {_HERE: 0}
    if hostfile:
        try:
            hosts = read_hostfile(hostfile)
        except InputError as error:
            yield Finding(FAILURE, "hostfile", str(error))
            return
        yield Finding(OK, "hostfile", f"{len(hosts)} host(s), {sum(hosts.values())} slot(s)")
        yield from _check_launch_tools(list(hosts))
    folder = next(path for path in (run.resolve(), *run.resolve().parents) if path.exists())
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".nexa-doctor-") as marker, ThreadPoolExecutor(16) as pool:
            answers = dict(
                zip(hosts, pool.map(lambda host: _run_on(host, [], ["facts", marker.name]), hosts), strict=True)
            )
    except OSError as error:
        yield Finding(FAILURE, "run directory", f"cannot write in {folder} ({error.strerror}). Choose another --out.")
        return
    nodes = {host: answer for host, answer in answers.items() if isinstance(answer, dict)}
    for host in hosts:
        if host in nodes:
            yield from check_node(host, hosts[host], nodes[host], next(iter(nodes.values()))["versions"], folder)
        else:
            remedy = f"Set up ssh without a password, and install Nexa at {sys.prefix} on every node."
            yield Finding(FAILURE, f"{host}: ssh", f"{answers[host]} {remedy}")
    if len(nodes) == len(hosts) and not any(node.get("gpu_problem") for node in nodes.values()):
        yield _check_all_reduce(
            {host: hosts[host] or len(nodes[host]["gpus"]) or 2 for host in hosts},
            any(node["gpus"] for node in nodes.values()),
        )


def check_node(
    host: str, slots: int, node: dict[str, Any], versions: dict[str, str], folder: Path
) -> Iterator[Finding]:
    """Check one node's `node_facts.facts`. `versions` are the package versions that all nodes must share."""

    def finding(topic: str, good: object, text: str, remedy: str, status: str = FAILURE) -> Finding:
        return Finding(OK if good else status, f"{host}: {topic}", text if good else f"{text}. {remedy}")

    own, gpus = node["versions"], node["gpus"]
    listed = ", ".join(f"{name} {number}" for name, number in own.items())
    supported = own == versions and own["deepspeed"].startswith("0.20.")
    yield finding(
        "versions", supported, listed, "All nodes need the same ones, with deepspeed 0.20: run `make install`."
    )
    if gpus:
        yield finding(
            "devices", len(gpus) >= slots, f"{len(gpus)} x {gpus[0]}", f"Lower slots={slots} in the hostfile."
        )
        flash = node["flash_problem"]
        yield finding(
            "flash-attn",
            not flash,
            flash or "imports",
            "PyTorch's kernel is used; or `pip install flash-attn --no-build-isolation`.",
            WARNING,
        )
        links = f"no direct link between GPUs {node['unlinked'][:4]}" if node["unlinked"] else "all GPUs are linked"
        yield finding(
            "peer-to-peer", not node["unlinked"], links, "Keep expert_parallel.autoep_size within linked GPUs.", WARNING
        )
    elif problem := node.get("gpu_problem"):
        yield Finding(FAILURE, f"{host}: devices", problem)
    else:
        remedy = node.get("gpu_notice") or "A driver is present: check CUDA_VISIBLE_DEVICES."
        expected = node["has_driver"] or node.get("gpu_notice")
        yield finding("devices", not expected, f"no GPU; {node['cores']} CPU core(s)", remedy, WARNING)
        yield Finding(OK, f"{host}: flash-attn", "not needed, nor are peer-to-peer links, without a GPU")
    yield finding(
        "precision",
        node["bf16"],
        "bf16" if node["bf16"] else "no fast bf16",
        "Nexa uses fp16 or fp32; newer hardware is faster.",
        WARNING,
    )
    seen = f"{folder} is {'visible' if node['sees_marker'] else 'not shared with this node'}"
    yield finding("run directory", node["sees_marker"], seen, "Put --out on a file system that all nodes mount.")


def _check_launch_tools(hosts: list[str]) -> Iterator[Finding]:
    if hosts == [_HERE]:
        text = (
            "`deepspeed` logs in even to localhost; without an ssh server add `--no_ssh_check --master_addr 127.0.0.1`"
        )
        yield Finding(OK, "ssh", text)
        return
    for program, package in (("ssh", "openssh-client"), ("pdsh", "pdsh")):
        found = shutil.which(program)
        yield Finding(
            OK if found else FAILURE, program, found or f"not found. Install {package}, or launch with sbatch."
        )


def _check_all_reduce(hosts: dict[str, int], on_gpu: bool) -> Finding:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks = [(host, local) for host, slots in hosts.items() for local in range(slots)]
    if len(ranks) == 1:
        return Finding(OK, "all-reduce", "one rank needs none")
    master = "127.0.0.1" if list(hosts) == [_HERE] else ranks[0][0].rpartition("@")[2]

    def run_rank(rank: int) -> Any:
        variables = {
            "RANK": rank,
            "WORLD_SIZE": len(ranks),
            "LOCAL_RANK": ranks[rank][1],
            "MASTER_ADDR": master,
            "MASTER_PORT": port,
        }
        return _run_on(ranks[rank][0], [f"{key}={value}" for key, value in variables.items()], ["all-reduce"])

    with ThreadPoolExecutor(len(ranks)) as pool:
        rates = list(pool.map(run_rank, range(len(ranks))))
    remedy = "Name the fast interface in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, and check the firewall."
    if errors := [rate for rate in rates if isinstance(rate, str)]:
        return Finding(FAILURE, "all-reduce", f"{errors[0]} {remedy}")
    text = f"{min(rates) / 1e9:.2f} GB/s over {len(ranks)} ranks"
    slow = on_gpu and min(rates) < _SLOW_BYTES_PER_SECOND
    return Finding(WARNING if slow else OK, "all-reduce", f"{text}. {remedy}" if slow else text)


def _run_on(host: str, variables: Sequence[str], arguments: Sequence[str]) -> Any:
    """Run `node_facts` on a host. Returns its parsed JSON, or an error message as a string."""
    command = ["env", *variables, sys.executable, "-m", "nexa_ds.doctor.node_facts", *arguments]
    try:
        done = subprocess.run(
            command if host == _HERE else [*_SSH, host, shlex.join(command)],
            capture_output=True,
            text=True,
            timeout=120,
            stdin=subprocess.DEVNULL,
        )
        if done.returncode:
            return (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1].rstrip(".") + "."
        return json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{error}."


def read_hostfile(path: Path) -> dict[str, int]:
    """Return the number of slots (GPUs) of each host."""
    if not path.is_file():
        raise InputError(f"{path} does not exist, so `deepspeed` would run on this machine alone. Check the path.")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over the limit of {_MAX_BYTES:,} bytes for a hostfile. Check the path.")
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(
            f"{path} starts with a byte-order mark, which becomes part of a host's name. Save it as plain ASCII."
        )
    hosts: dict[str, int] = {}
    for number, line in enumerate(content.decode(errors="replace").splitlines(), 1):
        if line.strip() and not line.strip().startswith("#"):
            match = re.fullmatch(r"\s*(\w[\w.@:-]*)\s+slots=([1-9][0-9]{0,5})\s*(#.*)?", line)
            if not match:
                raise InputError(f"{path}:{number}: {line.strip()!r:.100} is not a host. Write `NAME slots=GPUS`.")
            if match[1] in hosts:
                raise InputError(f"{path}:{number}: {match[1]} is listed twice. Remove one line.")
            hosts[match[1]] = int(match[2])
    if not hosts:
        raise InputError(f"{path} lists no host. Add a line such as `localhost slots=1`.")
    return hosts
