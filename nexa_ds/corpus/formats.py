"""Tell a file's format by its name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

COMPRESSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_SUFFIXES = {
    "pdf": ".pdf",
    "xml": ".xml .nxml .jats",
    "latex": ".tex .latex .ltx",
    "html": ".html .htm .xhtml",
    "notebook": ".ipynb",
    "text": ".txt .text .md .markdown .rst",
    "json": ".jsonl .ndjson .json",
    "parquet": ".parquet .pq",
    "arrow": ".arrow .feather .ipc",
    "table": ".csv .tsv",
    "workbook": ".xlsx .xlsm",
    "fasta": ".fasta .fa .faa .fna .fas .ffn",
    "smiles": ".smi .smiles",
    "archive": ".zip .tar .tgz .tbz2 .txz",
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_PAPERS = ("pdf", "xml", "latex", "html", "notebook")
_ARXIV_ID = re.compile(r"(arxiv-)?(\d{4}\.\d{4,5}|[a-z-]*\d{7})(v\d+)?")
_Reader = TypeVar("_Reader")


def _plain(path: Path) -> Path:
    """A file's name in lower case, without the suffix of its compression."""
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in COMPRESSIONS else name


def is_prose(kind: str) -> bool:
    """Whether a file of this format is one text or paper, whose name is a title."""
    return kind == "text" or kind in _PAPERS


def _format_of(path: Path, own: Mapping[str, _Reader]) -> tuple[str, _Reader | None]:
    """The format, or "", and the user's reader for it. What such a reader takes counts as text."""
    plain = _plain(path)
    if plain.suffix in own:
        return "text", own[plain.suffix]
    is_from_arxiv = _ARXIV_ID.fullmatch(plain.name) or (path.suffix == ".gz" and not plain.suffix)
    return _FORMATS.get(plain.suffix, "archive" if is_from_arxiv else ""), None
