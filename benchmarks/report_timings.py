"""The GPU report's timings. Each prints Markdown, and has the device to itself."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from added_speed import beside_lora
from common import ADAMW, log, nexa, nexa_contender, race, rate, ratio, stock_contender
from report_sizes import DEVICE, ON_GPU, against_plan, config_of, print_table, settings_of

from nexa_ds.cluster.precision import choose_precision, has_fast_bf16
from nexa_ds.corpus.store import Corpus
from nexa_ds.engine.kernel_choice import choose_kernels

_TURNS, _PROFILED_STEP = 3, 2
_RIVALS = ("mini", "cot")
_TIMED = {"nexa.batch.adaptive": True}  # so that the start-up check takes the fastest kernels
_QWEN3_1_7B = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 151_936}
_QWEN3_1_7B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}


def _beside_stock(name: str, folder: Path, corpus: Path) -> None:
    settings = settings_of(name, ADAMW | _TIMED)
    own = nexa_contender(
        name, corpus, folder, settings | {"nexa.profile_steps": [_PROFILED_STEP]}, warm_up=3, rests=True
    )
    try:
        rows = race({"Nexa": own, "Tuned stock": stock_contender(name, corpus, settings, rests=True)}, _TURNS)
    finally:  # what Nexa did stands, whatever becomes of its rival
        _print_run(folder)
    print_table(
        ["", "Tokens/s", "Nexa's speed-up", "Peak GiB"],
        (
            (who, f"{rate(r):,.0f}", f"{ratio(rows['Nexa'], r):.2f}", f"{r[-1]['peak_bytes'] / 2**30:.1f}")
            for who, r in rows.items()
        ),
    )
    timed = log(folder)[own.warm_up + 1 :: 2]
    print(f"- MFU: {median(row['mfu'] for row in timed):.1%}, at {settings['nexa.batch.tokens']:,} tokens a step")
    print(f"- Memory: {against_plan(name, settings, rows['Nexa'][-1]['peak_bytes'])}")
    print(f"- Stock's choices, by relative speed. {'. '.join(rows['Tuned stock'][-1]['notes'])}")


mini, cot = (partial(_beside_stock, name) for name in _RIVALS)


def _print_run(run: Path) -> None:
    """The run's own summary and notices, and its profiled step's ten costliest kernels."""
    for event in log(run, "events"):
        if event["kind"] in ("start", "kernel", "memory"):
            print("\n".join(f"    {line}" for line in event["message"].splitlines()), end="\n\n")
    for trace in run.glob("profile/*.json"):
        events = json.loads(trace.read_text())["traceEvents"]
        costs = _own_microseconds([event for event in events if event.get("cat") == ("kernel" if ON_GPU else "cpu_op")])
        rows = (
            (f"`{name[:90]}`", f"{us / 1e3:.1f}", f"{us / costs.total():.1%}") for name, us in costs.most_common(10)
        )
        print_table(["Costliest kernels", "ms a step", "Share"], rows)


def _own_microseconds(events: list[dict[str, Any]]) -> Counter[str]:
    """By name, less the time of what each encloses."""
    costs: Counter[str] = Counter()
    enclosing: list[dict[str, Any]] = []
    for event in sorted(events, key=lambda event: (str(event["tid"]), event["ts"], -event["dur"])):
        end = event["ts"] + event["dur"]
        enclosing = [outer for outer in enclosing if outer["tid"] == event["tid"] and outer["ts"] + outer["dur"] >= end]
        costs[event["name"]] += event["dur"]
        if enclosing:
            costs[enclosing[-1]["name"]] -= event["dur"]
        enclosing.append(event)
    return costs


def ultramax(folder: Path, corpus: Path) -> None:
    gib = torch.cuda.get_device_properties(DEVICE).total_memory / 2**30 if ON_GPU else 80
    settings = settings_of("ultramax", {"nexa.compile": False})  # compiling would outlast its two steps
    plan = nexa("plan", "--config=ultramax", f"--gpu-memory={gib}", "--as-is", "--json")
    if ON_GPU and not json.loads(plan)["fits"]:
        settings |= {"zero_optimization.offload_optimizer.device": "cpu", "nexa.activation_checkpointing": True}
    try:
        step = race({"Nexa": nexa_contender("ultramax", corpus, folder, settings, warm_up=1)}, 1)["Nexa"][0]
    finally:
        _print_run(folder)
    first = log(folder)[0]
    print(f"- One sequence of {step['tokens']:,} tokens takes {step['seconds']:.2f} s. First loss: {first['loss']:.4f}")
    for row in log(folder, "ranks")[-1:]:
        print(f"- Muon's update took {row['optimizer_seconds'][0]:.2f} s of step {row['step']}.")
    print(f"- Memory: {against_plan('ultramax', settings, step['peak_bytes'])}")
    assert "skipped" not in first, first


def experts(folder: Path, corpus: Path) -> None:
    """The recipe add-experts beside LoRA. The parent is random, so that nothing is downloaded."""
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = _QWEN3_1_7B if ON_GPU else {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
    config = AutoConfig.for_model(
        "qwen3", **{"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 32_768} | shape
    )
    with DEVICE:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "parent")
    torch.cuda.empty_cache()
    text = Corpus([corpus])
    text.tokenizer.save(folder / "parent")
    sizes = (16_384, 2048, 8192) if ON_GPU else (1024, 256, 1024)
    settings = {f"nexa.data.repeat.{name}": 0 for name in text.domains[1:]}  # LoRA reads the first
    for line in beside_lora(folder / "parent", corpus, folder / "run", sizes, _TURNS, settings):
        print(f"- {line}")


def choices(folder: Path, corpus: Path) -> None:
    print("The start-up check's time for one layer and its share of the head, forward and backward.\n")
    for name in _RIVALS if ON_GPU else _RIVALS[:1]:
        config, started = config_of(name, settings_of(name, _TIMED | {"nexa.compile": "auto"})), time.monotonic()
        outcome, _, notices = choose_kernels(
            config, choose_precision(config, DEVICE.type, has_fast_bf16(DEVICE)), DEVICE
        )
        rows = [
            (slot, kernel, f"{1e3 * seconds:.2f}", "yes" if kernel == getattr(outcome.kernels, slot) else "")
            for slot, own in outcome.seconds.items()
            for kernel, seconds in own.items()
        ]
        print_table([f"Key, for `{name}`", "Kernel", "ms", "Taken"], rows)
        print(f"It took {time.monotonic() - started:.0f} s.", *notices, sep="\n", end="\n\n")
        assert rows, "nothing was timed"


def compile(folder: Path, corpus: Path) -> None:
    """Fills the compiler's caches for the timed parts, with models of one layer, while the checks run.

    The stock recipe is left to those parts, where it runs apart: it tries micro-batches with 30 GB of logits.
    """
    contenders = {}
    for name in _RIVALS if ON_GPU else _RIVALS[:1]:
        settings = settings_of(name, ADAMW | {"nexa.model.num_hidden_layers": 1})
        contenders[f"`{name}`, Nexa"] = nexa_contender(name, corpus, folder / name, settings, warm_up=2)

    def first_steps(name: str) -> tuple[str, str]:
        started = time.monotonic()
        race({name: contenders[name]}, 1)
        return name, f"{time.monotonic() - started:.0f}"

    with ThreadPoolExecutor(len(contenders) if ON_GPU else 1) as pool:
        print_table(
            ["Start-up and first steps of one layer, on a busy host", "Seconds"], pool.map(first_steps, contenders)
        )
