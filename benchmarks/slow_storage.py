"""`nexa pretrain` on storage that stalls for 200 ms on one read in ten. Used by adaptation.py.

A slot is read twice, to locate its chunks and for their tokens, and either read may stall. The stalls of the slots
that one call covers add up, as page faults do.
"""

import sys
import time

import numpy as np

from nexa_ds.cli import main
from nexa_ds.corpus.store import Shard
from nexa_ds.dispatch import spans
from nexa_ds.keys import key64

locate_in_shard, read_text = spans._locate_in_shard, Shard.read_text
slot_tokens: dict[Shard, int] = {}


def stall(kind: str, shard: Shard, slots: np.ndarray) -> None:
    time.sleep(0.2 * sum(key64(kind, shard.length, slot) % 10 == 0 for slot in set(slots.tolist())))


def stalling_locate(shard: Shard, slots: np.ndarray, seq_len: int) -> spans.Spans:
    slot_tokens[shard] = seq_len
    stall("locate", shard, slots)
    return locate_in_shard(shard, slots, seq_len)


def stalling_read(
    self: Shard, starts: np.ndarray, lengths: np.ndarray, boundaries: bool = True
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    stall("tokens", self, starts // slot_tokens[self])
    return read_text(self, starts, lengths, boundaries)


if __name__ == "__main__":
    spans._locate_in_shard = stalling_locate
    Shard.read_text = stalling_read  # type: ignore[method-assign]
    main(["pretrain", *sys.argv[1:]])
