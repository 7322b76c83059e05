"""The data order: each global batch is a pure function of corpus, seed, mixture, schedule and cursor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nexa_ds.corpus.chunks import Chunk
from nexa_ds.corpus.store import Split
from nexa_ds.dispatch.shuffle import ABSENT, DomainHistory, DomainOrder
from nexa_ds.dispatch.spans import Spans, locate_chunks, shorten_spans
from nexa_ds.dispatch.stored import StoredChunks
from nexa_ds.errors import InputError, did_you_mean

_Upcoming = Callable[[int, int], Iterator[Spans]]  # (domain, slot) -> endless chunks, from that slot or earlier


class Position(NamedTuple):
    """The dataloader's resumable position in one domain. A slot is a window of `seq_len` tokens."""

    slot: int = 0  # slots finished, over all epochs
    offset: int = 0  # tokens taken from the current one
    clock: float = 0.0  # tokens taken / mixture share; the domain with the lowest is read next


@dataclass(frozen=True)
class Step:
    """The global batch of one training step, and the dataloader's position after it."""

    number: int
    chunks: StoredChunks
    cursor: tuple[Position, ...]  # by domain; kept here so that prefetching cannot move the saved position

    @property
    def tokens(self) -> int:
        return int(self.chunks.spans.length.sum())

    @property
    def squared_lengths(self) -> int:
        """The sum of squared chunk lengths, which sets the cost of attention."""
        return int(np.square(self.chunks.spans.length).sum())

    @property
    def predicted_tokens(self) -> int:
        """The number of tokens with a label."""
        return int(self.chunks.spans.predicted.sum())


def mixture_shares(domains: Sequence[str], tokens: Sequence[int], mixture: Mapping[str, float]) -> list[float]:
    """Return each domain's fraction of the training tokens: by size, or by `mixture`, where unlisted ones weigh 1."""
    for name in mixture:
        if name not in domains:
            raise InputError(f"nexa.data.mixture.{name} is not a domain of the corpus. {did_you_mean(name, domains)}")
    weights = [
        (mixture.get(name, 1.0) if mixture else size) * (size > 0) for name, size in zip(domains, tokens, strict=True)
    ]
    if not any(weights):
        raise InputError("No domain has both text and a weight. Give one a positive nexa.data.mixture weight.")
    return [weight / sum(weights) for weight in weights]


class Shuffled:
    """A split's slots in training order. Calling it reads one slot's text. `locate` finds the chunks of many."""

    def __init__(
        self, split: Split, seed: int, histories: Sequence[DomainHistory] = (), keys: Sequence[int | str] = ()
    ) -> None:
        """Without `histories`, each domain has one shuffle, which its entry in `keys` or else its index seeds."""
        self.split = split
        if histories:
            shards = split.identities
        else:  # one nameless run of slots, so that no file is read
            shards = [{"": slots * split.seq_len} for slots in split.slots]
            histories = list(map(DomainHistory.start, keys or range(len(shards)), shards))
        self._orders = [DomainOrder(*both, split.seq_len, seed) for both in zip(histories, shards, strict=True)]

    def __call__(self, domain: int, nth: int) -> list[Chunk]:
        slot = int(self._orders[domain].slots(nth, 1)[0])
        return [] if slot == ABSENT else self.split.read_slot(domain, slot)

    def locate(self, domain: int, first: int, count: int) -> Spans:
        """The chunks of the `count` slots that follow a domain's `first`, over the end of an epoch if need be."""
        slots = self._orders[domain].slots(first, count)
        if not len(present := np.flatnonzero(slots != ABSENT)):
            return Spans.zeros(0)
        spans = locate_chunks(self.split, domain, slots[present], 0)
        spans.slot = first + present[spans.slot]
        return spans


def validation_chunks(split: Split, tokens_per_domain: int | None, keys: Sequence[int | str] = ()) -> Iterator[Chunk]:
    """Sample the validation set, independently of the run's seed, from every domain that has validation text.

    `keys` seed each domain's sample in place of its index, so that a new domain does not change the others'.
    """
    read = Shuffled(split, 0, keys=keys)
    for domain, slots in enumerate(split.slots):
        taken = 0
        for nth in range(slots):
            yield from (found := read(domain, nth))
            taken += sum(len(chunk.tokens) for chunk in found)
            if tokens_per_domain and taken >= tokens_per_domain:
                break


def plan_batch(
    number: int,
    cursor: Sequence[Position],
    shares: Sequence[float],
    budget_tokens: int,
    seq_len: int,
    split: Split,
    upcoming: _Upcoming,
) -> Step:
    """Build a global batch from chunk lengths alone: take chunks until the next would exceed `budget_tokens`.

    The next chunk is always that of the domain with the lowest clock. One longer than `seq_len`, as in a warm-up, is
    split further.
    """
    wanted = _expected_tokens(cursor, shares, budget_tokens)
    while True:
        tables, clocks, lengths = [], [], []
        for domain, tokens in wanted.items():
            position = cursor[domain]
            table = _next_chunks(split, upcoming(domain, position.slot), position, tokens, seq_len)
            # `cumsum` adds in order, so it rounds as a loop does.
            clocks.append(np.concatenate([[position.clock], table.length / shares[domain]]).cumsum())
            tables += [table, Spans.zeros(1)]
            lengths.append(len(table) + 1)
        # A sentinel row, too long for any batch, follows each domain's chunks and stands for the rest.
        spans, clock, ends = Spans.join(tables), np.concatenate(clocks), np.cumsum(lengths)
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
        if row == refused:  # the cursor has moved on to this chunk's slot, to look at it
            positions[domain] = Position(int(spans.slot[row]), int(spans.offset[row]), float(clock[row]))
        elif taken[domain]:
            offset = int(spans.offset[row - 1] + spans.length[row - 1])
            positions[domain] = Position(int(spans.slot[row - 1]), offset, float(clock[row]))
    return Step(number, StoredChunks(split, chunks), tuple(positions))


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


def _next_chunks(split: Split, upcoming: Iterator[Spans], position: Position, tokens: int, seq_len: int) -> Spans:
    """A domain's chunks from `position` on, enough to hold `tokens`."""
    tables: list[Spans] = []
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
    return shorten_spans(split, Spans.join(tables), skip, seq_len)
