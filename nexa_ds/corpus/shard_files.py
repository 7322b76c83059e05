"""A shard's files while a corpus is being made: append documents to them, and read them back."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nexa_ds.corpus.blocks import _ranges
from nexa_ds.corpus.boundaries import UNTRAINED
from nexa_ds.corpus.encoding import Encoded
from nexa_ds.corpus.sketches import Sketches

# A document's id, its number of grams and of words, where it came from, and whether its data set chose its split.
ROW = np.dtype([("id", "<u8"), ("grams", "<i8"), ("words", "<i8"), ("file", "<i8"), ("line", "<i8"), ("given", "?")])
SUFFIXES = (".tokens", ".marks", ".ends", ".rows", ".grams")
_BLOCK_TOKENS = 2**23


class Documents(NamedTuple):
    """Several documents, with their tokens, marks and grams each end to end."""

    tokens: np.ndarray
    marks: np.ndarray
    lengths: np.ndarray
    rows: np.ndarray
    grams: np.ndarray

    @classmethod
    def of(cls, encoded: Sequence[Encoded], rows: np.ndarray, grams: np.ndarray) -> "Documents":
        tokens, marks = zip(*encoded, strict=True)
        return cls(np.concatenate(tokens), np.concatenate(marks), np.array(list(map(len, tokens))), rows, grams)

    def append_to(self, entry: dict[str, Any]) -> dict[str, np.ndarray]:
        """Count them in a shard's entry of the manifest. Returns what to append to each of its files, by suffix."""
        ends = (entry["tokens"] + self.lengths.cumsum()).astype("<i8")
        if self.marks[self.lengths.cumsum() - self.lengths].max() >= UNTRAINED:
            entry["conversations"] = True
        if self.marks.max() >= UNTRAINED:
            entry["masked"] = True
        entry.update(documents=entry["documents"] + len(ends), tokens=int(ends[-1]))
        return dict(zip(SUFFIXES, (self.tokens, self.marks, ends, self.rows, self.grams), strict=True))


class DraftShard:
    """What has been written of a shard. Its files are read as needed, so memory holds only a few numbers a document."""

    def __init__(self, folder: Path, entry: dict[str, Any], dtype: str) -> None:
        self.entry, self.stem, self._dtype = entry, folder / entry["shard"], dtype
        self.count = entry["documents"]
        self.rows = self._read(".rows", ROW, 0, self.count)
        self.edges = np.append(0, self._read(".ends", "<i8", 0, self.count))
        self._gram_edges = np.append(0, self.rows["grams"].cumsum())

    def encoded(self, index: int) -> Encoded:
        start, stop = self.edges[index : index + 2]
        return self._read(".tokens", self._dtype, start, stop), self._read(".marks", "u1", start, stop)

    def sketches(self, chosen: np.ndarray) -> Iterator[tuple[np.ndarray, Sketches]]:
        """Yield the indices and sketches of the chosen documents, many at a time."""
        for indices in self._blocks(chosen):
            grams = self._gathered(".grams", "<u8", self._gram_edges, indices)
            yield indices, Sketches(self.rows["id"][indices], self.rows["grams"][indices], grams)

    def documents(self, chosen: np.ndarray) -> Iterator[Documents]:
        for indices, sketches in self.sketches(chosen):
            tokens = self._gathered(".tokens", self._dtype, self.edges, indices)
            marks = self._gathered(".marks", "u1", self.edges, indices)
            lengths = self.edges[indices + 1] - self.edges[indices]
            yield Documents(tokens, marks, lengths, self.rows[indices], sketches.grams)

    def _blocks(self, chosen: np.ndarray) -> list[np.ndarray]:
        indices = np.flatnonzero(chosen)
        blocks = np.split(indices, np.flatnonzero(np.diff(self.edges[indices] // _BLOCK_TOKENS)) + 1)
        return blocks if len(indices) else []

    def _gathered(self, suffix: str, dtype: str, edges: np.ndarray, indices: np.ndarray) -> np.ndarray:
        first, stop = indices[0], indices[-1] + 1
        values = self._read(suffix, dtype, edges[first], edges[stop])
        if len(indices) == stop - first:
            return values
        return values[_ranges(edges[indices] - edges[first], edges[indices + 1] - edges[indices])]

    def _read(self, suffix: str, dtype: Any, start: int, stop: int) -> np.ndarray:
        if start == stop:
            return np.zeros(0, dtype)
        return np.fromfile(self.stem.with_suffix(suffix), dtype, stop - start, offset=start * np.dtype(dtype).itemsize)
