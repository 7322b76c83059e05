"""`nexa pretrain` on storage that stalls for 200 ms on one read in ten. Used by adaptation.py."""

import sys
import time

from nexa_ds.cli import main
from nexa_ds.corpus.chunks import Chunk
from nexa_ds.corpus.store import Split
from nexa_ds.keys import key64

read_slot = Split.read_slot


def stalling(self: Split, domain: int, slot: int) -> list[Chunk]:
    if key64("stall", domain, slot) % 10 == 0:
        time.sleep(0.2)
    return read_slot(self, domain, slot)


if __name__ == "__main__":
    Split.read_slot = stalling  # type: ignore[method-assign]
    main(["pretrain", *sys.argv[1:]])
