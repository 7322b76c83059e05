"""Vectorized splitting of documents into chunks. `corpus/chunks.py` is the reference implementation."""

import numpy as np

from nexa_ds.corpus.blocks import _StoredArray
from nexa_ds.corpus.boundaries import SENTENCE, STRENGTH
from nexa_ds.corpus.chunks import RUN_CHUNKS, chunks_starting_in

_FEW_DOCUMENTS = 12  # below this, a loop is faster than arrays

_Cuts = tuple[np.ndarray, np.ndarray, np.ndarray]  # of each chunk: the index of its source, its start and its end


def _cut_documents(
    marks: _StoredArray, starts: np.ndarray, ends: np.ndarray, windows: np.ndarray, seq_len: int
) -> _Cuts:
    """Find each document's chunks that start within `seq_len` tokens from its entry in `windows`. Unordered."""
    if len(starts) < _FEW_DOCUMENTS:
        found = [
            (source, chunk.start, chunk.stop)
            for source, (start, end, window) in enumerate(np.stack([starts, ends, windows], 1).tolist())
            for chunk in chunks_starting_in(marks, range(start, end), range(window, window + seq_len), seq_len)
        ]
        sources, starts, ends = np.array(found, np.int64).reshape(-1, 3).T
        return sources, starts, ends
    sources = np.arange(len(starts))
    while (long := np.flatnonzero(ends - starts > RUN_CHUNKS * seq_len)).size:
        firsts = (starts[long] + ends[long]) // 2 - seq_len
        places, around = marks.covering(firsts, 2 * seq_len + 1)
        middles = _strongest(around, places, 0, 2 * seq_len) + firsts - places
        sources, starts, ends = (
            np.append(sources, sources[long]),
            np.append(starts, middles),
            np.append(ends, ends[long]),
        )
        ends[long] = middles
        near = (ends > windows[sources]) & (starts < windows[sources] + seq_len)
        sources, starts, ends = sources[near], starts[near], ends[near]
    runs, starts, ends = _cut_runs(marks, starts, ends, np.minimum(ends, windows[sources] + seq_len), seq_len)
    inside = starts >= windows[sources[runs]]
    return sources[runs[inside]], starts[inside], ends[inside]


def _cut_runs(stored: _StoredArray, starts: np.ndarray, ends: np.ndarray, limits: np.ndarray, seq_len: int) -> _Cuts:
    """Split each token range as `next_cut` does, up to its limit. Returns all first chunks, then all second, etc."""
    places, marks = stored.covering(starts, np.minimum(ends, limits + seq_len) - starts)
    sources, rounds, shifts = np.arange(len(starts)), [], places - starts
    starts, ends, limits = places, ends + shifts, limits + shifts
    while len(sources):
        cuts = ends[sources]
        long = cuts - starts > seq_len
        cuts[long] = _next_cuts(marks, starts[long], seq_len)
        rounds.append((sources, starts, cuts))
        unfinished = cuts < limits[sources]
        sources, starts = sources[unfinished], cuts[unfinished]
    sources, starts, cuts = map(np.concatenate, zip(*rounds, strict=True))
    return sources, starts - shifts[sources], cuts - shifts[sources]


def _next_cuts(marks: np.ndarray, starts: np.ndarray, seq_len: int) -> np.ndarray:
    if not len(starts):
        return starts
    cuts = _strongest(marks, starts, (seq_len + 1) // 2, seq_len)
    if (weak := np.flatnonzero(marks.take(cuts) & STRENGTH < SENTENCE)).size:
        early = _strongest(marks, starts[weak], max(1, seq_len // 8), seq_len)
        cuts[weak] = np.where(marks.take(early) & STRENGTH >= SENTENCE, early, cuts[weak])
    return cuts


def _strongest(marks: np.ndarray, origins: np.ndarray, first: int, last: int) -> np.ndarray:
    """Find the last of the strongest boundaries from `first` to `last` tokens after each of `origins`."""
    width = last - first + 1
    rows = np.ndarray((len(marks) - width + 1, width), np.uint8, marks, strides=(1, 1))[origins + first]
    rows &= STRENGTH
    return origins + last - rows[:, ::-1].argmax(1)
