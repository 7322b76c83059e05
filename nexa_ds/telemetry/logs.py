"""A run's JSON Lines files."""

import json
import math
import mmap
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nexa_ds.errors import NexaError

_BY_STEP = ("metrics", "evals", "ranks")
_NUMBER, _MEASURE = (int, float), (int, float, type(None))
_BY_RANK = "tokens data_wait_seconds compute_seconds communication_seconds optimizer_seconds step_seconds".split()
_BY_RANK += "cpu_load io_wait host_memory gpu_load gpu_memory".split()
_FIELDS: dict[str, list[tuple[str, Any]]] = {
    "metrics": [("loss", _MEASURE), ("step_seconds", _NUMBER)],
    "evals": [("val_loss", _MEASURE), ("val_loss_by_domain", dict)],
    "ranks": [(key, list) for key in _BY_RANK],
    "events": [("time", _NUMBER), ("kind", str), ("message", str)],
}
START_ERROR = Path(".notes", "start-error")  # why a job could not start


def read_log(run: Path, name: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of NAME.jsonl, skipping a line that is still being written or that a kill truncated."""
    return (row for row, _ in _rows(run / f"{name}.jsonl"))


def append(run: Path, name: str, row: dict[str, Any]) -> None:
    """Append a row to NAME.jsonl."""
    extend(run, name, [row])


def extend(run: Path, name: str, rows: Iterable[dict[str, Any]]) -> None:
    try:
        with open(run / f"{name}.jsonl", "a", encoding="utf-8") as file:
            file.writelines(json.dumps(finite_only(row)) + "\n" for row in rows)
    except OSError as error:
        raise NexaError(
            f"Could not write {run}/{name}.jsonl ({error}). Make room, then run the same command to resume."
        ) from error


def log_event(run: Path, step: int, kind: str, message: str, **facts: Any) -> None:
    """Append a timestamped message to events.jsonl."""
    append(run, "events", {"time": round(time.time(), 3), "step": step, "kind": kind, "message": message, **facts})


def rewind(run: Path, step: int) -> None:
    """Truncate the logs to `step` on resume, since later steps will be repeated. Events are kept."""
    for name in (*_BY_STEP, "events"):
        path = run / f"{name}.jsonl"
        if path.exists():
            kept = (end for row, end in rows_backwards(path) if name == "events" or row["step"] <= step)
            os.truncate(path, next(kept, 0))


def rows_backwards(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """As `_rows`, from the last one on, so that a resume takes no longer for a long run."""
    if not path.exists() or not (end := path.stat().st_size):
        return
    with open(path, "rb") as file, mmap.mmap(file.fileno(), end, prot=mmap.PROT_READ) as text:
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            if row := parsed_line(text[start:end], path.stem):
                yield row, end
            end = start


def _rows(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    if not path.exists():
        return
    with open(path, "rb") as file:
        end = 0
        for line in file:
            end += len(line)
            if row := parsed_line(line, path.stem):
                yield row, end


def parsed_line(line: bytes, name: str) -> dict[str, Any] | None:
    """A whole line's row, if it has the fields that readers of the log `name` count on."""
    try:
        row = json.loads(line.decode())
    except (ValueError, RecursionError):
        return None
    if not line.endswith(b"\n") or not isinstance(row, dict) or type(row.get("step")) is not int:
        return None
    return row if all(isinstance(row.get(key, ...), kind) for key, kind in _FIELDS.get(name, ())) else None


def finite_only(value: Any) -> Any:
    """Replace NaN and infinity with None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: finite_only(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [finite_only(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def gain_and_forgetting(parent: dict[str, Any], own: dict[str, Any]) -> tuple[float | None, float | None]:
    """From the evaluations of step 0 and a later one: the fall in validation loss and the rise on general text.

    Both are fractions of the parent's loss, or None where the two cannot be compared.
    """

    def rise(key: str) -> float | None:
        return own[key] / parent[key] - 1 if own.get(key) and parent.get(key) else None

    worse = rise("val_loss") if parent.get("sample") == own.get("sample") else None
    return None if worse is None else -worse, rise("general_loss")
