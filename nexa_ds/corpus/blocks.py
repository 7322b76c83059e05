"""Read a corpus's files by blocks, each checked before it is used.

A memory map would hold a descriptor for each file, show text that changes under it, and answer a truncated file or an
I/O error by killing the process.
"""

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from nexa_ds.errors import InputError, NexaError
from nexa_ds.storage.files import Descriptor

BLOCK_BYTES = 4096
_OPEN_FILES = 32
_SMALL_FILE_BYTES, _KEPT_BYTES = 2**21, 2**27  # a small file is read once and kept, until this much is held


class DamagedCorpus(InputError):
    """A corpus's file is missing, or does not hold what it did."""

    @classmethod
    def at(cls, path: Path | str, problem: str) -> "DamagedCorpus":
        return cls(
            f"{path} {problem}, so the corpus is damaged or has been replaced. Restore it from a copy, or prepare it "
            "again from the same files. `nexa verify CORPUS` checks all of it."
        )


class Budget:
    """The open files and the memory that the arrays of one corpus share. A copy in another process starts afresh."""

    def __init__(self) -> None:
        self.open, self.spare_bytes = lru_cache(_OPEN_FILES)(Descriptor), _KEPT_BYTES

    def __reduce__(self) -> tuple[Any, ...]:
        return Budget, ()


class StoredArray:
    """A file of `length` numbers, with the few methods of an array that the dataloader needs. Thread-safe.

    `check` is given the numbers of the blocks that were read, their bytes and the file, and raises if they are wrong.
    """

    def __init__(
        self,
        path: Path,
        dtype: str,
        length: int,
        budget: Budget,
        check: Callable[[np.ndarray, memoryview, Descriptor], None] | None = None,
    ) -> None:
        self.path, self.dtype, self._length, self._budget, self._check = path, np.dtype(dtype), length, budget, check
        self._bytes, self._width = length * self.dtype.itemsize, BLOCK_BYTES // self.dtype.itemsize
        self.blocks = -(-length // self._width)
        self._whole: np.ndarray | None = None
        self._lasts: np.ndarray | None = None  # each block's last value, or 0 until it has been read

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self[index : index + 1][0]
        start, stop, _ = index.indices(self._length)
        if (whole := self._kept()) is not None:
            return whole[start:stop]
        first = start // self._width
        return self.read(np.arange(first, -(-stop // self._width)))[start % self._width : stop - first * self._width]

    def covering(self, starts: np.ndarray, lengths: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """Return where each range starts in an array that holds them all, and that array of whole blocks."""
        if (whole := self._kept()) is not None:
            return starts, whole
        firsts, within = np.divmod(starts, self._width)
        counts = (within + lengths - 1) // self._width + 1
        blocks = np.sort(concatenated_ranges(firsts, counts) if counts.max(initial=1) > 1 else firsts)
        blocks = blocks[np.diff(blocks, prepend=-1) > 0]
        return blocks.searchsorted(firsts) * self._width + within, self.read(blocks)

    def take(self, indices: np.ndarray) -> np.ndarray:
        places, values = self.covering(indices, 1)
        return values.take(places)

    def count_up_to(self, wanted: np.ndarray) -> np.ndarray:
        """For a rising array of positive numbers, how many are at most each of `wanted`, which are below its last."""
        if (whole := self._kept()) is not None:
            return whole[: self._length].searchsorted(wanted, side="right")
        lasts = self._lasts = np.zeros(self.blocks, self.dtype) if self._lasts is None else self._lasts
        low, high = np.zeros_like(wanted), np.full_like(wanted, self.blocks - 1)
        while (low < high).any():
            middle = (low + high) // 2
            if (unread := middle[lasts[middle] == 0]).size:
                lasts[unread] = self.take(np.minimum((unread + 1) * self._width, self._length) - 1)
            is_later = lasts[middle] <= wanted
            low, high = np.where(is_later, middle + 1, low), np.where(is_later, high, middle)
        places, values = self.covering(low * self._width, 1)
        held = len(values) - (self.blocks * self._width - self._length) * bool((low == self.blocks - 1).any())
        return values[:held].searchsorted(wanted, side="right") - places + low * self._width

    def read(self, blocks: np.ndarray) -> np.ndarray:
        """Read and check some blocks, in rising order. The file's last one is filled up with zeros."""
        if not len(blocks):
            return np.zeros(0, self.dtype)
        values = np.empty(len(blocks) * self._width, self.dtype)
        data, starts = values.data.cast("B"), np.flatnonzero(np.diff(blocks, prepend=-2) > 1)
        size = len(data) - max(0, (int(blocks[-1]) + 1) * BLOCK_BYTES - self._bytes)
        values[size // self.dtype.itemsize :] = 0
        edges, offsets = [*(starts * BLOCK_BYTES).tolist(), size], (blocks[starts] * BLOCK_BYTES).tolist()
        try:
            file = self._budget.open(self.path)
            for start, stop, offset in zip(edges, edges[1:], offsets, strict=False):
                file.read_into(data[start:stop], offset)
            if self._check:
                self._check(blocks, data[:size], file)
        except (FileNotFoundError, EOFError):
            raise DamagedCorpus.at(self.path, "is missing or has the wrong size") from None
        except OSError as error:
            raise NexaError(f"{self.path} cannot be read: {error.strerror}. Check the storage.") from None
        return values

    def _kept(self) -> np.ndarray | None:
        if self._whole is None and self._bytes <= min(_SMALL_FILE_BYTES, self._budget.spare_bytes):
            self._whole = self.read(np.arange(self.blocks))
            self._budget.spare_bytes -= self._whole.nbytes
        return self._whole


def block_sums(data: memoryview, seed: int) -> np.ndarray:
    sums = [xxh3_64_intdigest(data[start : start + BLOCK_BYTES], seed) for start in range(0, len(data), BLOCK_BYTES)]
    return np.array(sums, "<u8")


def concatenated_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`np.arange(start, start + length)` for each pair, end to end."""
    values = (starts + lengths - lengths.cumsum()).repeat(lengths)
    values += np.arange(len(values))
    return values


def file_stamp(file: Path | int) -> tuple[int, int]:
    found = os.stat(file)
    return found.st_size, found.st_mtime_ns
