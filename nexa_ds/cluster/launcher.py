"""Read rank and world size from the environment of torchrun, deepspeed or SLURM. Imports nothing heavy."""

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
    """A process's global rank, the world size, and its local rank."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0


def placement(environ: Mapping[str, str] = os.environ) -> Placement | None:
    """Return this process's placement, or None without a launcher. A one-task SLURM step, like a shell, is None."""
    if "RANK" in environ and "WORLD_SIZE" in environ:
        return Placement(int(environ["RANK"]), int(environ["WORLD_SIZE"]), int(environ.get("LOCAL_RANK", 0)))
    if int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return Placement(
            int(environ["SLURM_PROCID"]), int(environ["SLURM_STEP_NUM_TASKS"]), int(environ["SLURM_LOCALID"])
        )
    return None


def export_rendezvous(place: Placement) -> None:
    """Set the rendezvous variables that PyTorch and DeepSpeed read. DeepSpeed takes none from SLURM itself."""
    if is_on_one_machine(place):
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # both accept any peer that reaches them
            os.environ.setdefault(variable, "lo")
        if not launcher_hosts_store():
            os.environ["MASTER_ADDR"] = LOOPBACK
    elif "SLURM_STEP_NODELIST" in os.environ:
        os.environ.setdefault("MASTER_ADDR", _first_host(os.environ["SLURM_STEP_NODELIST"]))
    if "SLURM_JOB_ID" in os.environ:
        os.environ.setdefault("MASTER_PORT", str(20_000 + int(os.environ["SLURM_JOB_ID"]) % 10_000))
    os.environ.update(RANK=str(place.rank), WORLD_SIZE=str(place.size), LOCAL_RANK=str(place.local_rank))


def is_on_one_machine(place: Placement) -> bool:
    environ = os.environ
    if place.size == 1:
        return True
    if local_size := environ.get("LOCAL_WORLD_SIZE") or environ.get("LOCAL_SIZE"):  # torchrun's, and deepspeed's
        return int(local_size) == place.size
    if environ.get("SLURM_STEP_NUM_TASKS") == str(place.size) and environ.get("SLURM_STEP_NUM_NODES") == "1":
        return True
    return environ.get("MASTER_ADDR") in (LOOPBACK, "localhost")


def launcher_hosts_store() -> bool:
    """Whether the launcher hosts the rendezvous store, as `torchrun` does. Otherwise rank 0 hosts it."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _first_host(hosts: str) -> str:
    """Return the first host of a SLURM list such as gpu[07-09,12],big1. Containers lack `scontrol`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", hosts).split(",")[0]


def child_environment() -> dict[str, str]:
    """Build the environment for a child run, which is not a rank of this job and stops if this process dies."""
    outer = ("RANK", "WORLD_SIZE", "CROSS_RANK", "SLURM_STEP_NUM_TASKS")
    return {key: value for key, value in os.environ.items() if key not in outer} | {_FOLLOW_PARENT: "1"}


def launcher_processes() -> list[psutil.Process]:
    """List the launcher processes above this rank. If one dies, the rank is orphaned."""
    parents = psutil.Process().parents()
    if "CROSS_RANK" in os.environ:  # the `deepspeed` command, and its helper on this node
        return parents[:2]
    return parents[:1] if "TORCHELASTIC_RUN_ID" in os.environ or _FOLLOW_PARENT in os.environ else []


def honour_grant(assigned: str, granted: str) -> str:
    """Map the GPU numbers that `deepspeed` assigned onto the user's or SLURM's CUDA_VISIBLE_DEVICES (`granted`).

    With a hostfile `deepspeed` counts from 0 regardless, so numbers outside `granted` are read as indices into it.
    """
    wanted, allowed = assigned.split(","), granted.split(",")
    if set(wanted) <= set(allowed):
        return assigned
    if not all(slot.isdigit() and int(slot) < len(allowed) for slot in wanted):
        raise InputError(
            f"The hostfile asks for {len(wanted)} GPUs here, but CUDA_VISIBLE_DEVICES grants {granted}. "
            "Lower its slots."
        )
    return ",".join(allowed[int(slot)] for slot in wanted)


def granted_devices() -> str | None:
    """CUDA_VISIBLE_DEVICES as the user or SLURM set it.

    `deepspeed`'s helper gives its ranks a value of its own, even on a machine without GPUs, and keeps the original.
    """
    environ = psutil.Process(os.getppid()).environ() if "CROSS_RANK" in os.environ else os.environ
    return environ.get("CUDA_VISIBLE_DEVICES")


def restore_granted_devices() -> None:
    """Confine CUDA_VISIBLE_DEVICES to what the user or SLURM set, after `deepspeed` has overwritten it."""
    variable = "CUDA_VISIBLE_DEVICES"
    if "CROSS_RANK" in os.environ and variable in os.environ and (granted := granted_devices()) is not None:
        os.environ[variable] = granted if granted in NO_DEVICE else honour_grant(os.environ[variable], granted)
