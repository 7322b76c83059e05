"""Which files of a folder are data, and which only go with it: licences, caches, a LaTeX document's parts."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from nexa_ds.errors import InputError
from nexa_ds.ingest.inputs.splits import given_splits, split_name
from nexa_ds.ingest.inputs.studies import RECORD, TRAINED_FILES, check_finished, is_study
from nexa_ds.ingest.papers.latex_files import LatexProject, figure_stems, is_main
from nexa_ds.ingest.questions import is_benchmark
from nexa_ds.ingest.source import Source, uncompressed_name
from nexa_ds.storage.pages import is_own_page

_ABOUT_THE_DATA = re.compile(
    r"(?i:(00)?(readme|licen[sc]e|dataset_infos?|dataset_dict|state)\.\w+|.*\.licen[sc]e(\.\w+)?)"
    r"|(SOURCES|CHANGELOG|CONTRIBUTING|COPYING|NOTICE)\.(md|txt|rst)"
)
BENCHMARK = (
    "it is a benchmark of multiple-choice questions, and a model that trains on it cannot be scored on it. "
    "To train on it, name the file itself as an input (unpacked, if it is in an archive)"
)


def walk_folder(root: Path, left_out: list[tuple[Path, str]]) -> list[Path]:
    """A folder's files in sorted order. What is hidden or Nexa's own goes to `left_out`. No folder is entered twice."""
    if is_study(root):
        check_finished(root)
        return [root / name for name in TRAINED_FILES]
    found, seen = [], set()
    for folder, folders, names in os.walk(root, followlinks=True, onerror=_raise):
        is_nexas = {"manifest.json", "tokenizer.json"} <= set(names) or {
            ".lock",
            "model.safetensors",
            "study.jsonl",
            RECORD,
        } & set(names)
        if is_nexas or (real := os.path.realpath(folder)) in seen:
            left_out += [(Path(folder), "it is a corpus, a run, a model or a study")] if is_nexas else []
            folders.clear()
            continue
        seen.add(real)
        hidden = {name for name in (*folders, *names) if name.startswith((".", "__MACOSX"))}
        left_out += [(Path(folder, name), "it is hidden") for name in sorted(hidden)]
        folders[:] = sorted(set(folders) - hidden)
        found += [Path(folder, name) for name in names if name not in hidden]
    return sorted(found)


def _raise(error: OSError) -> None:
    raise error


def not_data(files: Sequence[Path]) -> Iterator[str]:
    """For each file that was found rather than named, why it is not to be read, or ""."""

    @cache
    def saved_files(folder: Path) -> set[str] | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return {entry["filename"] for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]}
        return None

    for file in files:
        if _ABOUT_THE_DATA.fullmatch(file.name) or file.parent.name.lower() in ("licenses", "licences"):
            yield "it describes the data, as a README or a licence does"
        elif file.suffix in (".json", ".jsonl") and file.name not in TRAINED_FILES and is_study(file.parent):
            yield "it is a part of a study that is never trained on"
        elif file.name.startswith("~$"):
            yield "it is Office's lock on an open file"
        elif not os.path.isfile(file):
            yield "it is a link to nothing, or not a plain file"
        elif file.suffix in (".html", ".htm") and os.access(file, os.R_OK) and is_own_page(file):
            yield "it is empty, or a page that Nexa wrote"
        elif file.suffix == ".arrow" and (saved := saved_files(file.parent)) is not None and file.name not in saved:
            yield "state.json does not list it"
        else:
            yield ""


def attach_latex_parts(sources: list[Source]) -> tuple[list[Source], list[tuple[Path, str]]]:
    """Give each LaTeX document the files that it inputs, and leave out its figures, drafts, .bib and PDF."""
    projects, figures = {}, {}
    for source in sources:
        if source.format == "latex":
            project = projects[source.path] = LatexProject(source.path, source.root or source.path.parent)
            with suppress(InputError):  # reported when it is read
                if is_main(text := project.source()):
                    figures[source.path] = figure_stems(text)
    if not projects:
        return sources, []
    parts = {part for path, project in projects.items() for part in project.inputs}
    parts -= {path.resolve() for path in figures}
    parts -= {path.resolve() for path, project in projects.items() if path.resolve() in project.inputs}
    mains: dict[Path, list[Path]] = {}
    for path in figures:
        mains.setdefault(path.parent, []).append(path)
    kept, left_out = [], []
    for source in sources:
        path = source.path
        if path.resolve() in parts:
            continue
        near = next((mains[folder] for folder in path.parents if folder in mains), []) if source.root else []
        reason = ""
        if near and source.format == "pdf":
            reason = _pdf_attachment(path, [(main, figures[main]) for main in near])
        elif near and source.format == "citations" and uncompressed_name(path).suffix == ".bib":
            reason = f"it is a bibliography beside {near[0].name}. To train on its abstracts, name it as an input"
        elif len(near) == 1 and source.format == "latex" and path not in figures and _is_in_parts(projects[near[0]]):
            reason = f"{near[0].name} does not input it"
        if reason:
            left_out.append((path, reason))
        else:
            own = _parts_as_given(projects[path]) if path in projects else ()
            is_aside = bool(near) and path.suffix.lower() in (".json", ".csv", ".tsv")
            kept.append(replace(source, parts=own, is_optional=source.is_optional or is_aside))
    return kept, left_out


def _parts_as_given(project: LatexProject) -> tuple[Path, ...]:
    return tuple(project.root / part.relative_to(project.root.resolve()) for part in dict.fromkeys(project.inputs))


def _is_in_parts(project: LatexProject) -> bool:
    return any(part.suffix == ".tex" for part in project.inputs)


def _pdf_attachment(path: Path, mains: list[tuple[Path, set[str]]]) -> str:
    from nexa_ds.ingest.papers.pdf import is_figure, is_made_by_tex

    for main, figures in mains:
        if path.stem in figures:
            return f"it is a figure of {main.name}"
        if path == main.with_suffix(".pdf") and is_made_by_tex(path):
            return f"it is compiled from {main.name}, which is read"
    return "it is a figure beside a LaTeX document" if is_figure(path) else ""


def without_benchmarks(sources: list[Source], is_beside_data: bool) -> tuple[list[Source], list[Path]]:
    """Part one input's sources into data and benchmarks. A named file is data, and so is a folder of only questions.

    `is_beside_data` says that the input is an archive's content, and that other data lies beside the archive.
    """
    if len(sources) < 2 and not is_beside_data:
        return sources, []
    benchmarks = dict.fromkeys(
        source.path
        for source, given in zip(sources, given_splits(sources), strict=True)
        if not given.split and split_name(source).split != "train" and is_benchmark(source)
    )
    data = [source for source in sources if source.path not in benchmarks]
    if not data and not is_beside_data:
        return sources, []
    if is_beside_data or any(source.format != "archive" for source in data):
        data = [replace(one, is_beside_data=True) if _may_hold_benchmarks(one) else one for one in data]
    return data, list(benchmarks)


def benchmark_notices(left_out: list[tuple[Path, str]]) -> list[tuple[Path, str]]:
    return [(path, f"Left out {path}: {reason}.") for path, reason in left_out if reason == BENCHMARK]


def _may_hold_benchmarks(source: Source) -> bool:
    return source.format == "archive" and split_name(source).split != "train"
