"""The CPU dispatcher: a dataloader that prefetches global batches, and tunes its threads from measured I/O."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from nexa_ds.cluster.threads import wait_for
from nexa_ds.dispatch.order import Position, Shuffled, Step, plan_batch
from nexa_ds.dispatch.schedule import Mixtures, on_new_shares
from nexa_ds.dispatch.spans import Spans, stable_order
from nexa_ds.dispatch.stored import ChunkText

MAX_WORKERS, MAX_DEPTH = 32, 16
_TUNE_EVERY_STEPS = 4
_LARGE_STEP_SLOTS, _MAX_GROUP_SLOTS = 128, 2048

_Selection = Callable[[np.ndarray], np.ndarray]  # from a step's lengths to the indices of some of its chunks


class IoPlan(NamedTuple):
    """The dataloader's prefetch settings."""

    workers: int = 2
    read_ahead: int = 4  # reads of slots that are started before they are needed
    depth: int = 2  # batches kept in the queue


class IoLoad(NamedTuple):
    """I/O and utilisation over the last few steps."""

    step_seconds: float  # without waits
    wait_seconds: float  # per step
    read_seconds: float  # all of a step's reads, added up
    slowest_read_seconds: float
    host_load: float  # 0 to 1
    device_load: float  # 0 to 1


def tune_io(plan: IoPlan, load: IoLoad) -> tuple[IoPlan, str]:
    """Return the next settings, and the reason for any change. They grow at once, and shrink only with ample slack."""
    step = max(load.step_seconds, 1e-3)
    busy_readers = load.read_seconds / step
    workers = min(MAX_WORKERS, max(1, math.ceil(3 * busy_readers)))
    depth = min(MAX_DEPTH, 2 + int(3 * load.slowest_read_seconds / step))
    # A device that stays busy has enough work queued to hide a short wait.
    starved = load.wait_seconds > (0.05 if load.device_load > 0.98 else 0.005) * step
    if starved and busy_readers > 0.1:
        workers, depth = max(workers, min(MAX_WORKERS, 2 * plan.workers)), max(depth, min(MAX_DEPTH, plan.depth + 1))
    if workers > plan.workers or depth > plan.depth:
        workers, depth = max(workers, plan.workers), max(depth, plan.depth)
        reason = (
            f"reads take {load.read_seconds * 1e3:.0f} ms a step, "
            f"the slowest {load.slowest_read_seconds * 1e3:.0f} ms, "
            f"and training waits {load.wait_seconds * 1e3:.1f} ms"
        )
        return IoPlan(workers, 4 * workers, depth), reason
    if not starved and load.host_load > 0.9 and 4 * workers <= plan.workers:
        return IoPlan(2 * workers, 8 * workers, plan.depth), f"the host is {load.host_load:.0%} busy and reads keep up"
    return plan, ""


@dataclass
class _Queued:
    """A planned step, and the reads of its tokens."""

    step: Step
    is_requested: np.ndarray  # [chunks]
    selection: _Selection | None = None  # the last one whose tokens were requested
    reads: list[Future[list[ChunkText]]] = field(default_factory=list)


