"""Locate chunks in a corpus and count their labels, with arrays and without reading any tokens.

Documents are cut exactly as `corpus/chunks.py` cuts one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nexa_ds.corpus.blocks import StoredArray, concatenated_ranges
from nexa_ds.corpus.chunks import RUN_CHUNKS, chunks_starting_in
from nexa_ds.corpus.store import Shard, Split
from nexa_ds.tokenizer.encoding import SENTENCE, STRENGTH, UNTRAINED

_FEW_DOCUMENTS = 12  # below this, a loop is faster than arrays

_Cuts = tuple[np.ndarray, np.ndarray, np.ndarray]  # of each chunk: the index of its source, its start and its end


class _Column:
    """A named column of `Spans.rows`."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, spans: "Spans", owner: type) -> np.ndarray:
        return spans.rows[:, self._index]

    def __set__(self, spans: "Spans", values: np.ndarray | int) -> None:
        spans.rows[:, self._index] = values


@dataclass(eq=False)
class Spans:
    """Chunk metadata, one row of integers per chunk. It is a single array, so selecting rows is one call."""

    rows: np.ndarray  # [chunks, 8]

    domain = _Column(0)
    shard = _Column(1)  # index in `Split.shards`
    start = _Column(2)  # in the shard
    length = _Column(3)
    continues = _Column(4)  # 1 if the document goes on, so that the chunk's last token has a label
    predicted = _Column(5)  # tokens with a label
    slot = _Column(6)  # as `Position.slot`
    offset = _Column(7)  # tokens before it in the slot

    @staticmethod
    def zeros(count: int) -> "Spans":
        return Spans(np.zeros((count, 8), np.int64))

    @staticmethod
    def join(tables: Sequence["Spans"]) -> "Spans":
        return Spans(np.concatenate([table.rows for table in tables]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | np.ndarray) -> "Spans":
        """By a slice, which gives a view, or by an array of indices."""
        return Spans(self.rows[which] if isinstance(which, slice) else self.rows.take(which, axis=0))

    def by_shard(self) -> Iterator[tuple[int, slice]]:
        """Yield (shard, rows) for each run of consecutive rows in one shard."""
        return _stretches(self.shard)


def stable_order(values: np.ndarray) -> np.ndarray:
    """A stable argsort of non-negative integers. NumPy takes linear time for those that fit in 16 bits."""
    return values.astype(np.min_scalar_type(values.max(initial=0))).argsort(kind="stable")


def locate_chunks(split: Split, domain: int, slots: np.ndarray, first: int) -> Spans:
    """The chunks that `Split.read_slot` gives for each of `slots`, which are numbered from `first`."""
    order = slots.argsort()  # searching and reading are both faster in the order of storage
    shards, own_slots = split.find_slots(domain, slots[order])
    tables = []
    for shard, rows in _stretches(shards):
        table = _locate_in_shard(split.shards[shard], own_slots[rows], split.seq_len)
        table.domain, table.shard, table.slot = domain, shard, order[rows][table.slot]
        tables.append(table)
    spans = Spans.join(tables)
    spans = spans[stable_order(spans.slot)]
    spans.slot += first
    return spans


def shorten_spans(split: Split, spans: Spans, skip: int, seq_len: int) -> Spans:
    """The same text without its first `skip` tokens, and cut again into chunks of at most `seq_len`."""
    if not skip and spans.length.max(initial=0) <= seq_len:
        return spans
    order = stable_order(spans.shard)
    grouped, skips, tables, sources = spans[order], skip * (order == 0), [], []
    for shard, rows in grouped.by_shard():
        whole = grouped[rows]
        ends = whole.start + whole.length
        source, starts, cuts = _cut_runs(split.shards[shard].arrays[1], whole.start + skips[rows], ends, ends, seq_len)
        parts = whole[source]
        parts.offset += starts - parts.start
        parts.start, parts.length = starts, cuts - starts
        parts.continues |= cuts < ends[source]
        parts.predicted = _count_predicted(split.shards[shard], starts, parts.length + parts.continues)
        tables.append(parts)
        sources.append(order[rows][source])
    return Spans.join(tables)[stable_order(np.concatenate(sources))]


def _locate_in_shard(shard: Shard, slots: np.ndarray, seq_len: int) -> Spans:
    """Locate the chunks that start in `slots`. The result's `slot` column indexes `slots`."""
    _, marks, document_ends = shard.arrays
    windows = slots * seq_len
    edges = np.stack([windows, np.minimum(windows + seq_len, shard.length) - 1], 1).ravel()
    firsts, lasts = document_ends.count_up_to(edges).reshape(-1, 2).T
    documents, owners = (
        concatenated_ranges(firsts, lasts - firsts + 1),
        np.arange(len(slots)).repeat(lasts - firsts + 1),
    )
    starts, ends = document_ends.take(np.append(np.maximum(documents - 1, 0), documents)).reshape(2, -1)
    starts = starts * (documents > 0)
    is_long = ends - starts > seq_len
    sources = np.flatnonzero(~is_long & (starts >= windows[owners]))
    found = sources, starts[sources], ends[sources]
    if (long := np.flatnonzero(is_long)).size:
        source, *bounds = _cut_documents(marks, starts[long], ends[long], windows[owners[long]], seq_len)
        sources, begins, cuts = map(np.append, found, (long[source], *bounds))
        order = np.lexsort((begins, sources))
        found = sources[order], begins[order], cuts[order]
    sources, begins, cuts = found
    spans = Spans.zeros(len(sources))
    spans.start, spans.length, spans.continues, spans.slot = (
        begins,
        cuts - begins,
        cuts < ends[sources],
        owners[sources],
    )
    spans.predicted = _count_predicted(shard, begins, spans.length + spans.continues)
    if shard.keeps_prompts and long.size:
        is_cut = is_long[sources] & (marks.take(starts[sources]) >= UNTRAINED)
        spans = spans[np.flatnonzero(~is_cut | ((begins == starts[sources]) & (spans.predicted > 0)))]
    before = spans.length.cumsum() - spans.length
    spans.offset = before - before[np.maximum.accumulate(_first_of_each(spans.slot))]
    return spans


def _stretches(values: np.ndarray) -> Iterator[tuple[int, slice]]:
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return ((int(values[first]), slice(first, last)) for first, last in pairwise(edges) if last > first)


def _first_of_each(owners: np.ndarray) -> np.ndarray:
    """Each entry's index where it differs from the one before, and elsewhere 0."""
    firsts = np.arange(len(owners))
    firsts[1:] *= owners[1:] != owners[:-1]
    return firsts


def _count_predicted(shard: Shard, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Count each range's labels: the tokens after its first that are not loss-masked."""
    if not shard.may_be_masked:
        return lengths - 1
    places, marks = shard.read_marks(starts, lengths)
    if marks.max(initial=0) < UNTRAINED:
        return lengths - 1
    # A prefix count by popcount: the masked tokens in earlier 64-bit words, plus the low bits of this word.
    words = np.packbits(np.append(marks >= UNTRAINED, np.zeros(64 - len(marks) % 64, bool)), bitorder="little")
    words = words.view("<u8")
    counts = np.bitwise_count(words).astype(np.int64)
    word, bit = np.divmod(np.stack([places + 1, places + lengths]), 64)
    before = (counts.cumsum() - counts)[word] + np.bitwise_count(words[word] & ((1 << bit.astype(np.uint64)) - 1))
    return lengths - 1 - (before[1] - before[0])


def _cut_documents(
    marks: StoredArray, starts: np.ndarray, ends: np.ndarray, windows: np.ndarray, seq_len: int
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


def _cut_runs(stored: StoredArray, starts: np.ndarray, ends: np.ndarray, limits: np.ndarray, seq_len: int) -> _Cuts:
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
