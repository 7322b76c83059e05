"""The start-up check: use the fastest kernels that agree with plain PyTorch on this device and these versions."""

import contextlib
import json
import os
import subprocess
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nexa_ds.cluster.precision import DTYPES
from nexa_ds.config import RunConfig
from nexa_ds.engine.kernel_trial import DEVICE_OPENED, VERDICT, KernelSet, one_layer, run_trial
from nexa_ds.keys import key64
from nexa_ds.model.attention import attention_choices
from nexa_ds.model.families import is_tested
from nexa_ds.model.kernels import missing_build_tools
from nexa_ds.model.spec import has_expert_matrices, pays_to_compile
from nexa_ds.storage.files import write_json
from nexa_ds.storage.scratch import cache_directory

_TRIAL_SECONDS = 600
_PACKAGES = ("torch", "triton", "transformers", "deepspeed", "flash")


class KernelChoice(NamedTuple):
    """The start-up check's result: the kernels to use, why nothing is compiled (if so), and fallback warnings."""

    kernels: KernelSet
    uncompiled_because: str
    notices: list[str]


def choose_kernels(config: RunConfig, precision: str, device: torch.device) -> KernelChoice:
    """Pick the fastest kernels that pass. The best are tested together, and one by one only if that fails."""
    choices, obstacle = _kernel_choices(config, precision, device)
    best = KernelSet(**{slot: names[0] for slot, names in choices.items()})
    problems: dict[KernelSet, str] = {KernelSet(): ""}

    def problem_of(kernels: KernelSet) -> str:
        if kernels not in problems:
            problems[kernels] = _check_kernels(kernels, config, precision, device)
        return problems[kernels]

    if not problem_of(best):
        return KernelChoice(best, obstacle, [])
    chosen, notices = KernelSet(), []
    for slot, names in choices.items():
        for name, next_best in zip(names, names[1:], strict=False):
            if not (problem := problem_of(chosen._replace(**{slot: name}))):
                chosen = chosen._replace(**{slot: name})
                break
            skip = "nexa.compile=false" if next_best == "off" else f"nexa.kernels.{slot}={next_best}"
            notices.append(
                f"The {slot} kernel {name} failed the start-up check, so {next_best} takes its place: {problem}. "
                f"Only speed changes. To skip this attempt, set {skip}."
            )
    if chosen.fusion == "off" and not obstacle:
        obstacle = "it failed the start-up check"
    return KernelChoice(chosen, obstacle, notices)


def _kernel_choices(config: RunConfig, precision: str, device: torch.device) -> tuple[dict[str, list[str]], str]:
    """The candidates for each key of `nexa.kernels`, best first and plain last; and why nothing is compiled."""
    nexa, missing = config.nexa, missing_build_tools(device)
    if not is_tested(nexa.model):
        return {slot: [name] for slot, name in KernelSet()._asdict().items()}, "Nexa has not tested this family"
    obstacle = missing
    if nexa.compile is False:
        obstacle = "nexa.compile is false"
    elif nexa.compile == nexa.kernels.fusion == "auto" and not pays_to_compile(nexa):
        obstacle = "the run is too short for it to pay off"
    experts, fusion = ["loop"], ["elementwise", "off"]
    if device.type == "cuda":
        fusion.insert(0, "blocks")
        generation, settings = torch.cuda.get_device_capability(device)[0], config.expert_parallel
        usable = {
            # Anywhere else PyTorch's grouped matmul is a loop that waits for the device.
            "grouped_mm": precision == "bf16" and generation in (9, 10),
            "triton": not missing and not settings.disable_triton_grouped_mm and find_spec("triton"),
        }
        experts = [name for name in usable if usable[name] and settings.use_grouped_mm] + experts
    choices = {"attention": attention_choices(device, DTYPES[precision]), "experts": experts, "fusion": fusion}
    for slot, names in choices.items():
        if (wanted := getattr(nexa.kernels, slot)) != "auto":
            choices[slot] = names[names.index(wanted) :] if wanted in names else [wanted, *names]
    if not has_expert_matrices(nexa.model):
        choices["experts"] = ["loop"]
    # ZeRO-3's hooks gather weights in the middle of a block, and only Nexa's own blocks are known to split in halves.
    if config.zero_optimization.stage == 3 or (nexa.model.hf_config and nexa.activation_checkpointing == "selective"):
        choices["fusion"] = [name for name in choices["fusion"] if name != "blocks"]
    return choices | ({"fusion": ["off"]} if obstacle else {}), obstacle


def _check_kernels(kernels: KernelSet, config: RunConfig, precision: str, device: torch.device) -> str:
    """Return what is wrong with these kernels, or "". Only passes are cached, since a failure may be transient."""
    model = one_layer(config.nexa.model)
    case: dict[str, Any] = {"kernels": kernels._asdict(), "model": model.model_dump(), "precision": precision}
    if kernels.fusion == "blocks":  # recomputation changes a block's graphs
        case["recompute"] = config.nexa.activation_checkpointing
    passed = cache_directory() / "kernel-checks" / f"{key64(json.dumps(case), *_environment(device)):016x}.json"
    if passed.exists():
        return ""
    problem = _in_own_process(case | {"device": str(device)})
    if not problem:
        with contextlib.suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            write_json(passed, case)
    return problem


def _environment(device: torch.device) -> list[object]:
    """List the hardware, versions and source code that a cached result depends on."""
    names = ((found.name or "", found) for found in distributions())
    versions = sorted(f"{name} {found.version}" for name, found in names if name.startswith(_PACKAGES))
    package = Path(__file__).parent.parent
    checked = ("model/*.py", "engine/moe.py", "engine/kernel_trial.py", "batching/packing.py")
    sources = [path.read_text("utf-8") for pattern in checked for path in sorted(package.glob(pattern))]
    if device.type == "cpu":
        return [torch.backends.cpu.get_cpu_capability(), versions, sources]
    driver = Path("/proc/driver/nvidia/version")
    return [torch.cuda.get_device_name(device), driver.exists() and driver.read_text(), versions, sources]


def _in_own_process(case: dict[str, object]) -> str:
    """Run a trial in a subprocess, so that a crash, hang or corrupt CUDA context cannot take down training."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "nexa_ds.engine.kernel_trial", json.dumps(case)],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_SECONDS,
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": str(torch.get_num_threads())},
            start_new_session=True,  # out of reach of Ctrl-C, which asks the job to save and stop
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish in {_TRIAL_SECONDS} s"
    if VERDICT in done.stdout:
        return json.loads(done.stdout.rpartition(VERDICT)[2].splitlines()[0])
    if DEVICE_OPENED not in done.stdout and done.returncode > 0:  # a GPU in exclusive mode admits one process
        return run_trial(case)
    return f"it crashed with status {done.returncode}"
