"""Gather entries into batches for the workers, and decide what becomes of each document."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nexa_ds.corpus.sketches import Sketches
from nexa_ds.ingest.draft import Kept, ShardWriter
from nexa_ds.ingest.entries import Entry
from nexa_ds.ingest.filters import Screening
from nexa_ds.ingest.report import DROP_REASONS
from nexa_ds.ingest.source import Source
from nexa_ds.terminal import printable
from nexa_ds.tokenizer.encoding import Document, Encoded
from nexa_ds.tokenizer.tokenizer import text_pieces

_BATCH_CHARS = 2**19
_LISTED = 20  # notices and skips, of each


class PartRules(NamedTuple):
    """Which of several parts' documents this job takes. Each takes all of a test split, to find its copies."""

    part: int
    parts: int


class _Candidate(NamedTuple):
    """What the writer needs of a document, while the document itself is with a worker."""

    split: str  # if its data set gives one
    digest: bytes
    is_dialogue: bool


class Processed(NamedTuple):
    """What a worker has made of a batch's documents. `words` is the length of each that could be cut."""

    encoded: list[Encoded]
    screenings: list[Screening]
    sketches: Sketches
    words: np.ndarray


@dataclass
class _Batch:
    place: tuple[int, int] = (0, 0)  # the next file, and the next entry in it
    bytes_read: int = 0
    entries: list[tuple[Entry, _Candidate | None]] = field(default_factory=list)


def gather_batches(
    sources: Sequence[Source],
    each: Iterator[Iterator[Entry]],
    place: tuple[int, int],
    rules: PartRules,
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
                    notify(printable(entry.text if entry.kind == "notice" else skipped))
            is_accounted = rules.part == 0 and sources[index].split != "test"  # a test file is listed as left out
            if (document := entry.document) and _has_text(document):
                candidate = _candidate(document)
                if document.split == "test" or int.from_bytes(candidate.digest[8:]) % rules.parts == rules.part:
                    documents.append(document)
                    batch.entries.append((entry._replace(document=None), candidate))
                    chars += sum(len(span.text) for span in document.spans)
                if document.split == "test" and is_accounted:
                    batch.entries.append((entry._replace(kind="test", document=None), None))
            elif is_accounted:
                batch.entries.append((entry._replace(kind="empty" if document else entry.kind, document=None), None))
            if (chars := chars + 32) >= _BATCH_CHARS:
                batch.place, batch.bytes_read = (index, number + 1), bytes_before + entry.position
                yield documents, batch
                documents, batch, chars = [], _Batch(), 0
        bytes_before += sources[index].path.stat().st_size
    batch.place, batch.bytes_read = (len(sources), 0), bytes_before
    yield documents, batch


def _has_text(document: Document) -> bool:
    return any(span.trained and span.text and not span.text.isspace() for span in document.spans)


def _candidate(document: Document) -> _Candidate:
    hashed = hashlib.sha256()
    for piece in text_pieces(document.text):
        hashed.update(piece.encode())
    return _Candidate(document.split, hashed.digest()[:16], len(document.spans) > 2)


def write_batch(batch: _Batch, processed: Processed, writer: ShardWriter, validation_fraction: float) -> None:
    """Drop what repeats or holds a benchmark's question, store the rest, and enter all in the account."""
    sketches, rows, kept = processed.sketches, [], []
    is_drawn, ids, counts = (sketches.draws() < validation_fraction).tolist(), sketches.ids.tolist(), sketches.counts
    edges, words, index = np.append(0, counts.cumsum()).tolist(), processed.words.tolist(), -1
    for entry, candidate in batch.entries:
        kind, text = entry.kind, entry.text
        if candidate:
            index += 1
            split = candidate.split or ("validation" if is_drawn[index] else "train")
            if split != "test":
                kind, text = _verdict(entry, candidate, processed.screenings[index], writer)
            if split == "test" or kind == "kept":
                writer.entry(entry.domain)
                writer.has_dialogues |= candidate.is_dialogue
                grams, file = sketches.grams[edges[index] : edges[index + 1]], writer.file_number(entry.file)
                row = ids[index], len(grams), words[index], file, entry.line, bool(candidate.split)
                kept.append(Kept(entry.domain, split, processed.encoded[index], row, grams))
            if split == "test":
                continue
        if kind in (*DROP_REASONS, "damaged"):
            writer.count_drop(entry.domain, "broken" if kind == "damaged" else kind)
        rows.append((entry.file, kind, text, entry.domain, entry.line))
    writer.store(kept)
    writer.ledger.add(rows)


def _verdict(entry: Entry, candidate: _Candidate, screening: Screening, writer: ShardWriter) -> tuple[str, str]:
    """Whether a document is kept or why it is dropped, and the place of the question or the copy that decides it."""
    if screening.question:
        return "contaminated", screening.question
    if not writer.is_new(candidate.digest):
        return "duplicate", ""
    if screening.signature and (copy := writer.near_duplicates.earlier_copy(screening.signature, _place(entry))):
        return "near-duplicate", copy
    return "kept", ""


def _place(entry: Entry) -> str:
    return printable(f"{entry.file}:{entry.line}")
