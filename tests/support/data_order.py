"""The data order, written plainly: chunk by chunk, with every token read. The dataloader must give the same."""

import heapq
from typing import NamedTuple

from nexa_ds.corpus.chunks import IGNORED, next_cut
from nexa_ds.dispatch.order import Position


class Step(NamedTuple):
    number: int
    chunks: list
    cursor: tuple

    @property
    def tokens(self):
        return sum(len(chunk.tokens) for chunk in self.chunks)

    @property
    def predicted_tokens(self):
        return sum(int((chunk.labels != IGNORED).sum()) for chunk in self.chunks)


def plan_step(number, cursor, shares, budget_tokens, seq_len, read):
    """Take chunks, following the mixture, until the next would exceed `budget_tokens`."""
    positions = list(cursor)
    queue = sorted((position.clock, domain) for domain, position in enumerate(positions) if shares[domain])
    slots = {}
    chunks = []
    while True:
        clock, domain = queue[0]
        slot, offset, _ = positions[domain]
        if domain not in slots:
            slots[domain] = read(domain, slot)
        chunk = _chunk_at(slots[domain], offset, seq_len)
        if chunk is None:
            positions[domain] = Position(slot + 1, 0, clock)
            del slots[domain]
            continue
        length = len(chunk.tokens)
        if length > budget_tokens:
            return Step(number, chunks, tuple(positions))
        budget_tokens -= length
        chunks.append(chunk)
        positions[domain] = Position(slot, offset + length, clock + length / shares[domain])
        heapq.heapreplace(queue, (positions[domain].clock, domain))


def _chunk_at(chunks, offset, seq_len):
    for chunk in chunks:
        if offset < len(chunk.tokens):
            return chunk.part(offset, next_cut(chunk.marks, offset, len(chunk.tokens), seq_len))
        offset -= len(chunk.tokens)
    return None
