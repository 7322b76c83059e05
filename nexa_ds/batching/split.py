"""Split a global batch over data-parallel workers, and each worker's chunks into micro-batches. Pure functions.

A worker is a rank or, under sequence parallelism, the ranks that share a sequence. A batch with thousands of chunks is
split with arrays. A run with a fixed layout resumes bit for bit only if its batches are split as before, so neither
that threshold nor the results of the two methods may change.
"""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np

from nexa_ds.corpus.blocks import concatenated_ranges
from nexa_ds.dispatch.spans import stable_order

_BULK_CHUNKS = 1024
_TIER_SHRINKS = 0.6  # each tier of bundles leaves this much of the cost for the finer ones after it


def assign_workers(
    lengths: np.ndarray, speeds: tuple[float, ...], attention_tokens: float
) -> tuple[np.ndarray, np.ndarray]:
    """Balance chunks over workers. Returns their indices, by worker and costliest first, and each worker's count.

    A large batch is balanced in bundles of chunks. Bundles shrink as chunks get cheaper, down to single chunks, which
    even out what the large bundles left uneven.
    """
    longest, workers = lengths.max(initial=0), len(speeds)
    order = stable_order(longest - lengths)  # cost rises with length
    if workers == 1:
        return order, np.array([len(order)])
    costs, bundles, balance = chunk_cost(lengths[order], attention_tokens), np.arange(len(order)), share_out
    if len(order) > _BULK_CHUNKS:
        remaining = costs[::-1].cumsum()[::-1]
        # Multiplication rounds alike on every machine, and a logarithm may not.
        limits = remaining[0] * np.full(64, _TIER_SHRINKS).cumprod()
        sizes = np.diff((-remaining).searchsorted(-limits), prepend=0, append=len(order))
        tiers = np.arange(len(sizes)).repeat(sizes)
        labels = tiers * workers + _snake(_count_within(sizes), workers)
        bundles = (np.bincount(labels) > 0).cumsum()[labels] - 1
        costs, balance = np.bincount(bundles, costs), _share_evenly if len(set(speeds)) == 1 else share_out
    owners = np.empty(len(costs), np.int64)
    for worker, share in enumerate(balance(costs.tolist(), speeds)):
        owners[share] = worker
    owners = owners[bundles]
    return order[stable_order(owners)], np.bincount(owners, minlength=workers)


def assign_micro_batches(
    lengths: np.ndarray, counts: np.ndarray, micro_tokens: int, worker: int
) -> tuple[list[np.ndarray], int]:
    """Return one worker's micro-batches as indices into `lengths`, and the tokens in any worker's largest one.

    `lengths` is in the order of `assign_workers`, which also gives `counts`. A large batch is spread round-robin over
    the fewest micro-batches that could hold it, or a few more. If that overflows, as when a micro-batch holds only a
    few chunks, `pack_micro_batches` packs them one by one.
    """
    firsts = counts.cumsum() - counts
    if len(lengths) > _BULK_CHUNKS:
        owners, turns = np.arange(len(counts)).repeat(counts), _count_within(counts)
        fewest = -(-int(np.bincount(owners, lengths).max()) // micro_tokens)
        for count in sorted({fewest, fewest + 1, fewest + 1 + fewest // 16}):
            micros = _snake(turns, count)
            if (largest := int(np.bincount(owners * count + micros, lengths).max())) <= micro_tokens:
                own = micros[firsts[worker] : firsts[worker] + counts[worker]]
                edges = np.bincount(own, minlength=count).cumsum()[:-1]
                return np.split(firsts[worker] + stable_order(own), edges), largest
    sizes = lengths.tolist()
    shares = [list(range(first, first + count)) for first, count in zip(firsts, counts, strict=True)]
    cuts = pack_micro_batches(sizes, shares, micro_tokens)
    largest = max(sum(sizes[index] for index in micro) for cut in cuts for micro in cut)
    return [np.array(micro, np.int64) for micro in cuts[worker]], largest


def _share_evenly(costs: Sequence[float], speeds: Sequence[float]) -> list[list[int]]:
    """`share_out` for equal speeds, where a heap finds the least loaded worker. Near-ties may fall differently."""
    shares: list[list[int]] = [[] for _ in speeds]
    loads = [(0.0, worker) for worker in range(len(speeds))]
    for index in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, worker = loads[0]
        shares[worker].append(index)
        heapq.heapreplace(loads, (load + costs[index], worker))
    return shares


def _count_within(sizes: np.ndarray) -> np.ndarray:
    """0, 1, 2 and so on, starting again for each size."""
    return concatenated_ranges(np.zeros_like(sizes), sizes)


def _snake(turns: np.ndarray, places: int) -> np.ndarray:
    """Round-robin over `places`, forwards and then backwards, which balances items that are sorted by size."""
    turns = turns % (2 * places)
    return np.minimum(turns, 2 * places - 1 - turns)


def chunk_cost(length: int | np.ndarray, attention_tokens: float) -> Any:
    """Estimate a chunk's compute, where a token without attention costs 1. It doubles at length `attention_tokens`."""
    return length * (1 + length / attention_tokens)


def share_out(costs: Sequence[float], speeds: Sequence[float]) -> list[list[int]]:
    """Greedy load balancing: the costliest chunk goes to the worker that would finish it first. Returns indices."""
    shares: list[list[int]] = [[] for _ in speeds]
    loads, rates = np.zeros(len(speeds)), np.array(speeds)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        worker = int(((loads + costs[index]) / rates).argmin())
        loads[worker] += costs[index]
        shares[worker].append(index)
    return shares


def pack_micro_batches(lengths: Sequence[int], shares: list[list[int]], micro_tokens: int) -> list[list[list[int]]]:
    """Bin-pack each worker's chunks into micro-batches. Returns chunk indices by worker and micro-batch.

    All workers get the same number of micro-batches, some perhaps empty, or their collectives would hang.
    """
    tight = [_first_fit(lengths, share, micro_tokens) for share in shares]
    count = max(1, *map(len, tight))
    return [
        _even(lengths, share, count, micro_tokens) or bins + [[] for _ in range(count - len(bins))]
        for share, bins in zip(shares, tight, strict=True)
    ]


def _first_fit(lengths: Sequence[int], share: list[int], limit: int) -> list[list[int]]:
    bins: list[list[int]] = []
    room: list[int] = []
    for index in share:
        place = next((place for place, free in enumerate(room) if free >= lengths[index]), len(bins))
        if place == len(bins):
            bins.append([])
            room.append(limit)
        bins[place].append(index)
        room[place] -= lengths[index]
    return bins


def _even(lengths: Sequence[int], share: list[int], count: int, limit: int) -> list[list[int]] | None:
    bins: list[list[int]] = [[] for _ in range(count)]
    emptiest = [(0, place) for place in range(count)]
    for index in share:
        size, place = emptiest[0]
        if size + lengths[index] > limit:
            return None
        bins[place].append(index)
        heapq.heapreplace(emptiest, (size + lengths[index], place))
    return bins
