"""Split documents into training sequences ("chunks") at read time, for any `seq_len` and without an index."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nexa_ds.tokenizer.encoding import SENTENCE, STRENGTH, UNTRAINED

IGNORED = -100
RUN_CHUNKS = 32  # a document longer than this many chunks is halved before it is cut


class Chunk(NamedTuple):
    """One training sequence: a document, or part of a long one. Attention never crosses chunks.

    `labels[i]` is the token after `tokens[i]` in its document, or IGNORED. `tokenizer/encoding.py` describes `marks`.
    """

    domain: int
    tokens: np.ndarray
    labels: np.ndarray
    marks: np.ndarray

    def part(self, start: int, end: int) -> "Chunk":
        return Chunk(self.domain, self.tokens[start:end], self.labels[start:end], self.marks[start:end])


def make_chunk(domain: int, tokens: np.ndarray, marks: np.ndarray, length: int) -> Chunk:
    """Build a chunk of `length` tokens. If the document continues, pass one more token, as the last label."""
    tokens, marks = np.array(tokens, np.int32), np.array(marks)
    labels = np.full(length, IGNORED, np.int32)
    labels[: len(tokens) - 1] = np.where(marks[1:] & UNTRAINED, IGNORED, tokens[1:])
    return Chunk(domain, tokens[:length], labels, marks[:length])


def next_cut(marks: np.ndarray, start: int, end: int, seq_len: int) -> int:
    """Find the end of the chunk at `start`: the last of the strongest boundaries that leave it at least half full.

    An earlier sentence end is preferred to splitting a sentence.
    """
    if end - start <= seq_len:
        return end
    cut = _strongest(marks, start + (seq_len + 1) // 2, start + seq_len)
    if marks[cut] & STRENGTH < SENTENCE:
        early = _strongest(marks, start + max(1, seq_len // 8), start + seq_len)
        return early if marks[early] & STRENGTH >= SENTENCE else cut
    return cut


def chunks_starting_in(marks: Any, document: range, window: range, seq_len: int) -> list[range]:
    """Return the token ranges of a document's chunks that start in `window`.

    A long document is first bisected at boundaries, so finding a chunk in the middle of a book does not require
    splitting everything before it.
    """
    start, end = document.start, document.stop
    if end <= window.start or start >= window.stop:
        return []
    if end - start > RUN_CHUNKS * seq_len:
        middle = (start + end) // 2
        cut = _strongest(marks, middle - seq_len, middle + seq_len)
        halves = range(start, cut), range(cut, end)
        return [chunk for half in halves for chunk in chunks_starting_in(marks, half, window, seq_len)]
    first, chunks = start, []
    run = marks[first : min(end, window.stop + seq_len)] if end - start > seq_len else marks  # one read from storage
    while start < min(end, window.stop):
        cut = first + next_cut(run, start - first, end - first, seq_len)
        if start >= window.start:
            chunks.append(range(start, cut))
        start = cut
    return chunks


def chunks_of(
    domain: int,
    tokens: Any,
    marks: Any,
    seq_len: int,
    keeps_prompts: bool,
    document: range | None = None,
    window: range | None = None,
) -> Iterator[Chunk]:
    """Yield a document's chunks that start in `window`. By default the arrays are one document, and all are wanted.

    With `keeps_prompts`, a longer conversation gives only its first chunk, if a reply begins there: the rest would lack
    the prompt.
    """
    document = document or range(len(tokens))
    is_cut = keeps_prompts and len(document) > seq_len and marks[document.start] >= UNTRAINED
    for span in chunks_starting_in(marks, document, window or document, seq_len):
        reach = slice(span.start, min(span.stop + 1, document.stop))
        chunk = make_chunk(domain, tokens[reach], marks[reach], len(span))
        if not is_cut or (span.start == document.start and (chunk.labels != IGNORED).any()):
            yield chunk


def _strongest(marks: np.ndarray, first: int, last: int) -> int:
    return last - int((marks[first : last + 1][::-1] & STRENGTH).argmax())
