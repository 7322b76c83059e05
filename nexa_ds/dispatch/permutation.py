"""A shuffle that needs no table."""

from nexa_ds.keys import key64

_ROUNDS = 6


def permute(index: int, size: int, key: int) -> int:
    """Where `index` goes in the permutation of range(size) that `key` names: a Feistel network, cycle-walked."""
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_number in range(_ROUNDS):
            left, right = right, left ^ (key64(key, round_number, right) & mask)
        index = left << half | right
        if index < size:
            return index
