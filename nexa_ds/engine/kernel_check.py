"""Run the start-up check apart from training, go on without each kernel that fails it, and remember its result."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import torch

from nexa_ds.config.nexa_section import Nexa
from nexa_ds.engine.kernel_race import PROGRESS, run_race
from nexa_ds.engine.kernel_trial import KernelSet, one_layer
from nexa_ds.keys import key64
from nexa_ds.storage.files import write_json
from nexa_ds.storage.scratch import cache_directory

_SECONDS_A_KEY = 600
_PACKAGES = ("torch", "triton", "transformers", "deepspeed", "flash")
_TIMED_VALUES = {"cpu": 2**20, "cuda": 2**25}  # tokens times width: enough that a GPU does not wait for its host
_LONGEST_ON_A_CPU = 2048
Choices = dict[str, list[str]]  # for each key of `nexa.kernels`, the candidates: the likeliest first, and plain last


class Failure(NamedTuple):
    slot: str
    name: str
    problem: str


class Outcome(NamedTuple):
    """`key` stands for the device, versions, model and candidates. `seconds` has a layer's time by key and kernel."""

    key: str
    kernels: KernelSet
    seconds: dict[str, dict[str, float]]
    failures: list[Failure]

    @property
    def stored(self) -> dict[str, Any]:
        return {"key": self.key, "kernels": self.kernels._asdict(), "seconds": self.seconds}


def check_kernels(
    choices: Choices,
    timed: Collection[str],
    nexa: Nexa,
    precision: str,
    device: torch.device,
    earlier: Any = None,
    on_wait: Callable[[], None] = lambda: None,
) -> Outcome:
    """For each key, the first candidate that agrees with plain PyTorch or, if the key is `timed`, the fastest.

    `earlier` is a `stored` outcome, which holds if it is for the same case. `on_wait` is called while the check runs,
    and may raise to end it.
    """
    if not (choices := _unproven(choices)):
        return Outcome("", KernelSet(), {}, [])
    case = _case(choices, timed, nexa, precision, device.type)
    key = f"{key64(json.dumps(case), *_environment(device)):016x}"
    file = cache_directory() / "kernel-checks" / f"{key}.json"
    if known := _restored(earlier, key, choices) or _restored(_read(file), key, choices):
        return known
    left, failures = dict(choices), []
    while "kernels" not in (progress := _in_own_process(case | {"choices": left, "device": str(device)}, on_wait)):
        slot, name = progress.get("trying") or next((slot, names[0]) for slot, names in left.items())
        failures.append(Failure(slot, name, progress["problem"]))
        left[slot] = [other for other in left[slot] if other != name]
        if not (left := _unproven(left)):
            return Outcome(key, KernelSet(), {}, failures)
    outcome = Outcome(key, KernelSet(**progress["kernels"]), progress["seconds"], failures)
    if not failures:  # one may be transient
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            write_json(file, outcome.stored)
    return outcome


def _unproven(choices: Choices) -> Choices:
    """The keys that have a candidate other than plain PyTorch, which needs no check."""
    return {slot: names for slot, names in choices.items() if set(names) - {getattr(KernelSet(), slot)}}


def _case(choices: Choices, timed: Collection[str], nexa: Nexa, precision: str, device: str) -> dict[str, Any]:
    case: dict[str, Any] = {"choices": choices, "timed": [slot for slot in choices if slot in timed]}
    case |= {"model": one_layer(nexa.model).model_dump(), "precision": precision}
    # Recomputation changes a compiled block's graphs, and nothing else that is checked.
    case["recompute"] = "blocks" in choices.get("fusion", ()) and nexa.activation_checkpointing
    if case["timed"]:
        length = min(nexa.batch.seq_len, _LONGEST_ON_A_CPU) if device == "cpu" else nexa.batch.seq_len
        tokens = min(nexa.batch.tokens, _TIMED_VALUES[device] // nexa.model.hidden_size)
        case |= {"lengths": [length] * max(1, tokens // length), "layers": nexa.model.num_hidden_layers}
    return case


def _environment(device: torch.device) -> list[object]:
    """List the hardware, versions and source code that a result depends on."""
    names = ((found.name or "", found) for found in distributions())
    versions = sorted({f"{name} {found.version}" for name, found in names if name.startswith(_PACKAGES)})
    package = Path(__file__).parent.parent
    checked = ("model/*.py", "engine/moe.py", "engine/kernel_*.py", "batching/packing.py")
    sources = [path.read_text("utf-8") for pattern in checked for path in sorted(package.glob(pattern))]
    if device.type == "cpu":
        processor = re.findall(r"(?m)^(?:model|CPU part).*", Path("/proc/cpuinfo").read_text())
        return [torch.backends.cpu.get_cpu_capability(), sorted(set(processor)), versions, sources]
    driver = Path("/proc/driver/nvidia/version")
    return [torch.cuda.get_device_name(device), driver.exists() and driver.read_text(), versions, sources]


def _read(file: Path) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(file.read_bytes())
    return None


def _restored(stored: Any, key: str, choices: Choices) -> Outcome | None:
    with contextlib.suppress(KeyError, TypeError):
        if stored["key"] == key and all(stored["kernels"][slot] in names for slot, names in choices.items()):
            return Outcome(key, KernelSet(**stored["kernels"]), stored["seconds"], [])
    return None


def _in_own_process(case: dict[str, Any], on_wait: Callable[[], None]) -> dict[str, Any]:
    """What `run_race` reports. A crash, a hang or a corrupt CUDA context there cannot take down training."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    limit, started = _SECONDS_A_KEY * len(case["choices"]), time.monotonic()
    with TemporaryFile("w+", errors="replace") as printed:
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "nexa_ds.engine.kernel_race", json.dumps(case)],
            stdin=subprocess.PIPE,  # it ends when this closes, and so never outlives the run
            stdout=printed,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": str(torch.get_num_threads())},
            start_new_session=True,  # so that Ctrl-C is not taken for a kernel's crash
        ) as process:
            try:
                while (status := process.poll()) is None and time.monotonic() - started < limit:
                    on_wait()
                    time.sleep(0.1)
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
        printed.seek(0)
        lines = re.findall(rf"(?m)^{PROGRESS}(.*)\n", printed.read())
    progress: dict[str, Any] = {
        "problem": f"it did not finish in {limit} s" if status is None else f"it crashed with status {status}"
    }
    for news in lines:
        progress |= json.loads(news)
    if "trying" not in progress and (status or 0) > 0:  # a GPU in exclusive mode admits one process
        run_race(case, progress.update)
    return progress
