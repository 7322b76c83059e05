"""Where this process stands, from the variables of whichever launcher started it. Imports nothing heavy."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from nexa_ds.errors import InputError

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
    if place.size > 1 and "MASTER_ADDR" not in os.environ and "SLURM_STEP_NODELIST" in os.environ:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    if "SLURM_JOB_ID" in os.environ:
        os.environ.setdefault("MASTER_PORT", str(20_000 + int(os.environ["SLURM_JOB_ID"]) % 10_000))
    os.environ.update(RANK=str(place.rank), WORLD_SIZE=str(place.size), LOCAL_RANK=str(place.local_rank))
    if place.size == 1 or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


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


def restore_granted_devices() -> None:
    variable = "CUDA_VISIBLE_DEVICES"
    if "CROSS_RANK" in os.environ and variable in os.environ:
        # The helper passes a changed copy to its ranks, and keeps the user's value itself.
        granted = psutil.Process(os.getppid()).environ().get(variable)
        if granted is not None:
            os.environ[variable] = granted and honour_grant(os.environ[variable], granted)
