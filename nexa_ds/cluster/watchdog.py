"""End a job that has stopped making progress, and name the rank that holds it up."""

import contextlib
import faulthandler
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from nexa_ds.cluster.ranks import World

_POLL_SECONDS = 0.5


def culprits(collectives: Mapping[int, int], size: int) -> list[int]:
    """From how many collectives each stalled rank has entered. A silent rank is frozen; otherwise the last one in."""
    silent = [rank for rank in range(size) if rank not in collectives]
    return silent or [rank for rank in range(size) if collectives[rank] == min(collectives.values())]


class Watchdog:
    """Stalled ranks leave notes in `notes`, a shared folder, since collectives are what no longer works."""

    def __init__(self, world: World, notes: Path, hang_seconds: float, report: Callable[[str], None]) -> None:
        self._world, self._notes, self._hang_seconds, self._report = world, notes, hang_seconds, report
        self._note = notes / f"stalled-{world.team.rank}"
        self._idle_seconds = 0.0
        self._closed = threading.Event()
        self.on_poll: Callable[[], None] = lambda: None
        threading.Thread(target=self._watch, name="nexa-watchdog", daemon=True).start()

    def tick(self) -> None:
        self._idle_seconds = 0.0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For work that may take any time."""
        self._idle_seconds = -math.inf
        try:
            yield
        finally:
            self.tick()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        noted = False
        while not self._closed.wait(_POLL_SECONDS):
            self.on_poll()
            self._idle_seconds += _POLL_SECONDS  # counted, not read off a clock: a suspended job has not hung
            with contextlib.suppress(OSError):  # a full disk must not keep the job alive
                if self._idle_seconds > self._hang_seconds / 2:
                    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
                    self._note.write_text(str(sum(group._get_sequence_number_for_group() for group in groups)))
                    noted = True
                elif noted:
                    self._note.unlink()
                    noted = False
            if self._idle_seconds > self._hang_seconds:
                self._end_job()

    def _end_job(self) -> None:
        world, rank = self._world, self._world.team.rank
        try:
            notes = {
                int(path.name.split("-")[1]): int(path.read_text() or 2**62) for path in self._notes.glob("stalled-*")
            }
            hung = culprits(notes, world.team.size)
            self._report(
                f"No progress for {self._hang_seconds:g} s: {', '.join(map(world.name, hung))} hung. Run the same "
                "command to resume. If steps really take this long, raise nexa.guard.hang_seconds."
            )
            if rank in hung:
                faulthandler.dump_traceback(sys.__stderr__ or 2)
            for other in set(hung) - set(notes) - {rank}:
                if world.hosts[other] == world.hosts[rank]:  # a stopped process heeds no other signal
                    os.kill(world.pids[other], signal.SIGKILL)
        finally:
            os._exit(1)
