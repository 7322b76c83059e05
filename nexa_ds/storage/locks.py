"""File locks that the kernel frees when their holder dies."""

import errno
import fcntl
import os
import socket
import struct
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from nexa_ds.errors import InputError

_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)  # C's struct flock


@contextmanager
def exclusive(directory: Path, patience_seconds: float = 0.0, name: str = ".lock") -> Iterator[None]:
    """Lock a directory against other jobs, through its file `name`. The kernel unlocks it if the holder dies."""
    deadline = time.monotonic() + patience_seconds
    while True:
        directory.mkdir(parents=True, exist_ok=True)
        with open(directory / name, "a+", errors="replace") as lock:
            if _try_to_lock(lock, directory):
                if not _is_at(lock.fileno(), directory / name):  # its last holder has moved or deleted it
                    continue
                lock.truncate(0)
                lock.write(f"process {os.getpid()} on {socket.gethostname()}\n")
                lock.flush()
                yield
                return
            if time.monotonic() >= deadline:
                lock.seek(0)
                raise InputError(
                    f"{directory} is in use by another job ({lock.read().strip()}). "
                    "Wait for it, stop it, or choose another --out."
                )
        time.sleep(0.1)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


class Lease:
    """A lock on an existing file, which readers share, until it is closed or dropped. It never waits.

    `is_refused` says that another holds it. A missing file, or a file system without locks, refuses nobody.
    """

    def __init__(self, path: Path | None = None, is_shared: bool = True) -> None:
        self.is_refused, self._closers = False, []
        if path:
            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY if is_shared else os.O_WRONLY)
                self._closers.append(weakref.finalize(self, os.close, descriptor))
                request = struct.pack("h", fcntl.F_RDLCK if is_shared else fcntl.F_WRLCK) + _WHOLE_FILE[2:]
                self.is_refused = _attempt(lambda: fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)) is False

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, ()

    def close(self) -> None:
        for close in self._closers:
            close()


def is_locked(lock: Path) -> bool:
    """Whether a job holds the lock of `exclusive`. Asking takes no lock, so it never turns a job away."""
    with suppress(OSError), open(lock, "rb") as file:
        return struct.unpack_from("h", fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE))[0] != fcntl.F_UNLCK
    return False


def _try_to_lock(file: IO[str], directory: Path) -> bool:
    """An `fcntl` lock holds across nodes, where `flock` is local to one (GPFS) or refused (Cray DVS).

    The OFD kind belongs to the open file, not the process, so it also excludes other threads, outlasts other
    descriptors of the file, and ends at exec.
    """
    is_free = _attempt(lambda: fcntl.fcntl(file, fcntl.F_OFD_SETLK, _WHOLE_FILE))
    if is_free is None:
        raise InputError(
            f"{directory} is on a file system without locks, so two jobs could overwrite each other. "
            "Choose another --out, or have it mounted with the flock option."
        )
    return is_free


def _attempt(lock: Callable[[], object]) -> bool | None:
    """Try to take a lock. Returns whether it was free, or None if the file system has no such locks."""
    try:
        lock()
    except OSError as error:
        return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
    return True