class DataLoader:
    """The dataloader: prefetches global batches on background threads, and yields them in order from `cursor`.

    `shares` is the domain mixture, which `phases` replace from their steps on. `sizes` maps a step to its batch size
    and sequence length in tokens. Batches are planned from chunk lengths alone, and only the tokens that `select`
    names are prefetched.
    """

    def __init__(
        self,
        order: Shuffled,
        shares: Sequence[float],
        sizes: Callable[[int], tuple[int, int]],
        cursor: Sequence[Position],
        steps: range,
        phases: Mapping[int, Sequence[float]] | None = None,
    ) -> None:
        self._order, self._shares, self._sizes, self._steps = order, shares, sizes, steps
        self._mixtures = Mixtures(shares, phases or {})
        self.plan = IoPlan()
        self.wait_seconds = 0.0  # for the latest step
        self._pool, self._pool_size = ThreadPoolExecutor(self.plan.workers, "nexa-read"), self.plan.workers
        self._pool_lock = threading.Lock()
        self._reads: list[dict[int, Future[Any]]] = [{} for _ in shares]  # by domain and group of slots
        self._group_slots = [1] * len(shares)
        if steps:
            step_slots = sizes(steps[-1])[0] / order.split.seq_len
            every = zip(shares, *self._mixtures.phases.values(), strict=True)
            self._group_slots = [_group_slots(step_slots, max(own)) for own in every]
        self._selection: _Selection = lambda lengths: np.arange(len(lengths))
        self._latencies: deque[float] = deque(maxlen=100_000)
        self._window: list[tuple[float, float]] = []
        self._ready: deque[_Queued] = deque()
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._closed = False
        self._producer = threading.Thread(target=self._produce, args=(cursor,), name="nexa-dataloader", daemon=True)
        self._producer.start()

    def __iter__(self) -> Iterator[Step]:
        for _ in self._steps:
            started = time.perf_counter()
            with self._changed:
                self._changed.wait_for(lambda: self._ready or self._error)
                if self._error:
                    raise self._error
                waiting = list(self._ready)
                self._ready.popleft()
                self._changed.notify_all()
            for queued in waiting:
                self._request_tokens(queued)
            texts = [text for read in waiting[0].reads for text in read.result()]
            step = replace(waiting[0].step, chunks=waiting[0].step.chunks.holding(texts))
            self.wait_seconds = time.perf_counter() - started
            yield step

    def select(self, selection: _Selection) -> None:
        """Prefetch only these chunks of each batch, normally this rank's. Queued batches read what they then lack."""
        self._selection = selection

    def adapt(self, step_seconds: float, host_load: float, device_load: float) -> str:
        """Tune prefetching from a finished step's timings. Returns a description of any change, or ""."""
        self._window.append((step_seconds - self.wait_seconds, self.wait_seconds))
        if len(self._window) < _TUNE_EVERY_STEPS:
            return ""
        latencies = [self._latencies.popleft() for _ in range(len(self._latencies))]
        work, waits = zip(*self._window, strict=True)
        count = len(self._window)
        self._window.clear()
        load = IoLoad(
            min(work), sum(waits) / count, sum(latencies) / count, max(latencies, default=0), host_load, device_load
        )
        self.plan, reason = tune_io(self.plan, load)
        plan = self.plan
        return reason and f"{plan.workers} readers, {plan.read_ahead} reads ahead, {plan.depth} steps queued: {reason}"

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        with self._pool_lock:
            self._pool.shutdown(wait=False, cancel_futures=True)
        wait_for(self._producer)

    def _produce(self, cursor: Sequence[Position]) -> None:
        try:
            for number in self._steps:
                self._shares = self._mixtures.at(number)
                cursor = on_new_shares(cursor) if self._mixtures.changes_at(number) else cursor
                step = plan_batch(number, cursor, self._shares, *self._sizes(number), self._order.split, self._upcoming)
                cursor, queued = step.cursor, _Queued(step, np.zeros(len(step.chunks), bool))
                self._request_tokens(queued)
                self._move_to(cursor)
                with self._changed:
                    self._ready.append(queued)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: len(self._ready) < self.plan.depth or self._closed)
                    if self._closed:
                        return
        except BaseException as error:  # raised again on the training thread
            self._fail(error)

    def _upcoming(self, domain: int, slot: int) -> Iterator[Spans]:
        return (self._fetch(domain, group) for group in itertools.count(slot // self._group_slots[domain]))

    def _fetch(self, domain: int, group: int) -> Spans:
        """Wait for a group of slots. If it is ready, prefetch only after planning, to avoid contention for the GIL."""
        reads = self._reads[domain]
        if group not in reads or not reads[group].done():
            self._read_ahead(domain, group)
        return reads[group].result()

    def _move_to(self, cursor: Sequence[Position]) -> None:
        """Drop the groups of slots behind the cursor, and prefetch from it."""
        for domain, position in enumerate(cursor):
            if self._shares[domain]:
                first = position.slot // self._group_slots[domain]
                self._reads[domain] = {group: read for group, read in self._reads[domain].items() if group >= first}
                self._read_ahead(domain, first)

    def _read_ahead(self, domain: int, group: int) -> None:
        size = self._group_slots[domain]
        for ahead in range(group, group + 1 + math.ceil(self.plan.read_ahead * self._shares[domain])):
            if ahead not in self._reads[domain]:
                self._reads[domain][ahead] = self._submit(self._order.locate, domain, ahead * size, size)

    def _request_tokens(self, queued: _Queued) -> None:
        chunks, selection = queued.step.chunks, self._selection
        if queued.selection == selection:
            return
        wanted = selection(chunks.spans.length)
        missing = wanted[~queued.is_requested[wanted]]
        queued.selection, queued.is_requested[missing] = selection, True
        missing = missing[stable_order(chunks.spans.shard[missing])]  # each shard in a read adds overhead
        pieces = np.array_split(missing, math.ceil(self.plan.workers / 2))  # the other readers locate chunks
        queued.reads += [self._submit(chunks.read, piece) for piece in pieces if len(piece)]

    def _submit(self, read: Callable[..., Any], *arguments: object) -> Future[Any]:
        with self._pool_lock:
            if self._pool_size != self.plan.workers and not self._closed:
                self._pool.shutdown(wait=False)
                self._pool_size = self.plan.workers
                self._pool = ThreadPoolExecutor(self._pool_size, "nexa-read")
            return self._pool.submit(self._timed_read, read, *arguments)

    def _timed_read(self, read: Callable[..., Any], *arguments: object) -> Any:
        started = time.perf_counter()
        try:
            return read(*arguments)
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._latencies.append(time.perf_counter() - started)

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()


def _group_slots(step_slots: float, share: float) -> int:
    """How many of a domain's slots to locate in one read: at most what four steps take.

    A group costs little more CPU time than one slot, but its slots wait for storage one by one. So a small step,
    whose CPU time hardly matters, is spread over several groups.
    """
    wanted = step_slots if step_slots >= _LARGE_STEP_SLOTS else step_slots / 4
    return math.ceil(min(wanted, 4 * step_slots * share, _MAX_GROUP_SLOTS)) or 1
