"""`nexa prepare`: read, tokenize, drop repeats, split and publish."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from nexa_ds.corpus.chat_template import _Template
from nexa_ds.corpus.code_identity import _describe_code
from nexa_ds.corpus.documents import Reading, read_documents
from nexa_ds.corpus.encoding import encode_in_order, token_dtype
from nexa_ds.corpus.fields import Document
from nexa_ds.corpus.matching import _RECORD, _encoding_fingerprint
from nexa_ds.corpus.records import Broken
from nexa_ds.corpus.sources import Source, _Reader, find_sources
from nexa_ds.corpus.store import FORMAT_VERSION, is_corpus
from nexa_ds.corpus.tokenizer import Tokenizer, load_tokenizer, train_tokenizer
from nexa_ds.corpus.writer import SPLITS, ShardWriter
from nexa_ds.errors import InputError
from nexa_ds.files import exclusive, is_vacant, publish, write_json

_BATCH_CHARS = 2**19
_SAMPLE_CHARS = 2**27
_COMMIT_SECONDS = 2.0
_LISTED_SKIPS = 20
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


@dataclass
class _Batch:
    place: tuple[int, int] = (0, 0)
    bytes_read: int = 0
    labels: list[tuple[str, str, bytes]] = field(default_factory=list)
    drops: list[tuple[str, str]] = field(default_factory=list)


def describe_job(sources: Sequence[Source], options: Options) -> str:
    """Hash the input files' sizes and times, the options and any readers, to tell whether earlier work still holds."""
    files = [(str(one.path.resolve()), one.path.stat().st_size, one.path.stat().st_mtime_ns) for one in sources]
    # Allowing skips changes nothing before the record that stopped the job.
    settings = asdict(replace(options, reading=replace(options.reading, skip_broken=False)))
    readers = [_describe_code(reader) for reader in dict.fromkeys(one.reader for one in sources if one.reader)]
    return hashlib.sha256(json.dumps([files, settings, *readers]).encode()).hexdigest()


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
    out = out.resolve()
    if not is_vacant(out) and not (overwrite and is_corpus(out)):
        remedy = "Pass --overwrite to replace it, or choose" if is_corpus(out) else "It is not a corpus, so choose"
        raise InputError(f"{out} already exists. {remedy} another --out.")
    sources = [one for one in find_sources(inputs, notify, readers) if _only is None or one.path in _only]
    draft = out.with_name(out.name + ".partial")
    with exclusive(draft, patience_seconds=1):
        tokenizer = _begin(draft, sources, options, notify)
        by_file = options.parts > 1 and len(sources) >= options.parts
        if by_file:
            sources = sources[options.part :: options.parts]
        total_bytes = sum(source.path.stat().st_size for source in sources)
        with closing(ShardWriter(draft, token_dtype(tokenizer))) as writer:
            if writer.place != (0, 0):
                notify(f"Resuming after record {writer.place[1]:,} of file {writer.place[0] + 1}.")
            own = replace(options, part=0, parts=1) if by_file else options
            batches = _batches(sources, own, writer.place, notify, tokenizer._chat)
            committed = time.monotonic()
            for encoded, batch in encode_in_order(batches, tokenizer, workers or len(os.sched_getaffinity(0))):
                writer.append([(*label, one) for label, one in zip(batch.labels, encoded, strict=True)])
                for domain, reason in batch.drops:
                    writer.count_drop(domain, reason)
                if time.monotonic() - committed > _COMMIT_SECONDS or batch.place[0] == len(sources):
                    writer.commit(batch.place)
                    committed = time.monotonic()
                progress(batch.bytes_read, total_bytes)
            # Another part may hold a copy of a document, so among files only the content may decide its split.
            writer.fill_empty_splits(validate=options.validation_fraction > 0 and not by_file)
            manifest = _manifest(writer, tokenizer, options)
        if not manifest["documents"] and options.parts == 1:
            shutil.rmtree(draft)
            raise InputError(f"No document with any text was found in {', '.join(inputs)}. Check --text-field.")
        write_json(draft / "manifest.json", manifest)
        publish(draft, out)
    for name in ("progress.sqlite", "progress.sqlite-journal", "job.json", ".lock"):
        (out / name).unlink(missing_ok=True)
    return manifest


