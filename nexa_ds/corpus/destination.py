"""Guard the folder that `nexa prepare` writes, and the draft beside it."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nexa_ds.corpus.manifest import _CHECKSUMS
from nexa_ds.corpus.store import is_corpus
from nexa_ds.errors import InputError, NexaError
from nexa_ds.files import _mend, is_vacant

_OWN_FILE = re.compile(
    r"\d+-\w+\.(tokens|marks|ends)|.+\.(ids|grams)|(manifest|tokenizer|tokenizer_config|sources|job)\.json"
    r"|(inputs|dropped|withheld)\.jsonl|checksums\.bin|progress\.sqlite.*|\.lock|\.DS_Store|\.nfs.*|\..*\.tmp"
)


@contextmanager
def _database_errors(draft: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise NexaError(
            f"Could not write in {draft} ({error}). Make room, then run the same command to go on."
        ) from None


def _check_is_free(out: Path, overwrite: bool) -> None:
    _mend(out)
    is_ours = is_corpus(out) or (out / _CHECKSUMS).exists()
    if not is_vacant(out) and not (overwrite and is_ours):
        remedy = "Pass --overwrite to replace it, or choose" if is_ours else "It is not a corpus, so choose"
        raise InputError(f"{out} already exists. {remedy} another --out.")
    if others := [path.name for path in out.glob("*") if not _OWN_FILE.fullmatch(path.name)]:
        raise InputError(
            f"{out} also holds {min(others)}, which --overwrite would delete. Move that, or choose another --out."
        )
