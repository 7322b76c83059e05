"""Tell from a run's folder whether it is waiting, training, stopped, failed or finished, and what slows it down."""

import contextlib
import re
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import psutil

from nexa_ds.storage.locks import is_locked
from nexa_ds.telemetry.logs import START_ERROR

_ENDINGS = {
    "done": "finished",
    "stop": "stopped",
    "pause": "stopped",
    "close": "stopped",
    "diverged": "failed",
    "failed": "failed",
    "hang": "failed",
}
_QUIET_SECONDS = 60.0


class _State(NamedTuple):
    """`name` is queued, starting, training, stalled, stopped, failed or finished."""

    name: str
    reason: str
    last_step_at: float | None  # as time.time() gives it


def run_state(run: Path, events: Sequence[dict[str, Any]], recent: Sequence[dict[str, Any]]) -> _State:
    """`recent` holds the latest rows of metrics.jsonl. A job that was killed has left no word, but its lock is free."""
    launched, logged, failed = (modified_at(run / name) for name in (".lock", "metrics.jsonl", START_ERROR))
    last = _deciding_event(events)
    kind, since, now = last.get("kind"), last.get("time", 0), time.time()
    if last.get("step") == (recent[-1]["step"] if recent else None) and kind in _ENDINGS:
        logged = min(logged, since)  # a resume or a copy has touched the file since
    pace = median([row["step_seconds"] for row in recent] or [0])
    evaluating = next((event.get("seconds", 0) for event in reversed(events) if event["kind"] == "evaluation"), 0)
    is_recent = now - max(launched, logged, since) < max(_QUIET_SECONDS, 10 * pace) + 2 * evaluating
    is_held = is_locked(run / ".lock")
    # Some file systems show a lock on its own node alone. Fresh logs then stand in for it.
    is_alive = is_held or (is_recent and not _has_died_here(run / ".lock"))

    def state(name: str, reason: str = "") -> _State:
        return _State(name, reason, logged if recent else None)

    if kind == "done" and not (is_held and launched > since):
        return state("finished", last["message"])
    # A command that was refused says nothing of a job that holds the run, or has taken steps since.
    if failed > since and failed >= logged and not is_held:
        with contextlib.suppress(OSError):
            return state("failed", f"It could not start: {(run / START_ERROR).read_text('utf-8', 'replace')}")
    is_newer_job = is_held and launched > since and not (kind == "start" and logged > launched)
    if is_newer_job or (kind in (None, "resume") and launched and is_alive):
        return state("starting", "It is preparing the corpus, or loading the model.")
    if kind in _ENDINGS and not (kind == "hang" and logged > since):
        return state(_ENDINGS[kind], last["message"])
    if not kind and not launched:
        return state("queued", "No job has opened this folder yet. The page fills in once one does.")
    if not is_alive:
        cause = "It was killed, as by the scheduler or for lack of memory, or its node failed."
        return state("stopped", f"The job is gone, and left no message. {cause} The same command resumes.")
    if logged <= since or not recent:
        return state("starting", "It is taking its first step, which may compile kernels.")
    if not is_recent:
        return state("stalled", "The job holds the run, but has gone silent. It has hung, or is in a long evaluation.")
    return state("training")


def has_been_opened(run: Path) -> bool:
    """Whether a job has left any trace in the folder, if only why it could not start."""
    return any((run / name).exists() for name in ("events.jsonl", "metrics.jsonl", "evals.jsonl", ".lock", START_ERROR))


def _deciding_event(events: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The latest start or ending. Of several endings in a row, a later failure is only the echo of the first."""
    found: dict[str, Any] = {}
    for event in reversed(events):
        # With --init-from, a notice of the kind `start` comes before the model is built.
        if event["kind"] in ("start", "resume") and not event["message"].startswith("Starting from"):
            return found or event
        if event["kind"] in _ENDINGS:
            if found and _ENDINGS[event["kind"]] != "failed":
                break
            found = event
            if event["kind"] not in ("failed", "close"):
                break
    return found


def modified_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0


def _has_died_here(lock: Path) -> bool:
    """Whether the lock's last holder ran on this host, and is gone."""
    with contextlib.suppress(OSError):
        holder = re.fullmatch(r"process (\d{1,9}) on (.*)\n", lock.read_text("utf-8", "replace"))
        if holder and holder[2] == socket.gethostname():
            with contextlib.suppress(psutil.Error):
                return psutil.Process(int(holder[1])).status() == psutil.STATUS_ZOMBIE
            return True
    return False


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
