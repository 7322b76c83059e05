"""Vectorized planning of a global batch from chunk lengths. It matches `order.plan_step` bit for bit.

`plan_step` always takes the next chunk of the domain with the lowest `Position.clock`. A domain's clocks depend only on
its own chunks, so they are a cumulative sum, and the batch is all chunks sorted by clock, up to the budget.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nexa_ds.corpus.store import Split
from nexa_ds.dispatch.order import Position, Step
from nexa_ds.dispatch.spans import _shorten, _Spans
from nexa_ds.dispatch.stored import _StoredChunks

_Upcoming = Callable[[int, int], Iterator[_Spans]]  # (domain, slot) -> endless chunks, from that slot or earlier


def _plan_from_lengths(
    number: int,
    cursor: Sequence[Position],
    shares: Sequence[float],
    budget_tokens: int,
    seq_len: int,
    split: Split,
    upcoming: _Upcoming,
) -> Step:
    """As `plan_step`, but no token is read."""
    wanted = _expected_tokens(cursor, shares, budget_tokens)
    while True:
        tables, clocks, lengths = [], [], []
        for domain, tokens in wanted.items():
            position = cursor[domain]
            table = _next_chunks(split, upcoming(domain, position.slot), position, tokens, seq_len)
            # `cumsum` adds in order, so it rounds as a loop does.
            clocks.append(np.concatenate([[position.clock], table.length / shares[domain]]).cumsum())
            tables += [table, _Spans.zeros(1)]
            lengths.append(len(table) + 1)
        # A sentinel row, too long for any batch, follows each domain's chunks and stands for the rest.
        spans, clock, ends = _Spans.join(tables), np.concatenate(clocks), np.cumsum(lengths)
        spans.length[ends - 1] = budget_tokens + 1
        order = clock.argsort(kind="stable")
        count = int(spans.length[order].cumsum().searchsorted(budget_tokens, side="right"))
        refused = int(order[count])
        if refused + 1 not in ends:
            break
        wanted[list(wanted)[int(ends.searchsorted(refused + 1))]] += budget_tokens + 1
    chunks, positions = spans[order[:count]], list(cursor)
    taken = np.bincount(chunks.domain, minlength=len(cursor)).tolist()
    for domain, first in zip(wanted, (ends - lengths).tolist(), strict=True):
        row = first + taken[domain]
        if row == refused:  # `plan_step` has moved on to this chunk's slot, to look at it
            positions[domain] = Position(int(spans.slot[row]), int(spans.offset[row]), float(clock[row]))
        elif taken[domain]:
            offset = int(spans.offset[row - 1] + spans.length[row - 1])
            positions[domain] = Position(int(spans.slot[row - 1]), offset, float(clock[row]))
    return Step(number, _StoredChunks(split, chunks), tuple(positions))


def _expected_tokens(cursor: Sequence[Position], shares: Sequence[float], budget_tokens: int) -> dict[int, int]:
    """Estimate how many tokens each domain contributes before the batch exceeds its budget."""
    domains = [domain for domain, share in enumerate(shares) if share]
    horizon, weighted, rate = np.inf, budget_tokens + 1.0, 0.0
    for clock, share in sorted((cursor[domain].clock, shares[domain]) for domain in domains):
        weighted, rate = weighted + clock * share, rate + share
        horizon = min(horizon, weighted / rate)
    return {
        domain: 2 + int(min(budget_tokens, max(0, (horizon - cursor[domain].clock) * shares[domain])))
        for domain in domains
    }


def _next_chunks(split: Split, upcoming: Iterator[_Spans], position: Position, tokens: int, seq_len: int) -> _Spans:
    """A domain's chunks from `position` on, enough to hold `tokens`."""
    tables: list[_Spans] = []
    skip = 0
    while tokens > 0:
        table = next(upcoming)
        if not tables:
            first, last = table.slot.searchsorted([position.slot, position.slot + 1]).tolist()
            first += int((table.offset[first:last] + table.length[first:last]).searchsorted(position.offset, "right"))
            skip = position.offset - int(table.offset[first]) if first < last else 0
            table, tokens = table[first:], tokens + skip
        if len(table):
            totals = table.length.cumsum()
            tables.append(table[: int(totals.searchsorted(tokens)) + 1])
            tokens -= int(totals[-1])
    return _shorten(split, _Spans.join(tables), skip, seq_len)
