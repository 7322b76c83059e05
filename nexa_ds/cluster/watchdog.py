"""Detect a hung job, and name the rank that holds it up."""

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
from nexa_ds.cluster.threads import wait_for
from nexa_ds.errors import NexaError

_POLL_SECONDS = 0.5


def culprits(collectives: Mapping[int, int], size: int) -> list[int]:
    """Find the hung ranks: those that report nothing, or else those that have entered the fewest collectives."""
    silent = [rank for rank in range(size) if rank not in collectives]
    return silent or [rank for rank in range(size) if collectives[rank] == min(collectives.values())]


def _collectives_entered() -> int:
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups)


class Watchdog:
    """A thread that reports a hang after `hang_seconds` without a `tick`, and then ends the process if `may_exit`.

    Collectives no longer work by then, so stalled ranks write their progress to `notes`, a shared folder.
    """

    def __init__(
        self, world: World, notes: Path, hang_seconds: float, report: Callable[[str], None], may_exit: bool = True
    ) -> None:
        self._may_exit = may_exit
        self._world, self._notes, self._hang_seconds, self._report = world, notes, hang_seconds, report
        self._note = notes / f"stalled-{world.team.rank}"
        self._idle_seconds = 0.0
        self._closed = threading.Event()
        self.on_poll: Callable[[], None] = lambda: None
        self._thread = threading.Thread(target=self._watch, name="nexa-watchdog", daemon=True)
        self._thread.start()

    def tick(self) -> None:
        """Note that the rank is making progress."""
        self._idle_seconds = 0.0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Suspend hang detection, for work that may take any time."""
        self.pause()
        try:
            yield
        finally:
            self.tick()

    def close(self) -> None:
        self._closed.set()
        wait_for(self._thread)

    def pause(self) -> None:
        self._idle_seconds = -math.inf  # until the next tick

    def _watch(self) -> None:
        noted = reported = False
        while not self._closed.wait(_POLL_SECONDS):
            with contextlib.suppress(NexaError):  # the training thread raises it too
                self.on_poll()
            self._idle_seconds += _POLL_SECONDS  # counted, not read off a clock: a suspended job has not hung
            with contextlib.suppress(OSError):  # a full disk must not keep the job alive
                if self._idle_seconds > self._hang_seconds / 2:
                    draft = self._note.with_name(f".{self._note.name}")  # another rank may be reading the note
                    draft.write_text(str(_collectives_entered()))
                    draft.replace(self._note)
                    noted = True
                elif noted:
                    self._note.unlink()
                    noted = False
            if self._idle_seconds > self._hang_seconds and not reported:
                self._report_hang()
            reported = self._idle_seconds > self._hang_seconds

    def _report_hang(self) -> None:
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
            if not self._may_exit:
                return
            if rank in hung:
                faulthandler.dump_traceback(sys.__stderr__ or 2)
            for other in set(hung) - set(notes) - {rank}:
                if world.hosts[other] == world.hosts[rank]:  # a stopped process heeds no other signal
                    os.kill(world.pids[other], signal.SIGKILL)
        finally:
            if self._may_exit:
                os._exit(1)
