"""Check what a user passes: paths, numbers, and the names of a run's steps, such as RUN@best."""

import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import cast

from nexa_ds.errors import InputError


def as_path(name: str, given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or given == "":
        raise InputError(f"{name} is {given!r:.80}. Pass a path, as a string or a pathlib.Path.")
    if name == "out" and re.search("[\ud800-\udfff]", os.path.abspath(given)):  # the tokenizer's library cannot open it
        raise InputError(f"The path {os.path.abspath(given)} is not UTF-8. Choose another --out.")
    return Path(os.path.expanduser(given))


def as_paths(name: str, given: object) -> tuple[str, ...]:
    """Accept one path or URL, several or None. A set has no order, and is sorted."""
    if given is None:
        return ()
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | Mapping):
        return (_path_or_url(name, given),)
    paths = [_path_or_url(f"An item of {name}", one) for one in given]
    if not paths:  # such as a glob that matched nothing
        raise InputError(f"{name} is empty. Name at least one path.")
    return tuple(sorted(paths) if isinstance(given, set | frozenset) else paths)


def _path_or_url(name: str, given: object) -> str:
    return given if isinstance(given, str) and split_url(given)[1] else str(as_path(name, given))


def split_url(given: str) -> tuple[str, str]:
    """An input's "NAME=" if it has one, and its URL. Both are empty for a path."""
    found = re.fullmatch(r"([^/=]+=)?([A-Za-z][A-Za-z0-9+]*://.*)", given, re.DOTALL)
    return (found[1] or "", found[2]) if found else ("", "")


def as_names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """Accept one name, several or None."""
    return (given,) if isinstance(given, str) else tuple(given or ())


def check_number(name: str, given: object, least: float, most: float = math.inf) -> None:
    """Accept None, or a number in the range. If `least` is an int, it must be whole."""
    whole = isinstance(least, int)
    kind = numbers.Integral if whole else numbers.Real
    if given is not None and not (isinstance(given, kind) and least <= cast(float, given) <= most):
        limit = f" to {most:,}" if most < math.inf else " up"
        raise InputError(
            f"{name} is {given!r:.80}. Pass a {'whole number' if whole else 'number'} from {least}{limit}."
        )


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
