"""Steps, read ahead on other threads and delivered in order."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from nexa_ds.corpus.chunks import Chunk
from nexa_ds.dispatch.order import Position, ReadSlot, Step, plan_step
from nexa_ds.dispatch.tuner import IoLoad, IoPlan, tune_io

_TUNE_EVERY_STEPS = 4


class Feed:
    """`sizes` gives a step's token budget and longest chunk."""

    def __init__(
        self,
        read: ReadSlot,
        shares: Sequence[float],
        sizes: Callable[[int], tuple[int, int]],
        cursor: Sequence[Position],
        steps: range,
    ) -> None:
        self._read, self._shares, self._sizes, self._steps = read, shares, sizes, steps
        self.plan = IoPlan()
        self.wait_seconds = 0.0  # for the latest step
        self._pool, self._pool_size = ThreadPoolExecutor(self.plan.workers, "nexa-read"), self.plan.workers
        self._reads: dict[tuple[int, int], Future[list[Chunk]]] = {}
        self._latencies: deque[float] = deque(maxlen=100_000)
        self._window: list[tuple[float, float]] = []
        self._ready: deque[Step] = deque()
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._closed = False
        self._producer = threading.Thread(target=self._produce, args=(cursor,), name="nexa-feed", daemon=True)
        self._producer.start()

    def __iter__(self) -> Iterator[Step]:
        for _ in self._steps:
            started = time.perf_counter()
            with self._changed:
                self._changed.wait_for(lambda: self._ready or self._error)
                if self._error:
                    raise self._error
                step = self._ready.popleft()
                self.wait_seconds = time.perf_counter() - started
                self._changed.notify_all()
            yield step

    def adapt(self, step_seconds: float, host_load: float, device_load: float) -> str:
        """Let the tuner see a finished step. Returns its decision, if it made one."""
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
        return reason and f"{plan.workers} readers, {plan.read_ahead} slots ahead, {plan.depth} steps queued: {reason}"

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _produce(self, cursor: Sequence[Position]) -> None:
        try:
            for number in self._steps:
                step = plan_step(number, cursor, self._shares, *self._sizes(number), self._fetch)
                cursor = step.cursor
                with self._changed:
                    self._ready.append(step)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: len(self._ready) < self.plan.depth or self._closed)
                    if self._closed:
                        return
        except BaseException as error:  # raised again on the training thread
            self._fail(error)

    def _fetch(self, domain: int, nth: int) -> list[Chunk]:
        if self._pool_size != self.plan.workers:
            self._pool.shutdown(wait=False)
            self._pool_size = self.plan.workers
            self._pool = ThreadPoolExecutor(self._pool_size, "nexa-read")
        self._reads.pop((domain, nth - 1), None)
        for ahead in range(nth, nth + 1 + math.ceil(self.plan.read_ahead * self._shares[domain])):
            if (domain, ahead) not in self._reads:
                self._reads[domain, ahead] = self._pool.submit(self._timed_read, domain, ahead)
        return self._reads[domain, nth].result()

    def _timed_read(self, domain: int, nth: int) -> list[Chunk]:
        started = time.perf_counter()
        try:
            return self._read(domain, nth)
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._latencies.append(time.perf_counter() - started)

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()
