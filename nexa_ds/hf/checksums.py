"""The checksums of an export's files, and the record of its run. An edited model card is no damage."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.tensors import EXPORT_SUMS
from nexa_ds.storage.files import file_digest, unmoved, write_json

_SUMMED = ("model.safetensors", "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
CARD = "README.md"
EXPORT_FILES = (*_SUMMED, CARD)


def write_export_sums(folder: Path, weights_digest: str, source: dict[str, Any]) -> None:
    sums = {_SUMMED[0]: weights_digest} | {name: file_digest(folder / name) for name in EXPORT_FILES[1:]}
    write_json(folder / EXPORT_SUMS, sums | {"source": source})


def recorded_source(folder: Path) -> dict[str, Any] | None:
    """The record of the run that an export came from. Those of earlier releases have none."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        source = json.loads((folder / EXPORT_SUMS).read_bytes())["source"]
        return {"stages": list(map(dict, source["stages"])), "recipe": dict(source["recipe"])}
    return None


def changed_files(folder: Path) -> list[str]:
    """The files that are there, the card among them, and differ from their checksums."""
    try:
        sums = dict(json.loads((folder / EXPORT_SUMS).read_bytes()))
    except (ValueError, TypeError, RecursionError):
        return [EXPORT_SUMS]
    present = [name for name in EXPORT_FILES if name in sums and (folder / name).exists()]
    return [name for name in present if not (folder / name).is_file() or file_digest(folder / name) != sums[name]]


def export_damage(folder: Path) -> list[str]:
    def problems() -> list[str]:
        try:
            recorded = json.loads((folder / EXPORT_SUMS).read_bytes())
            sums = {name: recorded[name] for name in _SUMMED}
        except (ValueError, KeyError, TypeError, RecursionError):
            return [f"{EXPORT_SUMS} is corrupt"]
        return [
            f"{name} fails its checksum" if (folder / name).is_file() else f"{name} is missing"
            for name in _SUMMED
            if not (folder / name).is_file() or file_digest(folder / name) != sums[name]
        ]

    return unmoved(folder, problems)
