"""A seeded shuffle with random access, which never stores the whole permutation."""

from functools import lru_cache, partial

import numpy as np

from nexa_ds.keys import blocks, key64

_ROUNDS = 6
_BLOCK = 4096  # indices permuted at once, since cycle-walking takes about as many array calls for any number
_FEW = 16  # up to this size, `permute` is faster than arrays


def permute(index: int, size: int, key: int) -> int:
    """Map `index` through the permutation of range(size) that `key` seeds: a Feistel network with cycle-walking."""
    half = _half_bits(size)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_number in range(_ROUNDS):
            left, right = right, left ^ (key64(key, round_number, right) & mask)
        index = left << half | right
        if index < size:
            return index


class _Permutation:
    """Vectorized `permute` for ranges of indices. Each round is hashed once, into a table of about √size entries."""

    def __init__(self, size: int, key: int) -> None:
        self._size, self._key, self._half = size, key, _half_bits(size)
        halves = range(1 << self._half if size > _FEW else 0)
        self._rounds = [
            np.array([key64(key, round_number, right) % len(halves) for right in halves], np.int32)
            for round_number in range(_ROUNDS)
        ]
        self._block = lru_cache(2)(partial(_permute_block, size, self._half, self._rounds))

    def between(self, start: int, stop: int) -> np.ndarray:
        """Where each index of range(start, stop) goes."""
        if self._size <= _FEW:
            return np.array([permute(index, self._size, self._key) for index in range(start, stop)])
        pieces = blocks(start, stop - start, _BLOCK)
        return np.concatenate([self._block(block)[within : within + count] for block, within, _, count in pieces])


def _half_bits(size: int) -> int:
    return max(1, ((size - 1).bit_length() + 1) // 2)


def _permute_block(size: int, half: int, rounds: list[np.ndarray], block: int) -> np.ndarray:
    values = np.arange(block * _BLOCK, min(size, (block + 1) * _BLOCK))
    walking = np.arange(len(values))
    while len(walking):
        left, right = np.divmod(values[walking], 1 << half)
        for table in rounds:
            left, right = right, left ^ table.take(right)
        values[walking] = moved = left << half | right
        walking = walking[moved >= size]
    return values
