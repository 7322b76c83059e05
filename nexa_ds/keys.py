"""Stateless randomness: every random choice of a run is a hash of names and numbers, never of a rank."""

import hashlib
from collections.abc import Iterator


def key64(*parts: object) -> int:
    """A 64-bit hash that is the same in every process, on every machine and in every release."""
    text = "\x1f".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def blocks(start: int, length: int, size: int) -> Iterator[tuple[int, int, int, int]]:
    """Split a range at multiples of `size`. Yields (block, offset in the block, offset in the range, count)."""
    done = 0
    while done < length:
        block, within = divmod(start + done, size)
        count = min(size - within, length - done)
        yield block, within, done, count
        done += count
