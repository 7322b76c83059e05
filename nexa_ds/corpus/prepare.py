"""`nexa prepare`: read, tokenize, drop repeats, split and publish."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from nexa_ds.corpus.batches import _batches, _Rules, _write
from nexa_ds.corpus.checksums import _write_checksums
from nexa_ds.corpus.code_identity import _describe_code
from nexa_ds.corpus.destination import _check_is_free, _database_errors, _discard_if_swapped
from nexa_ds.corpus.documents import Reading
from nexa_ds.corpus.encoding import Encoded, Encoder, token_dtype
from nexa_ds.corpus.entries import _EntryReader
from nexa_ds.corpus.fields import Document
from nexa_ds.corpus.filters import _Screen, _Screening
from nexa_ds.corpus.manifest import _tokenizer_sums
from nexa_ds.corpus.matching import _RECORD, _encoding_fingerprint
from nexa_ds.corpus.sources import Source, _all_files, _list_inputs, _Reader
from nexa_ds.corpus.store import FORMAT_VERSION, Shard
from nexa_ds.corpus.tokenizer import Tokenizer, load_tokenizer, train_tokenizer
from nexa_ds.corpus.workers import _in_order
from nexa_ds.corpus.writer import SPLITS, ShardWriter, _is_intact
from nexa_ds.errors import InputError
from nexa_ds.files import exclusive, is_vacant, publish, write_json

_SAMPLE_CHARS = 2**27
_COMMIT_SECONDS = 2.0
_LISTED_FIELDS = 100
Notify = Callable[[str], None]


@dataclass(frozen=True)
class Options:
    """Everything that decides a corpus's content, besides its inputs."""

    reading: Reading = Reading()
    tokenizer: str | None = None
    vocab_size: int = 32_768
    validation_fraction: float = 0.02
    part: int = 0
    parts: int = 1
    domain_from: str | None = None
    drop_near_duplicates: bool = False
    decontaminate: tuple[str, ...] = ()


def describe_job(sources: Sequence[Source], options: Options) -> str:
    """Hash the input files' sizes and times, the options and any readers, to tell whether earlier work still holds."""
    benchmarks = sorted(_all_files(options.decontaminate))
    files = list(map(_stamp, [*(path for one in sources for path in (one.path, *one.parts)), *benchmarks]))
    labels = [(one.domain, one.is_labelled, one.split) for one in sources]
    # Allowing skips changes nothing before the record that stopped the job.
    settings = asdict(replace(options, reading=replace(options.reading, skip_broken=False)))
    readers = [_describe_code(reader) for reader in dict.fromkeys(one.reader for one in sources if one.reader)]
    return hashlib.sha256(json.dumps([files, labels, settings, *readers]).encode()).hexdigest()


def _stamp(path: Path) -> tuple[str, int, int]:
    return str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns


def prepare(
    inputs: Sequence[str],
    out: Path,
    options: Options = Options(),
    *,
    workers: int | None = None,
    overwrite: bool = False,
    notify: Notify = print,
    progress: Callable[[int, int], None] = lambda done, total: None,
    readers: Mapping[str, _Reader] | None = None,
    _only: Collection[Path] | None = None,
) -> dict[str, Any]:
    """Write a corpus to `out` and return its manifest. Work goes on in `out.partial` until it is whole."""
    out, workers = out.resolve(), workers or len(os.sched_getaffinity(0))
    _check_is_free(out, overwrite)
    if options.drop_near_duplicates and options.parts > 1:
        raise InputError(
            "--drop-near-duplicates cannot work with --part, since no part sees the others' documents. Leave out one."
        )
    listing = _list_inputs(inputs, readers, options.domain_from)
    sources = [one for one in listing.sources if _only is None or one.path in _only]
    screen = _Screen(options.drop_near_duplicates, options.decontaminate, notify)
    reader = _EntryReader(options.reading, readers or {})
    draft = out.with_name(out.name + ".partial")
    with exclusive(draft, patience_seconds=1), _database_errors(draft):
        if not is_vacant(out) and not overwrite:  # another job has finished meanwhile
            shutil.rmtree(draft)
            _check_is_free(out, overwrite)
        _discard_if_swapped(draft)
        job = {"job": _shared_job(sources, options)} if options.parts > 1 else {}
        tokenizer = _begin(
            draft, describe_job(sources, options), options, notify, lambda: _sample(sources, reader, workers)
        )
        by_file = options.parts > 1 and len(sources) >= options.parts
        if by_file:
            sources = sources[options.part :: options.parts]
        total_bytes = sum(source.path.stat().st_size for source in sources)
        with closing(ShardWriter(draft, token_dtype(tokenizer))) as writer:
            if writer.place != (0, 0):
                notify(f"Resuming after record {writer.place[1]:,} of file {writer.place[0] + 1}.")
            else:
                writer._ledger.add((str(path), "left out", reason, "", 0) for path, reason in listing.left_out)
            part, parts = (0, 1) if by_file else (options.part, options.parts)
            entries = replace(reader, template=tokenizer._chat).each(sources[writer.place[0] :], workers)
            batches = _batches(sources, entries, writer.place, _Rules(options.validation_fraction, part, parts), notify)
            work, committed = partial(_encode_and_screen, Encoder(tokenizer), screen), time.monotonic()
            with closing(entries):
                for results, batch in _in_order(batches, work, workers):
                    _write(batch, results, writer)
                    if time.monotonic() - committed > _COMMIT_SECONDS or batch.place[0] == len(sources):
                        writer.commit(batch.place)
                        committed = time.monotonic()
                    progress(batch.bytes_read, total_bytes)
            # Another part may hold a copy of a document, so among files only the content may decide its split.
            writer.fill_empty_splits(validate=options.validation_fraction > 0 and not by_file)
            manifest = _manifest(writer, tokenizer, options)
            manifest.update(job)
            if not manifest["documents"] and options.parts == 1:
                problem = _why_nothing(writer._ledger.files())
                shutil.rmtree(draft)
                raise InputError(f"No document with any text was found in {', '.join(inputs)}. {problem}")
            writer._ledger.write(draft)
        for shard in (entry[split] for entry in manifest["domains"].values() for split in SPLITS):
            shard |= {"identity": Shard(draft, shard, manifest["dtype"])._identity} if shard["tokens"] else {}
        write_json(draft / "manifest.json", manifest)
        _write_checksums(draft)
        publish(draft, out)
    for name in ("progress.sqlite", "progress.sqlite-journal", "job.json", ".lock"):
        (out / name).unlink(missing_ok=True)
    for notice in listing.notices if {one.domain for one in sources} & set(manifest["dropped"]) else ():
        notify(notice)
    return manifest


