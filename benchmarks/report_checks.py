"""The GPU report's checks. Each prints Markdown and raises if it fails. None is timed, so they run side by side."""

import math
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from common import HERE, NEXA, log, nexa, nexa_contender, race, sets
from report_sizes import DEVICE, ON_GPU, against_plan, config_of, print_table, settings_of

from nexa_ds.cluster.precision import choose_precision, has_fast_bf16
from nexa_ds.engine.kernel_check import check_kernels
from nexa_ds.engine.kernel_choice import kernel_choices
from nexa_ds.planning.memory import estimate_memory
from nexa_ds.telemetry.meters import GpuMeter

_TINY = {"nexa.compile": False, "nexa.eval.tokens_per_domain": 1, "nexa.batch.adaptive": False}
_AT_ONCE = 16 if ON_GPU else 1
_AGREEMENT_LAYERS = {"mini": 2, "cot": 1}  # in fp32 on a CPU, Muon would take minutes for all of them


def tests(folder: Path, corpus: Path) -> None:
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    names = ["tests/engine/test_cuda_route.py::test_the_route_matches_stock_transformers"]
    if ON_GPU:
        listed = subprocess.check_output(
            [*pytest, "--collect-only", "tests/engine/test_gpu.py"], text=True, cwd=HERE.parent
        )
        names = [line for line in listed.splitlines() if "::" in line]

    def outcome(index: int) -> tuple[str, str]:
        command = [*pytest, "--basetemp", str(folder / str(index)), names[index]]
        done = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parent)
        if done.returncode:
            failed.append(names[index])
            print(done.stdout + done.stderr, file=sys.stderr)
        errors = [line[1:300] for line in done.stdout.splitlines() if line.startswith("E ")]
        return names[index].partition("::")[2], "; ".join([*done.stdout.splitlines()[-1:], *errors[-2:]])

    failed: list[str] = []
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        print_table(["Test", "Result"], pool.map(outcome, range(len(names))))
    assert names and not failed, failed


def kernels(folder: Path, corpus: Path) -> None:
    config = config_of("mini", settings_of("mini", {"nexa.compile": True}))
    precision = choose_precision(config, DEVICE.type, has_fast_bf16(DEVICE))
    choices, obstacle = kernel_choices(config, precision, DEVICE)
    candidates = [(slot, name) for slot, names in choices.items() for name in names[:-1]]
    print(f"The start-up check of each kernel alone, on one layer of `mini` in {precision}. {obstacle}\n")

    def problem_of(slot: str, name: str) -> str:
        failures = check_kernels({slot: [name]}, (), config.nexa, precision, DEVICE).failures
        return failures[0].problem if failures else ""

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        trials = [pool.submit(problem_of, *candidate) for candidate in candidates]
        rows = ((*candidate, trial.result() or "agrees") for candidate, trial in zip(candidates, trials, strict=True))
        print_table(["Key", "Kernel", "Verdict"], rows)
    assert not any(trial.result() for trial in trials), "a run would pass over these kernels"


def _agreement_changes(name: str) -> dict[str, int]:
    small = {"nexa.batch.tokens": 512, "nexa.batch.seq_len": 256, "nexa.batch.micro_tokens": 512}
    changes = small | {"bf16.enabled": False, "fp16.enabled": False, "nexa.compile": False}
    changes["nexa.schedule.warmup_steps"] = 100  # the recipe's own would hardly move the weights in 20 steps
    return changes | {"nexa.model.num_hidden_layers": _AGREEMENT_LAYERS[name]}


def agreement(folder: Path, corpus: Path) -> None:
    where = "on the GPU" if ON_GPU else "with grouped experts"
    print(f"20 steps of one or two layers in fp32, {where} and on the CPU's own path.\n")
    for name in ("mini", "cot") if ON_GPU else ("mini",):
        settings, runs = settings_of(name, _agreement_changes(name)), (folder / f"{name}-cpu", folder / f"{name}-gpu")
        cpu = nexa_contender(name, corpus, runs[0], settings)
        gpu = nexa_contender(
            name, corpus, runs[1], settings | ({} if ON_GPU else {"nexa.kernels.experts": "grouped_mm"})
        )
        contenders = {
            "cpu": replace(cpu, env=cpu.env | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "6" if ON_GPU else "1"}),
            "gpu": gpu,
        }
        race(contenders, 22)  # the log is written a little after each step
        pairs = list(zip(*(log(run)[:20] for run in runs), strict=True))
        loss = max(abs(a["loss"] - b["loss"]) for a, b in pairs)
        norm = max(abs(b["grad_norm"] / a["grad_norm"] - 1) for a, b in pairs)
        print(f"- `{name}`: losses differ by at most {loss:.1e}, and gradient norms by {norm:.1e} of their size.")
        assert len(pairs) == 20 and loss <= 1e-3 and norm <= 0.01, "the promise is 1e-3 and 1%"


