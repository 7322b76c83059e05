"""`nexa prepare`: read, tokenize, drop repeats, split and publish."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from nexa_ds.corpus.checksums import write_checksums
from nexa_ds.corpus.manifest import FORMAT_VERSION, TOKENIZER_FILES, ShardEntry, encoding_fingerprint, tokenizer_sums
from nexa_ds.corpus.sketches import sketch
from nexa_ds.corpus.store import SPLITS, Shard
from nexa_ds.errors import InputError
from nexa_ds.ingest.batches import PartRules, Processed, gather_batches, write_batch
from nexa_ds.ingest.documents import Reading
from nexa_ds.ingest.draft import ShardWriter, is_intact
from nexa_ds.ingest.entries import EntryReader
from nexa_ds.ingest.fields import as_settings
from nexa_ds.ingest.filters import Screen
from nexa_ds.ingest.inputs.listing import all_files, list_inputs
from nexa_ds.ingest.job import check_is_free, database_errors, describe_code
from nexa_ds.ingest.questions import question_ids
from nexa_ds.ingest.remote.mirror import check_unchanged, with_urls
from nexa_ds.ingest.settling import reconcile, settle
from nexa_ds.ingest.source import Reader, Source
from nexa_ds.ingest.workers import in_order
from nexa_ds.storage.files import is_vacant, link_or_copy, publish, write_json
from nexa_ds.storage.locks import exclusive
from nexa_ds.storage.permissions import protect_draft
from nexa_ds.tokenizer.encoding import Document, Encoder, token_dtype
from nexa_ds.tokenizer.tokenizer import Tokenizer, load_tokenizer, train_tokenizer

_SAMPLE_CHARS = 2**27
_COMMIT_SECONDS = 2.0
_LISTED_FIELDS = 100
_DRAFT_VERSION = 2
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
    benchmarks: tuple[str, ...] = ()  # files to leave out, if they are among the inputs


def describe_job(sources: Sequence[Source], options: Options) -> str:
    """Hash the input files' sizes and times, the options and any readers, to tell whether earlier work still holds."""
    benchmarks = sorted(all_files(options.decontaminate))
    files = list(map(_stamp, [*(path for one in sources for path in (one.path, *one.parts)), *benchmarks]))
    labels = [(one.domain, one.is_labelled, one.split) for one in sources]
    # Allowing skips changes nothing before the record that stopped the job.
    settings = as_settings(replace(options, reading=replace(options.reading, skip_broken=False)))
    if not options.benchmarks:  # a run finds the corpus that it has prepared by this hash
        del settings["benchmarks"]
    readers = [describe_code(reader) for reader in dict.fromkeys(one.reader for one in sources if one.reader)]
    return hashlib.sha256(json.dumps([files, labels, settings, *readers]).encode()).hexdigest()


def _stamp(path: Path) -> tuple[str, int, int]:
    return with_urls(str(path.resolve())), path.stat().st_size, path.stat().st_mtime_ns


def _notify_with_urls(notify: Notify, message: str) -> None:
    notify(with_urls(message))


