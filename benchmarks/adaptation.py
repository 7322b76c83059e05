"""The load tuner, the dispatcher and the batch shaper, each beside nexa.batch.adaptive=false."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from common import HERE, MINI, NEXA, log, nexa, nexa_contender, parser, race, ratio, sets, workspace

FP32 = {"bf16.enabled": False, "nexa.compile": False, "nexa.eval.tokens_per_domain": 256}
MODES = {"adaptive": {"nexa.batch.adaptive": True}, "fixed": {"nexa.batch.adaptive": False}}


def agreement(first: Path, second: Path) -> str:
    pairs = list(zip(log(first), log(second), strict=False))[:20]
    loss = max(abs(a["loss"] - b["loss"]) for a, b in pairs)
    norm = max(abs(a["grad_norm"] / b["grad_norm"] - 1) for a, b in pairs)
    return f"over {len(pairs)} steps losses differ by {loss:.1g} and gradient norms by {norm:.1g} of their size"


def two_ranks(folder: Path, corpus: Path, disturbed: bool) -> None:
    runs, settings = {mode: folder / f"{mode}-{disturbed}" for mode in MODES}, FP32 | {"nexa.batch.tokens": 8192}
    contenders = {
        mode: nexa_contender("tiny", corpus, runs[mode], settings | MODES[mode], ranks=2, cores=(0, 1))
        for mode in MODES
    }
    busy = subprocess.Popen(["taskset", "-c", "1", sys.executable, "-c", "while True: pass" if disturbed else ""])
    try:
        adaptive, fixed = (rows[2:] for rows in race(contenders, 24 if disturbed else 40).values())
    finally:
        busy.kill()
    setting = "one core shared with a busy process" if disturbed else "undisturbed"
    print(
        f"2 ranks, {setting}: adaptive has {ratio(adaptive, fixed):.3f} times the throughput; "
        f"{agreement(*runs.values())}"
    )


def data_wait(folder: Path, corpus: Path) -> None:
    for mode, own in MODES.items():
        run = folder / f"wait-{mode}"
        nexa(
            "pretrain",
            "--config=mini",
            "--data",
            corpus,
            "--out",
            run,
            "--steps=12",
            *sets(MINI | own | {"nexa.eval.tokens_per_domain": 256}),
        )
        middle, tail = np.percentile([row["data_wait_ms"] for row in log(run)], [50, 99])
        print(f"mini, {mode}: data wait {middle:.3f} ms at the median, {tail:.3f} ms at the 99th percentile")


def stalls(folder: Path, corpus: Path) -> None:
    """Short steps and many reads, which is the hard case."""
    for mode, own in MODES.items():
        run, settings = (
            folder / f"stalls-{mode}",
            FP32 | own | {"nexa.batch.seq_len": 64, "nexa.batch.tokens": 2048, "nexa.model.num_hidden_layers": 2},
        )
        command = [
            sys.executable,
            str(HERE / "slow_storage.py"),
            f"--data={corpus}",
            f"--out={run}",
            "--steps=200",
            *sets(settings),
        ]
        subprocess.run([*command, *["--stop-after=40"] * (mode == "fixed")], check=True, stdout=subprocess.DEVNULL)
        waited, seconds = (sum(row[key] for row in log(run)) for key in ("data_wait_ms", "step_seconds"))
        print(f"stalling storage, {mode}: {waited / 1e3 / seconds:.2%} of {len(log(run))} steps' time spent waiting")
    print(f"  {agreement(folder / 'stalls-adaptive', folder / 'stalls-fixed')}")


def micro_batches(folder: Path, corpus: Path) -> None:
    sizes: list[Any] = ["auto", 512, 1024, 2048, 4096]
    settings = {
        str(size): FP32 | {"nexa.batch.micro_tokens": size, "nexa.batch.adaptive": size == "auto"} for size in sizes
    }
    rows = race(
        {name: nexa_contender("tiny", corpus, folder / f"size-{name}", own) for name, own in settings.items()}, 28
    )
    ratios = {name: ratio(rows["auto"][12:], own[12:]) for name, own in rows.items() if name != "auto"}
    print(
        f"auto chose {log(folder / 'size-auto')[-1]['micro_tokens']}; its throughput over each fixed size's: "
        f"{ {name: round(value, 3) for name, value in ratios.items()} }"
    )
    print(f"  {agreement(folder / 'size-auto', folder / 'size-512')}")


def memory_cap(folder: Path, corpus: Path) -> None:
    cap = ["prlimit", f"--data={1500 * 2**20}"]
    trials: dict[str, tuple[list[str], dict[str, Any]]] = {
        "largest fixed size, capped": (cap, MODES["fixed"] | {"nexa.batch.micro_tokens": 32_768}),
        "largest size, adaptive, capped": (cap, {"nexa.batch.micro_tokens": 32_768}),
        "auto, capped": (cap, {}),
        "fixed size, no cap": ([], MODES["fixed"]),
    }
    runs = [folder / f"cap-{index}" for index in range(len(trials))]
    for run, (name, (limit, own)) in zip(runs, trials.items(), strict=True):
        command = [
            *limit,
            *NEXA,
            "pretrain",
            f"--data={corpus}",
            f"--out={run}",
            "--steps=3",
            *sets(FP32 | own | {"nexa.batch.tokens": 32_768}),
        ]
        status = subprocess.run(command, capture_output=True).returncode
        print(f"{name}: exit status {status}, micro-batch limits {[row['micro_tokens'] for row in log(run)]}")
    print(f"  {agreement(runs[1], runs[3])}\n  {agreement(runs[2], runs[3])}")


if __name__ == "__main__":
    parts: dict[str, Any] = {
        "straggler": lambda *where: two_ranks(where[0], where[1], disturbed=True),
        "overhead": lambda *where: two_ranks(where[0], where[1], disturbed=False),
        "stalls": stalls,
        "sizes": micro_batches,
        "cap": memory_cap,
        "wait": data_wait,
    }
    options = parser(__doc__, *parts).parse_args()
    with workspace(options.data, 4096) as places:
        for part in options.only:
            parts[part](*places)
