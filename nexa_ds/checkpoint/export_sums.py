"""The checksums of an export's files. The model card has none, since its owner may write in it."""

import json
from pathlib import Path

from nexa_ds.checkpoint.direct_file import file_digest
from nexa_ds.files import _unmoved, write_json

_EXPORT_SUMS = "checksums.json"
_SUMMED = ("model.safetensors", "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")


def _write_export_sums(folder: Path, weights_digest: str) -> None:
    write_json(
        folder / _EXPORT_SUMS, {_SUMMED[0]: weights_digest} | {name: file_digest(folder / name) for name in _SUMMED[1:]}
    )


def _export_damage(folder: Path) -> list[str]:
    def problems() -> list[str]:
        try:
            recorded = json.loads((folder / _EXPORT_SUMS).read_bytes())
            sums = {name: recorded[name] for name in _SUMMED}
        except (ValueError, KeyError, TypeError, RecursionError):
            return [f"{_EXPORT_SUMS} is corrupt"]
        return [
            f"{name} fails its checksum" if (folder / name).is_file() else f"{name} is missing"
            for name in _SUMMED
            if not (folder / name).is_file() or file_digest(folder / name) != sums[name]
        ]

    return _unmoved(folder, problems)