def prepare(
    inputs: Sequence[str],
    out: Path,
    options: Options = Options(),
    *,
    workers: int | None = None,
    overwrite: bool = False,
    notify: Notify = print,
    progress: Callable[[int, int], None] = lambda done, total: None,
    readers: Mapping[str, Reader] | None = None,
    only: Collection[Path] | None = None,
) -> dict[str, Any]:
    """Write a corpus to `out` and return its manifest. Work goes on in `out.partial` until it is whole."""
    notify = partial(_notify_with_urls, notify)
    out, workers = out.resolve(), workers or len(os.sched_getaffinity(0))
    check_is_free(out, overwrite)
    if options.drop_near_duplicates and options.parts > 1:
        raise InputError(
            "--drop-near-duplicates cannot work with --part, since no part sees the others' documents. Leave out one."
        )
    listing = list_inputs(inputs, readers, options.domain_from)
    sources = [one for one in listing.sources if only is None or one.path in only]
    named = options.reading.fields.questions
    questions = {
        one for file in all_files(options.benchmarks + options.decontaminate) for one in question_ids(Path(file), named)
    }
    benchmarks = [one for one in sources if questions and (own := question_ids(one.path, named)) and own <= questions]
    if benchmarks and benchmarks == sources and only is None:
        raise InputError(f"{sources[0].path} is named both as data and as a benchmark. Train on other text.")
    for source in benchmarks:
        notify(f"Left out {source.path}: it is a benchmark, which is never trained on.")
        listing.left_out.append((source.path, "it is a benchmark, which is never trained on"))
        sources.remove(source)
    tests = [replace(one, is_optional=True) for one in listing.tests]
    screen = Screen(options.drop_near_duplicates, options.decontaminate, notify, named)
    reader = EntryReader(options.reading, readers or {})
    draft = out.with_name(out.name + ".partial")
    with exclusive(draft, patience_seconds=1), database_errors(draft):
        if not is_vacant(out) and not overwrite:  # another job has finished meanwhile
            shutil.rmtree(draft)
            check_is_free(out, overwrite)
        protect_draft(out, draft)
        shutil.rmtree(settled := draft / "settled", ignore_errors=True)
        job = {"job": _shared_job(sources, options)} if options.parts > 1 else {}
        tokenizer = _begin(
            draft, describe_job(tests + sources, options), options, notify, lambda: _sample(sources, reader, workers)
        )
        by_file = options.parts > 1 and len(sources) >= options.parts
        if by_file:
            sources = sources[options.part :: options.parts]
        sources = tests + sources
        total_bytes = sum(source.path.stat().st_size for source in sources)
        with closing(ShardWriter(draft, token_dtype(tokenizer))) as writer:
            if writer.place != (0, 0):
                notify(f"Resuming after record {writer.place[1]:,} of file {writer.place[0] + 1}.")
            else:
                writer.ledger.add(
                    (with_urls(str(path)), "left out", reason, "", 0) for path, reason in listing.left_out
                )
            part, parts = (0, 1) if by_file else (options.part, options.parts)
            entries = replace(reader, template=tokenizer.chat_template).each(sources[writer.place[0] :], workers)
            batches = gather_batches(sources, entries, writer.place, PartRules(part, parts), notify)
            work, committed = partial(_processed, Encoder(tokenizer), screen), time.monotonic()
            with closing(entries):
                for results, batch in in_order(batches, work, workers):
                    write_batch(batch, results, writer, options.validation_fraction)
                    if time.monotonic() - committed > _COMMIT_SECONDS or batch.place[0] == len(sources):
                        writer.commit(batch.place)
                        committed = time.monotonic()
                    progress(batch.bytes_read, total_bytes)
            check_unchanged()
            settled.mkdir()
            shards = settle(writer, settled, tokenizer, options.validation_fraction, options.parts, named)
            manifest = _manifest(writer, shards, tokenizer, options)
            manifest.update(job)
            if not manifest["documents"] and options.parts == 1:
                problem = _why_nothing(writer.ledger.files())
                shutil.rmtree(draft)
                raise InputError(f"No document with any text was found in {', '.join(inputs)}. {problem}")
            writer.ledger.write(settled)
        for shard in [
            *(entry[split] for entry in manifest["domains"].values() for split in SPLITS),
            *manifest["test"].values(),
        ]:
            if shard["tokens"]:
                shard["identity"] = Shard(settled, ShardEntry(**shard), manifest["dtype"]).identity
        for name in TOKENIZER_FILES:
            link_or_copy(draft / name, settled / name)
        write_json(settled / "manifest.json", manifest)
        write_checksums(settled)
        publish(settled, out)
        _remove_draft(draft)
    with suppress(OSError):  # NFS keeps it while its lock is open
        draft.rmdir()
    if options.parts > 1 and (dropped := reconcile(out, manifest)):
        notify(f"All parts are there. Dropped {dropped:,} piece(s) of validation text that another part trains on.")
        manifest = json.loads((out / "manifest.json").read_bytes())
    for notice in listing.notices if {one.domain for one in sources} & set(manifest["dropped"]) else ():
        notify(notice)
    return manifest