def resume(folder: Path, corpus: Path) -> None:
    settings = _TINY | {"nexa.checkpoint.every": 5, "nexa.batch.tokens": 4096 if ON_GPU else 512}
    command = ["pretrain", f"--data={corpus}", "--steps=40", *sets(settings), "--ranks=1", "--out"]
    job = subprocess.Popen([*NEXA, *command, str(folder / "killed")], stdout=sys.stderr)
    while job.poll() is None and not any((folder / "killed").glob("checkpoints/step-*")):
        time.sleep(0.01)
    job.kill()
    assert job.wait() == -signal.SIGKILL, "the run ended before the kill"
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(lambda name: nexa(*command, folder / name), ("killed", "unbroken")))
    (resumed,) = (event["message"] for event in log(folder / "killed", "events") if event["kind"] == "resume")
    gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(log(folder / "killed"), log(folder / "unbroken"), strict=True))
    print(f"- `tiny`, after SIGKILL: {resumed} Its 40 losses are within {gap:.1e} of an unbroken run's.")
    assert gap <= (0.05 if ON_GPU else 0), "only a GPU's order of summation may differ"
    print("- Export:", nexa("export", folder / "killed", "--out", folder / "model").replace(f"{folder}/", "").strip())
    text = nexa("generate", folder / "model", "--prompt=Returns the", "--max-new-tokens=12")
    print(f"- Generation: {text!r}")


def oom(folder: Path, corpus: Path) -> None:
    tokens = 131_072 if ON_GPU else 32_768
    settings = _TINY | {"nexa.batch.adaptive": True, "nexa.batch.tokens": tokens, "nexa.batch.micro_tokens": tokens}
    settings |= {} if ON_GPU else {"bf16.enabled": False}
    memory = estimate_memory(config_of("tiny", settings | {"nexa.model.vocab_size": 4096}), 1, DEVICE.type, 2)
    limit = int(memory.peak(0.6 * tokens) - memory.runtime) if ON_GPU else 2**30
    command = [
        sys.executable,
        HERE / "capped.py",
        limit,
        f"--data={corpus}",
        f"--out={folder}",
        "--steps=2",
        "--ranks=1",
    ]
    subprocess.run(list(map(str, [*command, *sets(settings)])), check=True, stdout=sys.stderr)
    sizes = [row["micro_tokens"] for row in log(folder)]
    print(f"`tiny`, given {limit / 2**30:.1f} GiB for micro-batches of {tokens:,} tokens, ends with {sizes[-1]:,}.")
    assert len(sizes) == 2 and sizes[-1] < tokens, "it never ran out of memory"


def nvml(folder: Path, corpus: Path) -> None:
    uuid = str(torch.cuda.get_device_properties(DEVICE).uuid) if ON_GPU else None
    sample = GpuMeter(0, os.environ.get("CUDA_VISIBLE_DEVICES") if ON_GPU else "", uuid).sample()
    if ON_GPU:
        print(f"Load {sample.load:.0%}, memory {sample.memory_fraction:.0%}, {sample.watts:.0f} W.")
        assert sample.memory_fraction > 0, "NVML gives no reading"
    else:
        print("Without a GPU, each reading is left empty.")
        assert all(map(math.isnan, sample))


def memory(folder: Path, corpus: Path) -> None:
    print("The peak of `mini`, uncompiled. The parts below give that of each model's tuned path.\n")
    layouts: dict[str, dict[str, object]] = {
        "recomputed": {"nexa.activation_checkpointing": True},
        "ZeRO-3, offloaded": {"zero_optimization.stage": 3, "zero_optimization.offload_optimizer.device": "cpu"},
    }
    batch = {"nexa.batch.tokens": 32_768, "nexa.batch.micro_tokens": 16_384} if ON_GPU else {}
    for index, (name, layout) in enumerate(layouts.items()):
        settings = settings_of("mini", batch | layout | {"nexa.compile": False})
        rows = race({name: nexa_contender("mini", corpus, folder / str(index), settings)}, 2)[name]
        print(f"- {name}: {against_plan('mini', settings, rows[-1]['peak_bytes'])}")
