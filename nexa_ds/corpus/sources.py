"""From files, folders and globs to a list of input files, each with its format and fallback domain."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nexa_ds.config.nexa_section import UNLABELLED, domain_name
from nexa_ds.errors import InputError

COMPRESSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_SUFFIXES = {
    "json": ".jsonl .ndjson .json",
    "parquet": ".parquet .pq",
    "arrow": ".arrow .feather .ipc",
    "table": ".csv .tsv",
    "text": ".txt .text .md .markdown .tex .latex .rst",
    "fasta": ".fasta .fa .faa .fna .fas .ffn",
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_NOT_DATA = re.compile(r"(readme|licen[sc]e|dataset_info|dataset_dict|state)\.\w+", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"((^|[-_. ])(part|shard|chunk)?[-_]?\d+(-of-\d+(-[0-9a-f]+)?)?)+$")
_FEW_TEXTS = 8
_Reader = Callable[[Path], Iterable[Any]]


@dataclass(frozen=True)
class Source:
    """An input file. `domain` is for records that name none, and `reader` is the user's own for its suffix."""

    path: Path
    format: str
    domain: str
    reader: _Reader | None = None


def find_sources(
    inputs: Sequence[str], notify: Callable[[str], None], readers: Mapping[str, _Reader] | None = None
) -> list[Source]:
    """List the input files in the order given, each once. Folders and globs expand in sorted order."""
    own = _by_suffix(readers or {})
    formats = _FORMATS | dict.fromkeys(own, "text")  # which takes a folder of such files for one domain
    files: dict[Path, Path] = {}
    for given in inputs:
        for path in _expand(given, formats, notify):
            files.setdefault(path.resolve(), path)
    paths = list(files.values())
    named = all(Path(given).is_file() for given in inputs)
    return [
        Source(path, formats[_plain(path).suffix], domain_name(domain) or UNLABELLED, own.get(_plain(path).suffix))
        for path, domain in zip(paths, _domains(paths, formats, named), strict=True)
    ]


def _by_suffix(readers: Mapping[str, _Reader]) -> dict[str, _Reader]:
    if not isinstance(readers, Mapping) or not all(
        re.fullmatch(r"\.?[^.*/]+", str(suffix)) and callable(read) for suffix, read in readers.items()
    ):
        raise InputError(
            f'readers is {readers!r:.80}. Pass functions by a file\'s last suffix, as {{".bib": read_bib}}.'
        )
    return {"." + suffix.lower().lstrip("."): read for suffix, read in readers.items()}


def _plain(path: Path) -> Path:
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in COMPRESSIONS else name


def _expand(given: str, formats: dict[str, str], notify: Callable[[str], None]) -> list[Path]:
    path = Path(given).expanduser()
    known = f"Nexa reads {' '.join(formats)}, each also as {' '.join(COMPRESSIONS)}."
    if path.is_file():
        if _plain(path).suffix not in formats:
            raise InputError(f"{path}: the name does not tell its format. {known} Rename or convert it.")
        return [path]
    if not (matches := _matches(path)):
        raise InputError(f"{given}: no such file or folder, and no file matches it as a pattern. Check the path.")
    found = [file for match in matches for file in (_walk(match) if match.is_dir() else [match])]
    usable = [file for file in found if _plain(file).suffix in formats and not _NOT_DATA.fullmatch(file.name)]
    if not usable:
        raise InputError(f"{given} holds no corpus file. {known}")
    if ignored := sorted(set(found) - set(usable)):
        notify(f"Left out {len(ignored)} file(s) in {given} that are not corpus data, such as {ignored[0].name}.")
    return usable


def _matches(path: Path) -> list[Path]:
    return [path] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]


def _all_files(inputs: Sequence[str]) -> set[Path]:
    """Every file that the inputs name, whether or not a reader takes it."""
    matches = [match for given in inputs for match in _matches(Path(given).expanduser())]
    files = (file for match in matches for file in (_walk(match) if match.is_dir() else [match]))
    return {file.resolve() for file in files if file.is_file()}


def _walk(root: Path) -> list[Path]:
    found = []
    for folder, folders, names in os.walk(root, followlinks=True):
        if (
            {"manifest.json", "tokenizer.json"} <= set(names)
            or ".lock" in names
            or "model.safetensors" in names
            or "study.jsonl" in names
        ):
            folders.clear()  # a corpus, a run, a model or a study
            continue
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found)


def _domains(paths: list[Path], formats: dict[str, str], named: bool) -> list[str]:
    """Name each file's domain: its folder if there are several or it is one of many texts, and else its own name."""
    folders = [path.absolute().parent for path in paths]
    root = Path(os.path.commonpath(folders))
    domains = []
    for path, folder in zip(paths, folders, strict=True):
        collection = formats[_plain(path).suffix] == "text" and (not named or len(paths) > _FEW_TEXTS)
        if folder != root:
            domains.append(folder.relative_to(root).parts[0])
        else:
            stem = "" if collection else _SHARD_NUMBER.sub("", _plain(path).stem)
            domains.append(stem or folder.resolve().name)
    return domains