def _remove_draft(draft: Path) -> None:
    """The job's note goes last, so that what a kill leaves is still known as Nexa's own."""
    for path in sorted(draft.iterdir(), key=lambda path: path.name == "job.json"):
        with suppress(OSError):
            path.unlink()


def _shared_job(sources: Sequence[Source], options: Options) -> str:
    """What the parts of one corpus have in common, wherever each was prepared."""
    files = [(one.path.name, one.path.stat().st_size, one.domain) for one in sources]
    return hashlib.sha256(
        json.dumps([files, options.validation_fraction, as_settings(options.reading.fields)]).encode()
    ).hexdigest()[:16]


def _begin(
    draft: Path, job: str, options: Options, notify: Notify, sample: Callable[[], tuple[list[str], bool]]
) -> Tokenizer:
    """Load or train the tokenizer. An interrupted attempt's work is kept only if it was the same job."""
    note = draft / "job.json"
    with suppress(FileNotFoundError, ValueError, InputError):
        if json.loads(note.read_bytes()) == [_DRAFT_VERSION, job, *tokenizer_sums(draft)]:
            if is_intact(draft):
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
    write_json(note, [_DRAFT_VERSION, job, *tokenizer_sums(draft)])
    return tokenizer


def _sample(sources: list[Source], reader: EntryReader, workers: int) -> tuple[list[str], bool]:
    """The start of every file, so that all domains count and all parts get one tokenizer; and if it has residues."""
    sampled = sources[:: max(1, len(sources) // 20_000)]
    texts, residues = [], False
    with closing(reader.each(sampled, workers)) as each:
        for entries in each:
            room = _SAMPLE_CHARS // len(sampled)
            for document in (entry.document for entry in entries if entry.document and entry.document.split != "test"):
                residues |= document.residues
                if not document.residues:
                    texts.append(document.text[:room])
                if (room := room - len(document.text)) <= 0:
                    break
    return texts, residues


def _processed(encoder: Encoder, screen: Screen, documents: list[Document]) -> Processed:
    return Processed(encoder.encode(documents), list(map(screen, documents)), *sketch(documents))


def _why_nothing(files: Iterator[dict[str, Any]]) -> str:
    """Name the first few files that Nexa tried to read, with what became of each."""
    tried = islice((one for one in files if one["status"] in ("read", "unusable", "damaged")), 5)
    causes = [
        f"{one['file']}: {one.get('reason') or ', '.join(f'{count:,} {why}' for why, count in one['dropped'].items())}."
        for one in tried
    ]
    return " ".join(causes) + (" Check --text-field." if any(cause.endswith("empty.") for cause in causes) else "")


def _manifest(writer: ShardWriter, shards: dict[str, Any], tokenizer: Tokenizer, options: Options) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "checksums": True,
        "sketches": True,
        **{key: sum(entry[key] for entry in shards["domains"].values()) for key in ("documents", "tokens")},
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "encoding_fingerprint": encoding_fingerprint(tokenizer),
        "vocab_size": tokenizer.size,
        "end_id": tokenizer.end_id,
        "dtype": token_dtype(tokenizer),
        "part": options.part,
        "parts": options.parts,
        "dialogues": writer.has_dialogues,
        "unused_fields": writer.ledger.texts("field")[:_LISTED_FIELDS],
        "filters": {"near_duplicates": options.drop_near_duplicates, "benchmarks": list(options.decontaminate)},
        **shards,
        "dropped": {name: entry["dropped"] for name, entry in sorted(writer.domains.items())},
    }
