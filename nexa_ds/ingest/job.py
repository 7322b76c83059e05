"""The identity of a `prepare` job, and the folders that it may write."""

import inspect
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from types import CodeType
from typing import Any

from nexa_ds.corpus.manifest import CHECKSUMS
from nexa_ds.corpus.store import is_corpus
from nexa_ds.errors import InputError, NexaError
from nexa_ds.storage.files import is_vacant, mend_publication

_OWN_FILE = re.compile(
    r"\d+-\w+\.(tokens|marks|ends)|.+\.(ids|grams)|(manifest|tokenizer|tokenizer_config|sources|job)\.json"
    r"|(inputs|dropped|withheld)\.jsonl|checksums\.bin|progress\.sqlite.*|\.lock|\.DS_Store|\.nfs.*|\..*\.tmp"
)
_DEPTH = 6


@contextmanager
def database_errors(draft: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise NexaError(
            f"Could not write in {draft} ({error}). Make room, then run the same command to go on."
        ) from None


def check_is_free(out: Path, overwrite: bool) -> None:
    mend_publication(out)
    is_ours = is_corpus(out) or (out / CHECKSUMS).exists()
    if not is_vacant(out) and not (overwrite and is_ours):
        remedy = "Pass --overwrite to replace it, or choose" if is_ours else "It is not a corpus, so choose"
        raise InputError(f"{out} already exists. {remedy} another --out.")
    if others := [path.name for path in out.glob("*") if not _OWN_FILE.fullmatch(path.name)]:
        raise InputError(
            f"{out} also holds {min(others)}, which --overwrite would delete. Move that, or choose another --out."
        )


def describe_code(thing: Any, depth: int = _DEPTH) -> str:
    """Describe a function by its code, with the values and the helpers from its own module that it refers to."""

    def all_of(parts: Any) -> list[str]:
        return [describe_code(part, depth - 1) for part in parts] if depth else []

    if thing is None or isinstance(thing, str | bytes | int | float | PurePath | re.Pattern):
        return repr(thing)
    if isinstance(thing, list | tuple | dict | set | frozenset):
        parts = all_of(thing.items() if isinstance(thing, dict) else thing)
        return str(sorted(parts) if isinstance(thing, set | frozenset) else parts)
    if isinstance(thing, CodeType):
        return str([thing.co_code.hex(), thing.co_names, all_of(thing.co_consts)])
    if isinstance(thing, partial):
        return str(all_of([thing.func, thing.args, thing.keywords]))
    if inspect.ismethod(thing):
        return str(all_of([thing.__func__, getattr(thing.__self__, "__dict__", None)]))
    if inspect.isfunction(thing):
        found = inspect.getclosurevars(thing)
        own = [one for one in found.globals.values() if getattr(one, "__module__", None) in (None, thing.__module__)]
        return str(all_of([thing.__code__, thing.__defaults__, thing.__kwdefaults__, found.nonlocals, own]))
    if callable(thing) and inspect.ismethod(thing.__call__):
        return describe_code(thing.__call__, depth)
    return type(thing).__name__
