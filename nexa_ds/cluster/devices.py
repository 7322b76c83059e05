"""Find the GPUs, and never train on the CPU in their place unless the user asks for that.

When CUDA cannot start, torch only warns and counts no GPUs. A job would then spend its allocation on the CPU.
"""

import contextlib
import glob
import os
import socket
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from nexa_ds.cluster.launcher import NO_DEVICE, granted_devices
from nexa_ds.errors import InputError, NexaError

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SLURM_GRANTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_DEVICE_FILES = "/dev/nvidia[0-9]*"
_PCI_DEVICES = "/sys/bus/pci/devices/*"
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


def usable_gpus() -> int:
    """Count the GPUs that torch can use. Raises InputError if there are none but this process should have some."""
    if _wants_cpu():
        return 0
    with _warnings_heard() as heard:
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    if claim := _grant() or _own_devices():
        raise InputError(_unusable(claim, heard or _why_cuda_fails()))
    return 0


def choose_device(local_rank: int) -> torch.device:
    """Select this rank's device. A GPU is tested with a kernel, since torch also counts GPUs it has no kernels for."""
    count = usable_gpus()
    if not count:
        return torch.device("cpu")
    device = torch.device("cuda", local_rank % count)
    try:
        with _warnings_heard() as heard:
            torch.cuda.set_device(device)
            torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        if "out of memory" in cause or "busy" in cause:  # possibly transient, so the job may be retried
            raise NexaError(
                f"GPU {device.index} of {socket.gethostname()} is taken ({cause}). See who holds it with nvidia-smi."
            ) from error
        raise InputError(_unusable("There are GPUs", [*heard, cause])) from error
    return device


def unused_gpus_notice() -> str:
    """Return a warning if GPUs will stay idle without that being an error, or else ""."""
    if _wants_cpu():
        return ""
    if count := usable_gpus():
        listed = os.environ.get(_VISIBLE, "")
        too_many = listed.rstrip(",").count(",") >= count and "MIG" not in listed
        return f"{_VISIBLE} is {listed}, but PyTorch finds only {count} of those GPUs." if too_many else ""
    if not glob.glob(_DEVICE_FILES) and not any(map(_is_nvidia_gpu, glob.glob(_PCI_DEVICES))):
        return ""
    remedy = "Ask SLURM for some, as with --gpus" if "SLURM_JOB_ID" in os.environ else _remedy()
    return f"Training on the CPU, though {socket.gethostname()} has NVIDIA GPUs. {remedy}."


def _wants_cpu() -> bool:
    return _VISIBLE in os.environ and os.environ[_VISIBLE].split(",")[0].strip() in NO_DEVICE


def _grant() -> str:
    if os.environ.get("SLURM_GPUS_ON_NODE", "0") not in ("", "0") or any(map(os.environ.get, _SLURM_GRANTS)):
        return "SLURM grants GPUs"
    return f"{_VISIBLE}={listed} grants GPUs" if (listed := granted_devices()) else ""


def _own_devices() -> str:
    """In a SLURM job without a grant, the node's GPUs belong to other jobs."""
    return "There are NVIDIA devices" if "SLURM_JOB_ID" not in os.environ and glob.glob(_DEVICE_FILES) else ""


def _is_nvidia_gpu(pci_device: str) -> bool:
    """Identify an NVIDIA GPU by its PCI ids, which needs no driver."""
    try:
        vendor, kind = (Path(pci_device, name).read_text() for name in ("vendor", "class"))
    except OSError:
        return False
    return vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS)


@contextlib.contextmanager
def _warnings_heard() -> Iterator[list[str]]:
    """Capture the text of warnings, whatever filters are set."""
    heard: list[str] = []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_, **__: heard.append(str(message))
        yield heard


def _why_cuda_fails() -> list[str]:
    """Initialise CUDA to get its error: torch warns only once per process, and never of a missing driver."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return [str(error)]
    return ["it finds none"]


def _unusable(claim: str, causes: list[str]) -> str:
    cause = " ".join(" ".join(causes).partition("(Triggered internally")[0].split()).rstrip(".")
    return (
        f"{claim} on {socket.gethostname()}, but PyTorch {torch.__version__} cannot use them: {cause}. "
        f"{_remedy()}. To use the CPU, set {_VISIBLE} to nothing and ask for no GPUs."
    )


def _remedy() -> str:
    if not torch.backends.cuda.is_built():
        return "This PyTorch is a CPU build: install a CUDA build"
    return (
        f"This PyTorch is built for CUDA {torch.version.cuda}: install a build for the GPU and the CUDA version that "
        "nvidia-smi shows, or update the driver. A container needs --nv or --gpus to see them"
    )
