"""Decide when to save and stop: on a signal, before a time limit, or when the launcher is gone."""

import math
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path

import psutil

from nexa_ds.cluster.launcher import launcher_processes

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
SUPERVISOR = "NEXA_SUPERVISOR"  # a folder through which `nexa pretrain` and its ranks talk
_STARTED = "NEXA_STARTED"
_MARGIN_SECONDS = 5.0


class Stop(IntEnum):
    """Why a rank wants to stop."""

    NONE = 0
    SIGNAL = 1
    TIME_LIMIT = 2
    LAUNCHER_GONE = 3


def handled_signals() -> list[signal.Signals]:
    """List the signals that mean "save and stop". Under `nohup` a hang-up stays ignored."""
    return [number for number in SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]


def job_started() -> float:
    """Return the time at which this job began, which restarted ranks inherit."""
    return float(os.environ.setdefault(_STARTED, str(time.time())))


class StopRequest:
    """Notes this rank's reasons to stop. It interrupts nothing: the ranks compare reasons after each step.

    With `take_signals` it handles signals for the rest of the process.
    """

    def __init__(self, take_signals: bool = True) -> None:
        self._signalled = False
        self._launchers = launcher_processes()
        self._deadline = math.inf
        self.started = job_started() if take_signals else time.time()
        for number in handled_signals() if take_signals else ():
            signal.signal(number, self.note_signal)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle signals within this block, except those that the program handles or ignores itself."""
        found = {number: signal.getsignal(number) for number in SIGNALS}
        taken = [number for number in SIGNALS if found[number] in (signal.SIG_DFL, signal.default_int_handler)]
        if threading.current_thread() is not threading.main_thread():  # Python lets no other thread set a handler
            taken = []
        for number in taken:
            signal.signal(number, self.note_signal)
        try:
            yield
        finally:
            for number in taken:
                signal.signal(number, found[number])

    def note_signal(self, *_: object) -> None:
        self._signalled = True  # launchers send several signals in a row, so a second one must not mean "abort"

    def take_signal(self) -> bool:
        """Return whether a signal has come, and forget it."""
        signalled, self._signalled = self._signalled, False
        return signalled

    def set_time_limit(self, minutes: float, ask_slurm: bool) -> None:
        """Stop within `minutes` of the start (0 for no limit), and before SLURM ends the job."""
        own = self.started + 60 * minutes if minutes else math.inf
        self._deadline = min(own, _slurm_deadline() if ask_slurm else math.inf)

    def reason(self, seconds_needed: float = 0.0) -> Stop:
        """Return why to stop now, if at all. `seconds_needed` is the time for one more step and a save."""
        if self._signalled or (SUPERVISOR in os.environ and Path(os.environ[SUPERVISOR], "stop").exists()):
            return Stop.SIGNAL
        if time.time() + 2 * seconds_needed + _MARGIN_SECONDS >= self._deadline:
            return Stop.TIME_LIMIT
        return Stop.NONE if all(map(_is_alive, self._launchers)) else Stop.LAUNCHER_GONE


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def parse_time_left(text: str) -> float:
    """Return the seconds in squeue's [days-][hours:]minutes:seconds; infinite for UNLIMITED and the like."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text.strip())
    units = (86_400, 3600, 60, 1)
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), units, strict=True)) if match else math.inf


def _slurm_deadline() -> float:
    if "SLURM_JOB_ID" not in os.environ:
        return math.inf
    try:
        command = ["squeue", "--noheader", "--jobs", os.environ["SLURM_JOB_ID"], "--format", "%L"]
        return time.time() + parse_time_left(
            subprocess.check_output(command, text=True, timeout=30, stderr=subprocess.DEVNULL)
        )
    except (OSError, subprocess.SubprocessError):  # containers often lack SLURM's commands
        return float(os.environ.get("SLURM_JOB_END_TIME", math.inf))
