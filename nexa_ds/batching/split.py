"""Split a global batch over data-parallel workers, and each worker's chunks into micro-batches. Pure functions.

A worker is a rank or, under sequence parallelism, the ranks that share a sequence.
"""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np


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


def split_step(lengths: Sequence[int], shares: list[list[int]], micro_tokens: int) -> list[list[list[int]]]:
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
