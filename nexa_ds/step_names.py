"""RUN@STEP, RUN@best and RUN@last: how a user names one checkpoint of a run."""

import re
from pathlib import Path

from nexa_ds.errors import InputError


def split_step(given: Path) -> tuple[Path, int | str | None]:
    """The run, and the step's number, "best", "last" or None. A folder's own name may hold an @."""
    if given.exists() or "@" not in given.name:
        return given, None
    run, _, step = str(given).rpartition("@")
    if step.lower() in ("best", "last"):
        return Path(run), step.lower()
    if re.fullmatch(r"(step-)?[0-9][0-9,_]*", step):
        return Path(run), int(re.sub(r"\D", "", step))
    if Path(run).is_dir():
        raise InputError(f"{given} names no step. Write RUN@STEP, such as {run}@1000, or {run}@best or {run}@last.")
    return given, None
