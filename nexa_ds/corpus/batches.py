"""Gather entries into batches for the workers, and decide what becomes of each document."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nexa_ds.corpus.account import _REASONS
from nexa_ds.corpus.encoding import Encoded
from nexa_ds.corpus.entries import _Entry
from nexa_ds.corpus.fields import Document
from nexa_ds.corpus.filters import _Screening
from nexa_ds.corpus.sources import Source
from nexa_ds.corpus.tokenizer import _pieces
from nexa_ds.corpus.writer import SPLITS, ShardWriter
from nexa_ds.telemetry.terminal import _printable

_BATCH_CHARS = 2**19
_LISTED = 20  # notices and skips, of each


class _Rules(NamedTuple):
    """The share that is held out, and which of several parts' documents this job takes."""

    validation_fraction: float
    part: int
    parts: int


class _Candidate(NamedTuple):
    """What the writer needs of a document, while the document itself is with a worker."""

    split: str
    digest: bytes
    is_given_split: bool
    is_dialogue: bool


@dataclass
class _Batch:
    place: tuple[int, int] = (0, 0)  # the next file, and the next entry in it
    bytes_read: int = 0
    entries: list[tuple[_Entry, _Candidate | None]] = field(default_factory=list)


def _batches(
    sources: Sequence[Source],
    each: Iterator[Iterator[_Entry]],
    place: tuple[int, int],
    rules: _Rules,
    notify: Callable[[str], None],
) -> Iterator[tuple[list[Document], _Batch]]:
    """`each` gives the entries of the sources from that of `place` on."""
    documents: list[Document] = []
    batch, chars, listed = _Batch(), 0, {"broken": 0, "notice": 0}
    bytes_before = sum(source.path.stat().st_size for source in sources[: place[0]])
    for index, entries in enumerate(each, place[0]):
        for number, entry in enumerate(entries):
            if (index, number) < place:
                continue
            if entry.kind in listed:
                listed[entry.kind] += 1
                if listed[entry.kind] <= _LISTED:
                    skipped = f"Skipped {entry.file}:{entry.line}: {entry.text}."
                    notify(_printable(entry.text if entry.kind == "notice" else skipped))
            if (document := entry.document) and not _reason_to_drop(document):
                candidate = _candidate(document, rules)
                if int.from_bytes(candidate.digest[8:]) % rules.parts == rules.part:
                    documents.append(document)
                    batch.entries.append((entry._replace(document=None), candidate))
                    chars += sum(len(span.text) for span in document.spans)
            elif rules.part == 0:
                kind = _reason_to_drop(document) if document else entry.kind
                batch.entries.append((entry._replace(kind=kind, document=None), None))
            if (chars := chars + 32) >= _BATCH_CHARS:
                batch.place, batch.bytes_read = (index, number + 1), bytes_before + entry.position
                yield documents, batch
                documents, batch, chars = [], _Batch(), 0
        bytes_before += sources[index].path.stat().st_size
    batch.place, batch.bytes_read = (len(sources), 0), bytes_before
    yield documents, batch


def _reason_to_drop(document: Document) -> str:
    if document.split == "test":
        return "test"
    return "" if any(span.trained and span.text and not span.text.isspace() for span in document.spans) else "empty"


def _candidate(document: Document, rules: _Rules) -> _Candidate:
    hashed = hashlib.sha256()
    for piece in _pieces(document.text):
        hashed.update(piece.encode())
    digest = hashed.digest()[:16]
    drawn = SPLITS[int.from_bytes(digest[:8]) < rules.validation_fraction * 2**64]
    return _Candidate(document.split or drawn, digest, bool(document.split), len(document.spans) > 2)


def _write(batch: _Batch, results: list[tuple[Encoded, _Screening]], writer: ShardWriter) -> None:
    """Drop what repeats or holds a benchmark's question, store the rest, and enter all in the account."""
    rows, kept, done = [], [], iter(results)
    for entry, candidate in batch.entries:
        kind, text = entry.kind, entry.text
        if candidate:
            encoded, screening = next(done)
            if text := screening.question:
                kind = "contaminated"
            elif not writer._is_new(candidate.digest):
                kind = "duplicate"
            elif screening.signature and (text := writer._alike.earlier_copy(screening.signature, _place(entry))):
                kind = "near-duplicate"
            else:
                kind = "kept"
                writer._entry(entry.domain)
                kept.append((entry.domain, candidate.split, encoded))
                if candidate.is_given_split and candidate.split == "validation":
                    writer._mark("validated", entry.domain)
                if candidate.is_dialogue:
                    writer._mark("dialogues", entry.domain)
        if kind in (*_REASONS, "damaged"):
            writer.count_drop(entry.domain, "broken" if kind == "damaged" else kind)
        rows.append((entry.file, kind, text, entry.domain, entry.line))
    writer._store(kept)
    writer._ledger.add(rows)


def _place(entry: _Entry) -> str:
    return _printable(f"{entry.file}:{entry.line}")
