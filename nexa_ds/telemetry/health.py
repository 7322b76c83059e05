"""The dashboard's health checks: bottlenecks in recent steps, and what to change."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Check(NamedTuple):
    """One row of the health table. `advice` is empty if it is healthy."""

    name: str
    value: str
    healthy: bool
    advice: str


def health(rows: Sequence[dict[str, Any]]) -> list[Check]:
    """Rate CPU use, device use, I/O wait, load balance and memory from rows of ranks.jsonl."""
    if not rows:
        return []

    def by_rank(key: str) -> np.ndarray:
        same_layout = [row[key] for row in rows if len(row[key]) == len(rows[-1][key])]
        return np.nan_to_num(np.array(same_layout, float)).mean(0)

    def check(name: str, value: str, healthy: object, advice: str) -> Check:
        return Check(name, value, bool(healthy), "" if healthy else advice)

    on_gpu = rows[-1]["gpu_memory"][0] is not None
    step, compute, cpu = by_rank("step_seconds").mean(), by_rank("compute_seconds"), by_rank("cpu_load").mean()
    working = (compute + by_rank("optimizer_seconds")).mean() / step
    device = by_rank("gpu_load").mean() if rows[-1]["gpu_load"][0] is not None else working
    waiting, split = by_rank("data_wait_seconds").max() / step, compute.max() / compute.mean()
    memory = max(by_rank("host_memory").max(), by_rank("gpu_memory").max())
    cpu_advice = (
        "The host is saturated: ask for more --cpus-per-task."
        if on_gpu
        else "Cores are idle: unset OMP_NUM_THREADS, or start more ranks."
    )
    return [
        check("CPU use", f"{cpu:.0%}", cpu < 0.9 if on_gpu else cpu > 0.7, cpu_advice),
        check(
            "Device use", f"{device:.0%}", device > 0.75, "Raise nexa.batch.tokens, or try the layout from `nexa plan`."
        ),
        check(
            "I/O wait",
            f"{waiting:.1%} of a step; {by_rank('io_wait').max():.1%} of CPU time",
            waiting < 0.01,
            "Copy the corpus to a local disk, and keep nexa.batch.adaptive true.",
        ),
        check(
            "Load split",
            f"busiest rank {split:.2f} × the mean",
            split < 1.15,
            f"Rank {compute.argmax()} is slow: keep nexa.batch.adaptive true, raise nexa.batch.tokens, "
            "or exclude its node.",
        ),
        check(
            "Memory",
            f"{memory:.0%}",
            memory < 0.95,
            "Lower nexa.batch.micro_tokens, or set nexa.activation_checkpointing.",
        ),
    ]
