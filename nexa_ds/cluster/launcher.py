"""Where this process stands, from the variables of whichever launcher started it. Imports nothing heavy."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from nexa_ds.errors import InputError

LOOPBACK = "127.0.0.1"
NO_DEVICE = ("", "-1", "NoDevFiles")  # values of CUDA_VISIBLE_DEVICES that ask for the CPU
_FOLLOW_PARENT = "NEXA_FOLLOW_PARENT"


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0


def placement(environ: Mapping[str, str] = os.environ) -> Placement | None:
    """None when no launcher started this process. A one-task SLURM step, such as an interactive shell, is none."""
    if "RANK" in environ and "WORLD_SIZE" in environ:
        return Placement(int(environ["RANK"]), int(environ["WORLD_SIZE"]), int(environ.get("LOCAL_RANK", 0)))
    if int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return Placement(
            int(environ["SLURM_PROCID"]), int(environ["SLURM_STEP_NUM_TASKS"]), int(environ["SLURM_LOCALID"])
        )
    return None


def export_rendezvous(place: Placement) -> None:
    """Set the variables that PyTorch and DeepSpeed read. DeepSpeed takes none from SLURM itself."""
    if _is_on_one_machine(place):
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # both accept any peer that reaches them
            os.environ.setdefault(variable, "lo")
        if not _launcher_hosts_store():
            os.environ["MASTER_ADDR"] = LOOPBACK
    elif "SLURM_STEP_NODELIST" in os.environ:
        os.environ.setdefault("MASTER_ADDR", _first_host(os.environ["SLURM_STEP_NODELIST"]))
    if "SLURM_JOB_ID" in os.environ:
        os.environ.setdefault("MASTER_PORT", str(20_000 + int(os.environ["SLURM_JOB_ID"]) % 10_000))
    os.environ.update(RANK=str(place.rank), WORLD_SIZE=str(place.size), LOCAL_RANK=str(place.local_rank))


def _is_on_one_machine(place: Placement) -> bool:
    environ = os.environ
    if place.size == 1:
        return True
    if local_size := environ.get("LOCAL_WORLD_SIZE") or environ.get("LOCAL_SIZE"):  # torchrun's, and deepspeed's
        return int(local_size) == place.size
    if environ.get("SLURM_STEP_NUM_TASKS") == str(place.size) and environ.get("SLURM_STEP_NUM_NODES") == "1":
        return True
    return environ.get("MASTER_ADDR") in (LOOPBACK, "localhost")


def _launcher_hosts_store() -> bool:
    """As `torchrun` does. Otherwise rank 0 hosts the store through which the ranks find each other."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _first_host(hosts: str) -> str:
    """Of a SLURM list such as gpu[07-09,12],big1. `scontrol` could tell, but containers lack it."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", hosts).split(",")[0]


def child_environment() -> dict[str, str]:
    """For a run of this process's own: it is no rank of an outer job, and it stops if this process dies."""
    outer = ("RANK", "WORLD_SIZE", "CROSS_RANK", "SLURM_STEP_NUM_TASKS")
    return {key: value for key, value in os.environ.items() if key not in outer} | {_FOLLOW_PARENT: "1"}


def launcher_processes() -> list[psutil.Process]:
    """The processes above this rank whose death means that nobody is waiting for it."""
    parents = psutil.Process().parents()
    if "CROSS_RANK" in os.environ:  # the `deepspeed` command, and its helper on this node
        return parents[:2]
    return parents[:1] if "TORCHELASTIC_RUN_ID" in os.environ or _FOLLOW_PARENT in os.environ else []


def honour_grant(assigned: str, granted: str) -> str:
    """With a hostfile, `deepspeed` numbers GPUs from 0 whatever was granted. Read those as places in the grant."""
    wanted, allowed = assigned.split(","), granted.split(",")
    if set(wanted) <= set(allowed):
        return assigned
    if not all(slot.isdigit() and int(slot) < len(allowed) for slot in wanted):
        raise InputError(
            f"The hostfile asks for {len(wanted)} GPUs here, but CUDA_VISIBLE_DEVICES grants {granted}. "
            "Lower its slots."
        )
    return ",".join(allowed[int(slot)] for slot in wanted)


def _granted_devices() -> str | None:
    """CUDA_VISIBLE_DEVICES as the user or SLURM set it.

    `deepspeed`'s helper gives its ranks a value of its own, even on a machine without GPUs, and keeps the original.
    """
    environ = psutil.Process(os.getppid()).environ() if "CROSS_RANK" in os.environ else os.environ
    return environ.get("CUDA_VISIBLE_DEVICES")


def restore_granted_devices() -> None:
    variable = "CUDA_VISIBLE_DEVICES"
    if "CROSS_RANK" in os.environ and variable in os.environ and (granted := _granted_devices()) is not None:
        os.environ[variable] = granted if granted in NO_DEVICE else honour_grant(os.environ[variable], granted)
