"""An input file, and what its name tells: its format, a domain's name, a split's and a shard's number."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nexa_ds.config.nexa_section import domain_name

COMPRESSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_SUFFIXES = {
    "pdf": ".pdf",
    "xml": ".xml .nxml .jats",
    "latex": ".tex .latex .ltx",
    "html": ".html .htm .xhtml",
    "notebook": ".ipynb",
    "word": ".docx .docm",
    "citations": ".ris .bib .bibtex .nbib .ciw",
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
FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
PAPERS = ("pdf", "xml", "latex", "html", "notebook", "word")
_ARXIV_ID = re.compile(r"(arxiv-)?(\d{4}\.\d{4,5}|[a-z-]*\d{7})(v\d+)?")
Reader = Callable[[Path], Iterable[Any]]
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
SHARD_NUMBER = re.compile(r"((^|[-_. ])(part|shard|chunk)?[-_]?\d+(-of-\d+(-[0-9a-f]+)?)?)+$")


def uncompressed_name(path: Path) -> Path:
    """A file's name in lower case, without the suffix of its compression."""
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in COMPRESSIONS else name


def is_prose(kind: str) -> bool:
    """Whether a file of this format is a text, a paper or a list of abstracts, whose name is a title."""
    return kind in ("text", "citations") or kind in PAPERS


def format_of(path: Path, own: Mapping[str, Reader]) -> tuple[str, Reader | None]:
    """The format, or "", and the user's reader for it. What such a reader takes counts as text."""
    plain = uncompressed_name(path)
    if plain.suffix in own:
        return "text", own[plain.suffix]
    if plain.suffix == ".doc":  # not in FORMATS, since its reader only gives the remedy
        return "word", None
    is_from_arxiv = _ARXIV_ID.fullmatch(plain.name) or (path.suffix == ".gz" and not plain.suffix)
    return FORMATS.get(plain.suffix, "archive" if is_from_arxiv else ""), None


@dataclass(frozen=True)
class Source:
    """An input file. `domain` is for records that name none, and `reader` is the user's own for its suffix."""

    path: Path
    format: str
    domain: str
    reader: Reader | None = None
    is_labelled: bool = False  # by the user, so that `domain` holds for every record
    split: str = ""  # train, validation or test, if its data set comes with splits
    root: Path | None = None  # the folder that was given, which no reader leaves
    parts: tuple[Path, ...] = ()  # the files that a LaTeX document inputs
    is_optional: bool = False  # perhaps not meant as data, so left out if nothing in it is understood
    inner_domains: str = ""  # for an archive: "file", "folder" or "subfolder" if its members have their own
    is_beside_data: bool = False  # for an archive: it was found in a folder that holds other data
    notices: tuple[tuple[Path, str], ...] = ()  # about files of its listing, to be printed when it is read


def domain_label(text: str) -> str:
    return domain_name(unicodedata.normalize("NFC", text))


def own_name(path: Path) -> str:
    """A file's name in lower case, without its suffixes and its shard's number."""
    return SHARD_NUMBER.sub("", uncompressed_name(path).stem)