def _shared_job(sources: Sequence[Source], options: Options) -> str:
    """What the parts of one corpus have in common, wherever each was prepared."""
    files = [(one.path.name, one.path.stat().st_size, one.domain) for one in sources]
    return hashlib.sha256(
        json.dumps([files, options.validation_fraction, asdict(options.reading.fields)]).encode()
    ).hexdigest()[:16]


def _begin(
    draft: Path, job: str, options: Options, notify: Notify, sample: Callable[[], tuple[list[str], bool]]
) -> Tokenizer:
    """Load or train the tokenizer. An interrupted attempt's work is kept only if it was the same job."""
    note = draft / "job.json"
    with suppress(FileNotFoundError, ValueError, InputError):
        if json.loads(note.read_bytes()) == [job, *_tokenizer_sums(draft)]:
            if _is_intact(draft):
                return load_tokenizer(draft)
            notify(f"The work in {draft} is damaged or had barely begun, so it starts again.")
    leftovers = [path for path in draft.iterdir() if path.name != ".lock"]
    if leftovers and not note.exists():
        raise InputError(f"{draft} is in the way of the work in progress. Move it, or choose another --out.")
    write_json(note, None)
    for path in leftovers:
        if path != note:
            path.unlink()
    try:
        if options.tokenizer:
            tokenizer = load_tokenizer(options.tokenizer)
            probe = "The  Schrödinger equation:\n\tH ψ = E ψ"
            if tokenizer.decode(tokenizer.encode(probe)) != probe:
                notify(f"{options.tokenizer} changes letters or spacing, so decoding will not give the exact text.")
        else:
            texts, residues = sample()
            tokenizer = train_tokenizer(texts, options.vocab_size, residues)
    except InputError:
        shutil.rmtree(draft)
        raise
    tokenizer.save(draft)
    write_json(note, [job, *_tokenizer_sums(draft)])
    return tokenizer


def _sample(sources: list[Source], reader: _EntryReader, workers: int) -> tuple[list[str], bool]:
    """The start of every file, so that all domains count and all parts get one tokenizer; and if it has residues."""
    sampled = sources[:: max(1, len(sources) // 20_000)]
    texts, residues = [], False
    with closing(reader.each(sampled, workers)) as each:
        for entries in each:
            room = _SAMPLE_CHARS // len(sampled)
            for document in (entry.document for entry in entries if entry.document):
                residues |= document.residues
                if not document.residues:
                    texts.append(document.text[:room])
                if (room := room - len(document.text)) <= 0:
                    break
    return texts, residues


def _encode_and_screen(
    encoder: Encoder, screen: _Screen, documents: list[Document]
) -> list[tuple[Encoded, _Screening]]:
    return list(zip(encoder.encode(documents), map(screen, documents), strict=True))


def _why_nothing(files: Iterator[dict[str, Any]]) -> str:
    """Name the first few files that Nexa tried to read, with what became of each."""
    tried = islice((one for one in files if one["status"] in ("read", "unusable", "damaged")), 5)
    causes = [
        f"{one['file']}: {one.get('reason') or ', '.join(f'{count:,} {why}' for why, count in one['dropped'].items())}."
        for one in tried
    ]
    return " ".join(causes) + " Check --text-field." * any(cause.endswith("empty.") for cause in causes)


def _manifest(writer: ShardWriter, tokenizer: Tokenizer, options: Options) -> dict[str, Any]:
    def totals(entries: list[dict[str, Any]]) -> dict[str, int]:
        return {key: sum(entry[key] for entry in entries) for key in ("documents", "tokens")}

    entries = sorted(writer.domains.items())
    domains = {name: totals([entry[split] for split in SPLITS]) | entry for name, entry in entries}
    return {
        "format_version": FORMAT_VERSION,
        "checksums": True,
        **totals(list(domains.values())),
        "fingerprint": writer.fingerprint,
        "tokenizer_fingerprint": tokenizer.fingerprint,
        _RECORD: _encoding_fingerprint(tokenizer),
        "vocab_size": tokenizer.size,
        "end_id": tokenizer.end_id,
        "dtype": token_dtype(tokenizer),
        "part": options.part,
        "parts": options.parts,
        "dialogues": bool(writer._marked["dialogues"]),
        "unused_fields": writer._ledger.texts("field")[:_LISTED_FIELDS],
        "filters": {"near_duplicates": options.drop_near_duplicates, "benchmarks": list(options.decontaminate)},
        "domains": {name: entry for name, entry in domains.items() if entry["documents"]},
        "dropped": {name: entry.pop("dropped") for name, entry in domains.items()},
    }
