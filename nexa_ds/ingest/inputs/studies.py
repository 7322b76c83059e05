"""The files of a study, as `nexa study` writes them and every other command finds them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nexa_ds.errors import InputError

FORMAT_VERSION = 1
RECORD = "nexa_study.json"
PAPERS, MATERIAL, GENERAL = "papers.jsonl", "material.jsonl", "general.jsonl"
TRAINED_FILES = (GENERAL, MATERIAL, PAPERS)
EXAM, CHECKS, REPLIES = "exam.jsonl", "checks.jsonl", "replies.jsonl"


def is_study(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def is_general_text(file: Path) -> bool:
    return file.name == GENERAL and is_study(file.parent)


def check_finished(study: Path) -> None:
    record: Any = {}
    with suppress(ValueError):
        record = json.loads((study / RECORD).read_bytes())
    if isinstance(record, dict) and record.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{study} has study format {record['format_version']}. Upgrade Nexa to read it.")
    is_whole = all((study / name).is_file() for name in (*TRAINED_FILES, CHECKS))
    if not (isinstance(record, dict) and record.get("finished") and is_whole):
        raise InputError(f"The study {study} is not finished. Run its `nexa study` command again, which goes on.")


def read_study_file(study: Path, name: str, keys: Sequence[str]) -> list[tuple[str, ...]]:
    """The values of `keys` in each record."""
    check_finished(study)
    try:
        with open(study / name, encoding="utf-8-sig") as file:
            return [tuple(str(record[key]) for key in keys) for record in map(json.loads, filter(str.strip, file))]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{study / name} is damaged ({error!r:.100}). Run its `nexa study` command again.") from None
