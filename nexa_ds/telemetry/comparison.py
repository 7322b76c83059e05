"""What differs between runs that are shown side by side, and what that means for their curves."""

import json
from collections.abc import Sequence
from typing import Any

from nexa_ds.telemetry.followed import _Followed


def differences(runs: Sequence[_Followed]) -> list[list[str]]:
    """A row for each setting in which the runs differ, or have differed: its key, and each run's values."""
    known, rows = [run for run in runs if run.settings], []
    keys = (key for run in known for key in (*run.settings, *(change.key for change in run.changes)))
    for key in dict.fromkeys(keys):
        if any(_history(run, key) != _history(known[0], key) for run in known):
            rows.append([key, *(_in_words(_history(run, key)) if run.settings else "unknown" for run in runs)])
    return rows


def differ_in(runs: Sequence[_Followed], key: str) -> bool:
    """Whether the runs that have this setting now have different values for it."""
    return len({run.settings[key] for run in runs if key in run.settings}) > 1


def _history(run: _Followed, key: str) -> list[tuple[int, Any]]:
    """Each value that a setting has had, with its first step."""
    changes = [change for change in run.changes if change.key == key]
    if not changes:
        return [(1, run.settings.get(key, "unset"))]
    values = {1: changes[0].old} | {change.first_step: change.new for change in changes}
    return list(values.items())


def _in_words(history: list[tuple[int, Any]]) -> str:
    parts: list[str] = []
    for step, value in history:
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        parts.append(f"then {text} from step {step:,}" if parts else text)
    return ", ".join(parts)
