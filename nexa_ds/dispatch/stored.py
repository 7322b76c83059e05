"""Lazily loaded chunks, so that a rank reads only the tokens of its own part of the global batch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, overload

import numpy as np

from nexa_ds.corpus.blocks import concatenated_ranges
from nexa_ds.corpus.chunks import IGNORED, Chunk, make_chunk
from nexa_ds.corpus.store import Split
from nexa_ds.dispatch.spans import Spans, stable_order
from nexa_ds.tokenizer.encoding import UNTRAINED

_UNREAD = -1


class ChunkText(NamedTuple):
    """Some chunks of a step in memory, as the corpus stores them, with gaps between."""

    indices: np.ndarray  # which chunks
    places: np.ndarray  # where each starts in `tokens` and `marks`
    tokens: np.ndarray
    marks: np.ndarray


class StoredChunks(Sequence[Chunk]):
    """Chunks whose lengths are known up front. Tokens that were not prefetched are read on access."""

    def __init__(self, split: Split, spans: Spans) -> None:
        self._split, self.spans = split, spans
        self.places = np.full(len(spans), _UNREAD)
        self.tokens = self.marks = np.zeros(0, np.uint8)

    def __len__(self) -> int:
        return len(self.spans)

    def __iter__(self) -> Iterator[Chunk]:
        whole = self.holding(self.read(np.arange(len(self)), boundaries=True))
        spans = whole.spans
        for domain, place, length, continues in np.stack(
            [spans.domain, whole.places, spans.length, spans.continues], 1
        ).tolist():
            reach = slice(place, place + length + continues)
            yield make_chunk(domain, whole.tokens[reach], whole.marks[reach], length)

    @overload
    def __getitem__(self, index: int) -> Chunk: ...
    @overload
    def __getitem__(self, index: slice) -> list[Chunk]: ...
    def __getitem__(self, index: int | slice) -> Chunk | list[Chunk]:
        chunks = list(self.take(np.atleast_1d(np.arange(len(self))[index])))
        return chunks if isinstance(index, slice) else chunks[0]

    def take(self, indices: np.ndarray) -> "StoredChunks":
        """Select chunks without reading or copying their tokens."""
        taken = StoredChunks(self._split, self.spans[indices])
        taken.places, taken.tokens, taken.marks = self.places[indices], self.tokens, self.marks
        return taken

    def read(self, indices: np.ndarray, boundaries: bool = False) -> list[ChunkText]:
        """Read the given chunks from storage. Packing needs no `boundaries`. Thread-safe."""
        indices = indices[stable_order(self.spans.shard[indices])]
        spans = self.spans[indices]
        reaches = spans.length + spans.continues
        return [
            ChunkText(indices[rows], *self._split.shards[shard].read_text(spans.start[rows], reaches[rows], boundaries))
            for shard, rows in spans.by_shard()
        ]

    def holding(self, texts: Sequence[ChunkText]) -> "StoredChunks":
        """Return the same chunks, backed by the results of `read`."""
        held, before = StoredChunks(self._split, self.spans), 0
        for text in texts:
            held.places[text.indices] = before + text.places
            before += len(text.tokens)
        if texts:
            held.tokens = np.concatenate([text.tokens for text in texts])
            held.marks = np.concatenate([text.marks for text in texts])
        return held

    def write_to(self, tokens: np.ndarray, labels: np.ndarray) -> None:
        """Fill two arrays, each [tokens], with the chunks end to end."""
        whole, lengths = self._in_memory(), self.spans.length
        places = concatenated_ranges(whole.places, lengths)
        tokens[:] = whole.tokens.take(places)
        labels[:-1] = tokens[1:]
        lasts = lengths.cumsum() - 1
        labels[lasts] = IGNORED
        continued = lasts[self.spans.continues > 0]
        labels[continued] = whole.tokens[places[continued] + 1]
        if self.spans.predicted.sum() < len(tokens) - len(self) + len(continued):
            labels[whole.marks.take(places + 1, mode="clip") >= UNTRAINED] = IGNORED

    def _in_memory(self) -> "StoredChunks":
        return self.holding(self.read(np.arange(len(self)))) if (self.places == _UNREAD).any() else self


def chunk_lengths(chunks: Sequence[Chunk]) -> np.ndarray:
    """Return the chunks' lengths without reading any tokens."""
    if isinstance(chunks, StoredChunks):
        return chunks.spans.length
    return np.array([len(chunk.tokens) for chunk in chunks], np.int64)
