"""Resolve `--data` to prepared corpora. Raw files are prepared once, and a run keeps what it has prepared."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nexa_ds.corpus.manifest import encoding_difference, read_corpus_manifest
from nexa_ds.corpus.store import SPLITS, Corpus, corpus_parts, is_corpus
from nexa_ds.errors import InputError
from nexa_ds.ingest.builtin import builtin_file
from nexa_ds.ingest.fields import as_settings
from nexa_ds.ingest.inputs.listing import all_files, find_sources, input_files, list_inputs, studies_among
from nexa_ds.ingest.prepare import Options, describe_job, prepare
from nexa_ds.ingest.remote.mirror import content_id, mirrored, with_urls
from nexa_ds.ingest.report import read_inputs
from nexa_ds.ingest.source import Source, uncompressed_name
from nexa_ds.keys import key64
from nexa_ds.storage.files import write_json
from nexa_ds.storage.locks import exclusive
from nexa_ds.storage.scratch import scratch_folder
from nexa_ds.terminal import printable, say
from nexa_ds.tokenizer.tokenizer import Tokenizer

SOURCES = "sources.json"  # in a corpus that a run made: every file that it was given, also those left out
_RELEASED_SUFFIXES = (
    ".jsonl .ndjson .json .parquet .pq .arrow .feather .ipc .csv .tsv .txt .text .md .markdown .tex .latex .rst "
    ".fasta .fa .faa .fna .fas .ffn"
).split()
_RELEASED_NOT_DATA = re.compile(r"(?i)(readme|licen[sc]e|dataset_info|dataset_dict|state)\.\w+")
_RELEASED_OPTIONS = ("reading", "tokenizer", "vocab_size", "validation_fraction", "part", "parts")


def locate_corpus(
    data: Sequence[str],
    home: Path,
    options: Options,
    notify: Callable[[str], None],
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Path]:
    """Return the prepared corpora for `data`. Raw files, or by default the built-in corpus, are cached in `home`."""
    prepared = [bool(corpus_parts(Path(given))) for given in data]
    if data and all(prepared):
        return [Path(given) for given in data]
    if any(prepared):
        raise InputError("--data mixes prepared corpora with raw files. Run `nexa prepare` on the raw files first.")
    with mirrored(data or [str(builtin_file())]) as inputs:
        sources, name = find_sources(inputs, lambda message: None), "" if data else "the built-in corpus"
        return [_prepared_in(home, inputs, sources, options, notify, progress, name)]


def passing_notice(message: str) -> None:
    """Print a notice about a corpus that lasts only for this command, without its place."""
    say(re.sub(r"^(Preparing .*) into \S.*$| `nexa inspect .*", r"\1", message))


def check_tokenizer(paths: Sequence[Path], tokenizer: Tokenizer, owner: object, is_new_model: bool = False) -> None:
    """Raise unless the corpora were encoded as the model `owner` reads."""
    for path in paths:
        for part in corpus_parts(path):
            if difference := encoding_difference(part, read_corpus_manifest(part), tokenizer, is_new_model):
                raise InputError(
                    f"The corpus {path} has another {difference} than {owner}, and a model keeps its own. Give --data "
                    f"the raw files, or prepare them again: nexa prepare FILES --out NEW --tokenizer {owner}"
                )


def _prepared_in(
    home: Path,
    inputs: Sequence[str],
    sources: Sequence[Source],
    options: Options,
    notify: Callable[[str], None],
    progress: Callable[[int, int], None],
    name: str = "",
) -> Path:
    """Prepare `sources`, which are some or all of the files of `inputs`, unless `home` has them already."""
    out = home / describe_job(sources, options)[:16]
    with exclusive(home, patience_seconds=math.inf):
        if not is_corpus(out):
            notify(f"Preparing {name or with_urls(', '.join(inputs))} into {out}")
            only = {one.path for one in sources}
            manifest = prepare(inputs, out, options, notify=notify, progress=progress, only=only)
            if omitted := [row for row in read_inputs([out]) if row["status"] not in ("read", "part")]:
                first = min(omitted, key=lambda row: row["status"] == "left out")
                example = printable(f"{first['file']}: {first['reason']}")
                notify(f"Left out {len(omitted):,} file(s), such as {example}. `nexa inspect {out}` names the rest.")
            if manifest["unused_fields"] and not name and len(studies_among(inputs)) < len(inputs):
                notify(printable(f"Fields that are not used: {', '.join(manifest['unused_fields'])}."))
    return out


def note_sources(corpus: Path, files: Iterable[Path]) -> None:
    """Record which files a run's own corpus was made from, unless that is known."""
    if not (corpus / SOURCES).exists():
        rows = [[with_urls(str(file)), *_size_and_time(file), content_id(file)] for file in sorted(files)]
        write_json(corpus / SOURCES, rows)


