"""Adaptive load balancing and micro-batch sizing. Ranks see the same timings, so they agree without communication."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import mean

import numpy as np

from nexa_ds.batching.split import assign_micro_batches, assign_workers, chunk_cost
from nexa_ds.batching.tuning import (
    STRAGGLER_STEPS,
    Pace,
    SizeSearch,
    largest_within,
    size_ladder,
    update_paces,
    update_search,
)
from nexa_ds.config.nexa_section import Batch
from nexa_ds.corpus.chunks import Chunk
from nexa_ds.dispatch.dataloader import MAX_DEPTH
from nexa_ds.dispatch.stored import StoredChunks, chunk_lengths


@dataclass(frozen=True)
class _OwnShare:
    """Maps a global batch's chunk lengths to one worker's chunk indices. Immutable, so any thread can call it."""

    worker: int
    speeds: tuple[float, ...]
    attention_tokens: float

    def __call__(self, lengths: np.ndarray) -> np.ndarray:
        order, counts = _shares(lengths.tobytes(), self.speeds, self.attention_tokens)
        return order[counts[: self.worker].sum() :][: counts[self.worker]]


@lru_cache(MAX_DEPTH + 2)  # a batch is balanced once for prefetching, and again for training
def _shares(lengths: bytes, speeds: tuple[float, ...], attention_tokens: float) -> tuple[np.ndarray, np.ndarray]:
    return assign_workers(np.frombuffer(lengths, np.int64), speeds, attention_tokens)


class Shaper:
    """Splits each global batch over data-parallel workers and into micro-batches, and tunes both from timings.

    `names` labels the workers in messages, and `worker` is this one's index. The search for a micro-batch size starts
    at `start_tokens` and stays within `cap_tokens`.
    """

    def __init__(
        self,
        batch: Batch,
        names: Sequence[str],
        worker: int,
        attention_tokens: float,
        start_tokens: float,
        cap_tokens: float,
    ) -> None:
        self._batch, self._names, self._worker, self._attention_tokens = batch, names, worker, attention_tokens
        ladder = size_ladder(batch.seq_len, batch.tokens // len(names) + batch.seq_len * (len(names) > 1))
        if batch.micro_tokens != "auto":
            ladder = [size for size in ladder if size < batch.micro_tokens] + [batch.micro_tokens]
            start_tokens = batch.micro_tokens
        self._ladder = [size for size in ladder if size <= cap_tokens] or ladder[:1]
        self._search = SizeSearch(largest_within(self._ladder, start_tokens))
        self._paces = [Pace()] * len(names)
        self._costs = [0.0] * len(names)
        self.share_tokens = [0] * len(names)  # per worker, in the latest batch
        self.largest_tokens = 0  # of any micro-batch in the latest batch

    @property
    def micro_tokens(self) -> int:
        return self._search.size

    @property
    def own_share(self) -> _OwnShare:
        """A selector of the chunks that `micro_batches` gives this worker, valid until a worker's speed changes."""
        return _OwnShare(self._worker, tuple(pace.speed for pace in self._paces), self._attention_tokens)

    def micro_batches(self, chunks: Sequence[Chunk]) -> list[Sequence[Chunk]]:
        """Split a global batch, and return this worker's micro-batches for gradient accumulation."""
        lengths, workers = chunk_lengths(chunks), len(self._names)
        order, counts = _shares(lengths.tobytes(), self.own_share.speeds, self._attention_tokens)
        lengths, owners = lengths[order], np.arange(workers).repeat(counts)
        self._costs = np.bincount(owners, chunk_cost(lengths, self._attention_tokens), workers).tolist()
        self.share_tokens = np.bincount(owners, lengths, workers).astype(int).tolist()
        micros, self.largest_tokens = assign_micro_batches(lengths, counts, self.micro_tokens, self._worker)
        if isinstance(chunks, StoredChunks):
            return [chunks.take(order[micro]) for micro in micros]
        return [[chunks[index] for index in order[micro]] for micro in micros]

    def adapt(
        self, busy_seconds: Sequence[float], step_seconds: float, cpu_loads: Sequence[float], limit_tokens: float
    ) -> list[tuple[str, str]]:
        """Retune from the latest batch's timings. Returns (event kind, message) for each change."""
        decisions = self._rebalance(busy_seconds)
        if self._batch.micro_tokens == "auto":
            seconds_per_cost = step_seconds / sum(self._costs)
            self._search, reason = update_search(
                self._search, self._ladder, limit_tokens, seconds_per_cost, mean(cpu_loads)
            )
            if reason:
                decisions.append(("shape", f"Micro-batches of up to {self.micro_tokens:,} tokens: {reason}"))
        return decisions

    def _rebalance(self, busy_seconds: Sequence[float]) -> list[tuple[str, str]]:
        before, self._paces = self._paces, update_paces(self._paces, self._costs, busy_seconds)
        decisions = []
        for name, old, new in zip(self._names, before, self._paces, strict=True):
            if new.speed != old.speed:
                decisions.append(("balance", f"{name} gets {new.speed:.2f} of a normal load: its measured speed"))
            if new.slow_steps == STRAGGLER_STEPS:
                message = f"{name} has run at {new.speed:.0%} of the others' speed for {STRAGGLER_STEPS} steps"
                decisions.append(("straggler", f"{message}. Look for other jobs on it, or exclude the node."))
        return decisions