def _begin(draft: Path, sources: list[Source], options: Options, notify: Notify) -> Tokenizer:
    """Load or train the tokenizer. An interrupted attempt's work is kept only if it was the same job."""
    job, note = describe_job(sources, options), draft / "job.json"
    if note.exists() and json.loads(note.read_bytes()) == job:
        return load_tokenizer(draft)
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
            tokenizer = _train(sources, options)
    except InputError:
        shutil.rmtree(draft)
        raise
    tokenizer.save(draft)
    write_json(note, job)
    return tokenizer


def _train(sources: list[Source], options: Options) -> Tokenizer:
    """Train the tokenizer on the start of every file, so that all domains count and all parts get the same one."""
    sampled = sources[:: max(1, len(sources) // 20_000)]
    texts, residues = [], False
    for source in sampled:
        room = _SAMPLE_CHARS // len(sampled)
        for document, _ in read_documents(source, options.reading, lambda message: None):
            if isinstance(document, Document):
                residues |= document.residues
                if not document.residues:
                    texts.append(document.text[:room])
                if (room := room - len(document.text)) <= 0:
                    break
    return train_tokenizer(texts, options.vocab_size, residues)


def _batches(
    sources: list[Source], options: Options, place: tuple[int, int], notify: Notify, template: _Template
) -> Iterator[tuple[list[Document], _Batch]]:
    documents: list[Document] = []
    batch, chars, skips = _Batch(), 0, 0
    bytes_before = sum(source.path.stat().st_size for source in sources[: place[0]])
    for index, source in enumerate(sources[place[0] :], place[0]):
        for number, (document, position) in enumerate(read_documents(source, options.reading, notify, template)):
            if (index, number) < place:
                continue
            if isinstance(document, Broken):
                if (skips := skips + 1) <= _LISTED_SKIPS:
                    notify(f"Skipped {source.path}:{document.line}: {document.reason}.")
                batch.drops += [(source.domain, "broken")] * (options.part == 0)
            elif not any(span.trained and span.text.strip() for span in document.spans):
                batch.drops += [(document.domain, "empty")] * (options.part == 0)
            else:
                text = document.text
                digest = hashlib.sha256(text.encode()).digest()[:16]
                if int.from_bytes(digest[8:]) % options.parts == options.part:
                    held_out = int.from_bytes(digest[:8]) < options.validation_fraction * 2**64
                    documents.append(document)
                    batch.labels.append((document.domain, SPLITS[held_out], digest))
                    chars += len(text)
            if (chars := chars + 32) >= _BATCH_CHARS:
                batch.place, batch.bytes_read = (index, number + 1), bytes_before + position
                yield documents, batch
                documents, batch, chars = [], _Batch(), 0
        bytes_before += source.path.stat().st_size
    batch.place, batch.bytes_read = (len(sources), 0), bytes_before
    yield documents, batch


def _manifest(writer: ShardWriter, tokenizer: Tokenizer, options: Options) -> dict[str, Any]:
    def totals(entries: list[dict[str, Any]]) -> dict[str, int]:
        return {key: sum(entry[key] for entry in entries) for key in ("documents", "tokens")}

    entries = sorted(writer.domains.items())
    domains = {name: totals([entry[split] for split in SPLITS]) | entry for name, entry in entries}
    return {
        "format_version": FORMAT_VERSION,
        **totals(list(domains.values())),
        "fingerprint": writer.fingerprint,
        "tokenizer_fingerprint": tokenizer.fingerprint,
        _RECORD: _encoding_fingerprint(tokenizer),
        "vocab_size": tokenizer.size,
        "end_id": tokenizer.end_id,
        "dtype": token_dtype(tokenizer),
        "part": options.part,
        "parts": options.parts,
        "domains": {name: entry for name, entry in domains.items() if entry["documents"]},
        "dropped": {name: entry.pop("dropped") for name, entry in domains.items()},
    }
