"""Recover from running out of memory (OOM): save the last finished step, and re-execute the ranks with a remedy.

Retrying inside the process cannot work in general, since the other ranks already wait in a collective of the
failed micro-batch. Their watchdog threads therefore do the saving, which needs no collective of the engine.
Copying from a GPU that is stuck in that collective may block too, so the save has a time limit.
"""

import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from nexa_ds.cluster.ranks import ATTEMPT
from nexa_ds.cluster.threads import deadline, wait_for
from nexa_ds.errors import NexaError
from nexa_ds.storage.files import write_json
from nexa_ds.terminal import say

# The remedies, as environment variables of the restarted ranks.
MICRO_TOKENS_CAP = "NEXA_MICRO_TOKENS_CAP"
RETURN_FREED_PAGES = "NEXA_RETURN_FREED_PAGES"
_PATIENCE_SECONDS = 900.0
_ASK_SECONDS = 0.5
_MESSAGES = (
    "out of memory",
    "ALLOC_FAILED",
    "allocate memory",
    "not enough memory",
    "bad_alloc",
    "could not create a primitive",
    "could not execute a primitive",
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error from PyTorch, CUDA, oneDNN or Python is a failed allocation."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in _MESSAGES)


class Rescue:
    """Makes every rank save and restart when one runs out of memory. A file in `notes` says how.

    `save` stores this rank's state from before the current step, within `patience_seconds`. `fail` ends the process.
    """

    def __init__(
        self,
        notes: Path,
        save: Callable[[str], None],
        fail: Callable[[NexaError], NoReturn],
        patience_seconds: float | None = None,
    ) -> None:
        self._patience_seconds = patience_seconds or _PATIENCE_SECONDS
        self._note, self._save, self._fail = notes / "out-of-memory", save, fail
        self._once = threading.Lock()
        self.step_in_progress: int | None = None
        self._store: Any = None  # the ranks' key-value store, under a prefix for this run
        self._asking = threading.Thread(target=self._keep_asking, name="nexa-rescue", daemon=True)
        self._closed, self._is_announced = threading.Event(), False

    def start(self, remedy: dict[str, str], message: str) -> NoReturn:
        """Tell the other ranks of an OOM, save, and restart with the variables in `remedy`. Without any, stop."""
        write_json(self._note, {"step": self.step_in_progress, "remedy": remedy, "message": message})
        if self._store:
            with contextlib.suppress(RuntimeError):
                self._store.set(self._note.name, "")
        self._carry_out(remedy, message)

    def listen(self, store: Any) -> None:
        """Watch `store` for another rank's OOM.

        That has a thread of its own: a stopped rank 0 never answers, and the watchdog must go on to report it. The
        thread starts now, because starting one can hang once memory has run out.
        """
        self._store = store
        self._asking.start()

    def poll(self) -> None:
        """Read the note only once the store announces it, so that the ranks do not keep shared storage busy."""
        if self._is_announced:
            self.join_if_started()

    def close(self) -> None:
        self._closed.set()
        wait_for(self._asking)

    def _keep_asking(self) -> None:
        while not self._is_announced and not self._closed.wait(_ASK_SECONDS):
            if self.step_in_progress:
                self._ask()

    def _ask(self) -> None:
        try:
            self._is_announced = self._store.check([self._note.name])
        except RuntimeError:  # rank 0 has restarted already, and its store is gone
            self._is_announced = True

    def join_if_started(self) -> None:
        """If another rank ran out of memory in this step, do as it does."""
        if self.step_in_progress and self._note.exists():
            note = json.loads(self._note.read_bytes())
            if note["step"] == self.step_in_progress:
                self._carry_out(note["remedy"], note["message"])

    def _carry_out(self, remedy: dict[str, str], message: str) -> NoReturn:
        self._once.acquire()  # the second thread to come waits here until the process ends

        def go_on_unsaved(cause: str) -> NoReturn:
            say(f"nexa: The save after running out of memory {cause}. The steps since the last checkpoint are lost.")
            self._restart(remedy, message)

        seconds = self._patience_seconds
        try:
            with deadline(seconds, lambda: go_on_unsaved(f"did not finish in {seconds:g} s")):
                self._save(message if remedy else "Out of memory: saving the last finished step.")
        except NexaError as error:
            self._fail(error)
        except (RuntimeError, MemoryError) as error:  # as when another rank has given up first
            go_on_unsaved(f"failed ({error!r:.200})")
        self._restart(remedy, message)

    def _restart(self, remedy: dict[str, str], message: str) -> NoReturn:
        if not remedy:
            self._fail(NexaError(message))
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, descriptor <= 2)
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        changes = remedy | {ATTEMPT: os.environ.get(ATTEMPT, "") + "+"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | changes)


class SaveAndRaise(Rescue):
    """A rescue for a caller's process, which must be neither restarted nor ended."""

    def __init__(self, notes: Path, save: Callable[[str], None]) -> None:
        super().__init__(notes, save, _raise)
        self._has_saved = False

    def _carry_out(self, remedy: dict[str, str], message: str) -> NoReturn:
        with self._once:
            if not self._has_saved:
                self._save("Out of memory: saving the last finished step.")
                self._has_saved = True
        _raise(NexaError(message))


def _raise(error: NexaError) -> NoReturn:
    raise error