def extended_corpus(
    data: Sequence[str],
    kept: Sequence[Path],
    home: Path,
    options: Options,
    notify: Callable[[str], None],
    progress: Callable[[int, int], None],
) -> list[Path]:
    """Resolve `--data` for a run that has begun. Of its `kept` corpora, one whose files are unchanged is used as it is.

    Only the other raw files are prepared, into `home`, with the run's tokenizer, which `options` names.
    """
    paths = [Path(given) for given in data if corpus_parts(Path(given))]
    raw = [given for given in data if not corpus_parts(Path(given))]
    if not raw:
        return paths
    files = {given: all_files([given]) for given in raw}
    for given in raw:
        if not files[given]:
            raise InputError(f"{given}: no such file or folder. Check the path, or leave out --data to keep the run's.")
    unclaimed = {file for own in files.values() for file in own}
    for corpus in kept:
        for earlier in filter(None, (raw, raw[:-1])):
            if not (corpus / SOURCES).exists() and _is_made_from(corpus, earlier, options):
                note_sources(corpus, all_files(earlier))
        if own := _unchanged_files(corpus, unclaimed):
            paths.append(corpus)
            unclaimed -= own
    # Domains are named as if the inputs with new files had been given alone.
    inputs = [given for given in raw if files[given] & unclaimed]
    sources = list_inputs(inputs).sources
    if sources := [source for source in sources if source.path.resolve() in unclaimed]:
        paths.append(_prepared_in(home, inputs, sources, options, notify, progress))
        note_sources(paths[-1], unclaimed)
    elif unclaimed:
        notify(f"Left out {len(unclaimed)} new file(s) that are not corpus data, such as {min(unclaimed).name}.")
    return paths


def _is_made_from(corpus: Path, inputs: Sequence[str], options: Options) -> bool:
    """For a corpus without a record. Its name tells or, if the files have moved, its documents do."""
    if corpus.name in _job_names(inputs, options):
        return True
    with suppress(InputError), scratch_folder() as scratch:
        prepare(inputs, scratch / "corpus", replace(options, validation_fraction=0), notify=lambda message: None)
        return _documents_in(corpus) == _documents_in(scratch / "corpus")
    return False


def _documents_in(path: Path) -> set[int]:
    corpus = Corpus([path])
    return {key64(tokens.tobytes()) for split in SPLITS for _, tokens in corpus.documents(split)}


def _job_names(inputs: Sequence[str], options: Options) -> list[str]:
    """The folder names that a run would have given a corpus of these files: with its own tokenizer, or a source's."""
    sources = list_inputs(inputs, may_be_empty=True).sources
    choices = replace(options, tokenizer=None), options
    return [name[:16] for one in choices for name in (describe_job(sources, one), _released_job(inputs, one))]


def _released_job(inputs: Sequence[str], options: Options) -> str:
    """`describe_job` as it named the corpora that have no sources.json, over the files that were read then."""
    files = (
        file.resolve()
        for given in inputs
        for file in input_files(given)
        if uncompressed_name(file).suffix in _RELEASED_SUFFIXES
        and (file == Path(given) or not _RELEASED_NOT_DATA.fullmatch(file.name))
    )
    stamps = [(str(file), *_size_and_time(file)) for file in dict.fromkeys(files)]
    settings = {key: value for key, value in as_settings(options).items() if key in _RELEASED_OPTIONS}
    return hashlib.sha256(json.dumps([stamps, settings]).encode()).hexdigest()


def _unchanged_files(corpus: Path, files: set[Path]) -> set[Path]:
    """Those of `files` that the corpus was made from, if all are there. A file may have been moved or touched."""
    with suppress(OSError, ValueError):
        found, wanted = set(), []
        for name, size, modified, digest in json.loads((corpus / SOURCES).read_bytes()):
            if Path(name) in files and _size_and_time(Path(name)) == [size, modified]:
                found.add(Path(name))
            else:
                wanted.append((size, digest))
        sizes = {size for size, _ in wanted}
        by_content: dict[str, list[Path]] = {}
        for file in sorted(files - found):
            if file.stat().st_size in sizes:
                by_content.setdefault(content_id(file), []).append(file)
        for _, digest in wanted:
            if not by_content.get(digest):
                return set()
            found.add(by_content[digest].pop())
        return found
    return set()


def _size_and_time(file: Path) -> list[int]:
    return [file.stat().st_size, file.stat().st_mtime_ns]
