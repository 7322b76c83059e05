"""From files, folders and globs to a list of input files, each with its format, fallback domain and split."""

import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from nexa_ds.arguments import split_url
from nexa_ds.config.nexa_section import UNLABELLED
from nexa_ds.errors import InputError
from nexa_ds.ingest.inputs.domains import Input, with_domains
from nexa_ds.ingest.inputs.folders import (
    BENCHMARK,
    attach_latex_parts,
    benchmark_notices,
    not_data,
    walk_folder,
    without_benchmarks,
)
from nexa_ds.ingest.inputs.splits import GivenSplit, given_splits, unmatched_test_notices
from nexa_ds.ingest.inputs.studies import is_general_text, is_study
from nexa_ds.ingest.source import COMPRESSIONS, FORMATS, Reader, Source, domain_label, format_of
from nexa_ds.privacy import without_credentials


@dataclass
class _Listing:
    """Every file of the inputs: a source, or left out with a reason. A LaTeX document's parts are with their source."""

    sources: list[Source] = field(default_factory=list)
    left_out: list[tuple[Path, str]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    tests: list[Source] = field(default_factory=list)  # the test split's files, which are also in `left_out`


def find_sources(
    inputs: Sequence[str],
    notify: Callable[[str], None],
    readers: Mapping[str, Reader] | None = None,
    every_split: bool = False,
) -> list[Source]:
    """List the input files in the order given, each once. Folders and globs expand in sorted order."""
    listing = list_inputs(inputs, readers, every_split=every_split)
    if listing.left_out:
        path, reason = listing.left_out[0]
        notify(f"Left out {len(listing.left_out)} file(s), such as {path}: {reason}.")
    return listing.sources


def list_inputs(
    inputs: Sequence[str],
    readers: Mapping[str, Reader] | None = None,
    domain_from: str | None = None,
    may_be_empty: bool = False,
    every_split: bool = False,
    is_beside_data: bool = False,
) -> _Listing:
    """`every_split` lists benchmarks and test splits like any file. `is_beside_data` is an archive's, for its files."""
    own, listing = _by_suffix(readers or {}), _Listing()
    found: dict[Path, Source] = {}
    unnamed, benchmarks = [], []
    for name, given in map(split_domain_name, inputs):
        sources, left_out = _expand(given, own)
        if not sources and not may_be_empty:
            such = f" It has {left_out[0][0].name}, but {left_out[0][1]}." if left_out else ""
            raise InputError(f"{given} holds no corpus file.{such} {_known(own)}")
        listing.left_out += left_out
        if not every_split:
            sources, strays = without_benchmarks(sources, is_beside_data)
            benchmarks += strays
        if not name:
            unnamed.append(Input(Path(given).expanduser(), sources))
        for source in sources:
            first = found.get(file := source.path.resolve())
            if not first or (name and (not first.is_labelled or _depth(source) > _depth(first))):
                domain = UNLABELLED if name and is_general_text(file) else name
                found[file] = replace(source, domain=domain, is_labelled=bool(name))
    sources, attached = attach_latex_parts(list(found.values()))
    explained = {path for source in sources for path in map(Path.resolve, (source.path, *source.parts))}
    omitted = [*listing.left_out, *attached, *((path, BENCHMARK) for path in benchmarks)]
    listing.left_out = [one for one in dict.fromkeys(omitted) if one[0].resolve() not in explained]
    splits = [GivenSplit("", one.path) for one in sources] if every_split else given_splits(sources)
    sources = [replace(one, split=given.split) for one, given in zip(sources, splits, strict=True)]
    wholes = {one.path: given.whole for one, given in zip(sources, splits, strict=True)}
    sources, listing.notices = with_domains(sources, wholes, unnamed, domain_from)
    listing.tests = [one for one in sources if one.split == "test"]
    listing.sources = [one for one in sources if one.split != "test"]
    listing.sources.sort(key=lambda source: source.split != "validation")  # so that it keeps what both splits hold
    listing.left_out += [(one.path, "it is the test split, which is never trained on") for one in listing.tests]
    if listing.sources and not every_split:
        notices = (*benchmark_notices(listing.left_out), *unmatched_test_notices(listing.sources))
        listing.sources[0] = replace(listing.sources[0], notices=notices)
    return listing


def _depth(source: Source) -> int:
    """Of two inputs that hold a file, the inner one labels it."""
    return len((source.root or source.path).resolve().parts)


def _by_suffix(readers: Mapping[str, Reader]) -> dict[str, Reader]:
    if not isinstance(readers, Mapping) or not all(
        re.fullmatch(r"\.?[^.*/]+", str(suffix)) and callable(read) for suffix, read in readers.items()
    ):
        raise InputError(
            f'readers is {readers!r:.80}. Pass functions by a file\'s last suffix, as {{".sdf": read_sdf}}.'
        )
    return {"." + suffix.lower().lstrip("."): read for suffix, read in readers.items()}


def split_domain_name(given: str) -> tuple[str, str]:
    """Split NAME=PATH, unless the whole is a path, as the folder year=2020 is."""
    name, _, path = given.partition("=")
    is_named = domain_label(name) and path and "/" not in name and not _matches(Path(given).expanduser())
    return (domain_label(name), path) if is_named else ("", given)


def studies_among(inputs: Sequence[str]) -> list[Path]:
    folders = (Path(split_domain_name(given)[1]).expanduser() for given in inputs)
    return [study for folder in folders for study in _matches(folder) if is_study(study)]


def _known(own: Mapping[str, Reader]) -> str:
    return f"Nexa reads {' '.join(FORMATS | dict.fromkeys(own))}, each also as {' '.join(COMPRESSIONS)}."


def _expand(given: str, own: Mapping[str, Reader]) -> tuple[list[Source], list[tuple[Path, str]]]:
    """One input's sources, as yet without domains, and its other files with the reason for each."""
    if split_url(given)[1]:
        raise InputError(f"{without_credentials(given)} is a URL, which only `prepare` and --data take. Download it.")
    path = Path(given).expanduser()
    if path.is_file():
        kind, reader = format_of(path, own)
        if not kind:
            raise InputError(f"{path}: the name does not tell its format. {_known(own)} Rename or convert it.")
        return [Source(path, kind, "", reader)], []
    if not (matches := _matches(path)):
        raise InputError(f"{given}: no such file or folder, and no file matches it as a pattern. Check the path.")
    root = path if path.exists() else Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
    sources, left_out = [], list[tuple[Path, str]]()
    files = [file for match in matches for file in (walk_folder(match, left_out) if match.is_dir() else [match])]
    for file, reason in zip(files, not_data(files), strict=True):
        kind, reader = format_of(file, own)
        if reason or not kind:
            left_out.append((file, reason or "Nexa has no reader for its type"))
        else:
            sources.append(Source(file, kind, "", reader, root=root, is_optional=kind == "workbook"))
    return sources, left_out


def _matches(path: Path) -> list[Path]:
    if os.path.exists(path):
        return [path]
    return [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]


def input_files(given: str) -> list[Path]:
    matches = _matches(Path(split_domain_name(given)[1]).expanduser())
    return [file for match in matches for file in (walk_folder(match, []) if match.is_dir() else [match])]


def all_files(inputs: Sequence[str]) -> set[Path]:
    """Every file that the inputs name, whether or not a reader takes it."""
    return {file.resolve() for given in inputs for file in input_files(given) if file.is_file()}
