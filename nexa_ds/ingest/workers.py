"""Process pools whose results come in the order of their tasks."""

import gc
import multiprocessing
import os
import resource
import signal
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import psutil

from nexa_ds.errors import NexaError
from nexa_ds.storage.scratch import scratch_folder

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")
_Tag = TypeVar("_Tag")
SECONDS_A_FILE = 120  # of CPU time
BYTES_A_FILE = 4 * 2**30
_work: Callable[[Any], Any]  # of a worker process


def in_order(
    tasks: Iterable[tuple[_Task, _Tag]], work: Callable[[_Task], _Result], workers: int
) -> Iterator[tuple[_Result, _Tag]]:
    """Yield each task's result with its tag. Only a few per worker are in memory at once."""
    waiting: deque[tuple[Future[_Result], _Tag]] = deque()
    pool = _pool(work, workers)
    try:
        for task, tag in tasks:
            waiting.append((pool.submit(_run, task), tag))
            if len(waiting) > 4 * workers:
                future, oldest = waiting.popleft()
                yield future.result(), oldest
        for future, oldest in waiting:
            yield future.result(), oldest
    except BrokenProcessPool as error:
        raise NexaError("A tokenizer process died, perhaps out of memory. Run again with fewer --workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)


class GuardedWorkers(Generic[_Task, _Result]):
    """Parses files ahead of their use, in processes with limits, since a parser can crash or hang on a bad file."""

    def __init__(self, work: Callable[[_Task], _Result], workers: int) -> None:
        self._work, self._workers = work, workers
        self._pool: ProcessPoolExecutor | None = None
        self._scratch = ""  # the workers' temporary files, which a killed one leaves
        self._cleanup = ExitStack()

    def results(self, tasks: Iterable[_Task | None]) -> Iterator[_Result | None]:
        """Yield each task's result. It is None for no task, or for one that kills its process when tried alone."""
        waiting: deque[tuple[_Task | None, Future[_Result] | None]] = deque()
        for task in tasks:
            waiting.append((task, self._submit(task)))
            if len(waiting) > 4 * self._workers:
                yield self._oldest(waiting)
        while waiting:
            yield self._oldest(waiting)

    def close(self) -> None:
        if self._pool:
            for process in list(self._pool._processes.values()):  # one may be minutes from its end
                process.kill()
            self._pool.shutdown(cancel_futures=True)
            self._cleanup.close()
        self._pool = None

    def _submit(self, task: _Task | None) -> Future[_Result] | None:
        if task is None:
            return None
        if not self._pool:
            self._scratch = str(self._cleanup.enter_context(scratch_folder()))
            self._pool = _pool(self._work, self._workers)
        try:
            return self._pool.submit(_run_within_limits, task, self._scratch)
        except BrokenProcessPool as error:
            failed = Future[_Result]()
            failed.set_exception(error)
            return failed

    def _oldest(self, waiting: deque[tuple[_Task | None, Future[_Result] | None]]) -> _Result | None:
        task, future = waiting.popleft()
        if future is None or not _has_died(future):
            return future.result() if future else None
        self.close()
        alone = self._submit(task)
        assert alone
        if has_died := _has_died(alone):
            self.close()
        for index, (other, _) in enumerate(list(waiting)):
            waiting[index] = other, self._submit(other)
        return None if has_died else alone.result()


def _has_died(future: Future[Any]) -> bool:
    return future.cancelled() or isinstance(future.exception(), BrokenProcessPool | MemoryError)


def _pool(work: Callable[[Any], Any], workers: int) -> ProcessPoolExecutor:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work, os.getpid()))
    gc.freeze()  # a worker must not collect its parent's garbage, whose destructors may need threads that it lacks
    try:
        pool.submit(int)  # the first task forks every worker
    finally:
        gc.unfreeze()
    return pool


def _start_worker(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _run(task: Any) -> Any:
    return _work(task)


def _run_within_limits(task: Any, scratch: str) -> Any:
    tempfile.tempdir = scratch
    wanted, most = psutil.Process().memory_info().vms + BYTES_A_FILE, resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (wanted if most < 0 else min(wanted, most), most))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, SECONDS_A_FILE)
    return _work(task)
