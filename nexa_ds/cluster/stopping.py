"""Reasons for this rank to want a stop. A handler only takes note; the ranks agree after each step."""

import math
import os
import re
import signal
import subprocess
import time
from enum import IntEnum
from pathlib import Path

import psutil

from nexa_ds.cluster.launcher import launcher_processes

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
SUPERVISOR = "NEXA_SUPERVISOR"  # a folder through which `nexa pretrain` and its ranks talk
_STARTED = "NEXA_STARTED"
_MARGIN_SECONDS = 5.0


class Stop(IntEnum):
    NONE = 0
    SIGNAL = 1
    TIME_LIMIT = 2
    LAUNCHER_GONE = 3


def handled_signals() -> list[signal.Signals]:
    """Under `nohup` a hang-up stays ignored."""
    return [number for number in SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]


def job_started() -> float:
    """Restarted ranks inherit it."""
    return float(os.environ.setdefault(_STARTED, str(time.time())))


class StopRequest:
    def __init__(self) -> None:
        self._signalled = False
        self._launchers = launcher_processes()
        self._deadline = math.inf
        job_started()
        # Launchers send several signals in a row, so a second one must not mean "abort".
        for number in handled_signals():
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))

    def set_time_limit(self, minutes: float, ask_slurm: bool) -> None:
        own = job_started() + 60 * minutes if minutes else math.inf
        self._deadline = min(own, _slurm_deadline() if ask_slurm else math.inf)

    def reason(self, seconds_needed: float = 0.0) -> Stop:
        """`seconds_needed` covers one more step and a save."""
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
    """Seconds in squeue's [days-][hours:]minutes:seconds; infinite for UNLIMITED and the like."""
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
