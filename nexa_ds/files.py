"""Crash-safe file writes, directory locks and the cache directory."""

import errno
import fcntl
import json
import os
import shutil
import socket
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from nexa_ds.errors import InputError

_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)  # C's struct flock


def sync(path: Path) -> None:
    """Flush a file's bytes, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Replace a file atomically: a reader sees the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.{socket.gethostname()}.{os.getpid()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Replace a JSON file atomically."""
    write_text(path, json.dumps(value, indent=1) + "\n")


def _write_page(path: Path, text: str) -> None:
    """Write a page where the user asked for it. A name that is not UTF-8 stays visible in it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8", "backslashreplace")


def publish(draft: Path, target: Path) -> None:
    """Rename a finished directory to `target`. An existing one is deleted only once the new one is in place."""
    sync(draft)
    replaced = target.with_name(f".{target.name}.replaced")
    shutil.rmtree(replaced, ignore_errors=True)
    if target.exists():
        target.rename(replaced)
    draft.rename(target)
    sync(target.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def is_vacant(path: Path) -> bool:
    """Whether `path` is missing or an empty directory."""
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


@contextmanager
def exclusive(directory: Path, patience_seconds: float = 0.0, name: str = ".lock") -> Iterator[None]:
    """Lock a directory against other jobs, through its file `name`. The kernel unlocks it if the holder dies."""
    directory.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + patience_seconds
    while True:
        with open(directory / name, "a+") as lock:
            if _try_to_lock(lock, directory):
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


def _is_locked(lock: Path) -> bool:
    """Whether a job holds the lock of `exclusive`. Asking takes no lock, so it never turns a job away."""
    with suppress(OSError), open(lock, "rb") as file:
        return struct.unpack_from("h", fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE))[0] != fcntl.F_UNLCK
    return False


def _try_to_lock(file: IO[str], directory: Path) -> bool:
    """Take both of Linux's kinds of lock, or the one that this file system has.

    An `fcntl` lock holds across nodes where `flock` is local to one (GPFS) or refused (Cray DVS). The OFD kind belongs
    to the open file, not the process, so it also excludes other threads, outlasts other descriptors of the file, and
    ends at exec. `flock` excludes jobs of earlier releases, which use only that.
    """

    def flock() -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    by_flock = _attempt(flock)
    if by_flock is False:
        return False
    if by_flock:  # where one kind is built on the other, as on NFS, the two could conflict
        fcntl.flock(file, fcntl.LOCK_UN)
    by_fcntl = _attempt(lambda: fcntl.fcntl(file, fcntl.F_OFD_SETLK, _WHOLE_FILE))
    if by_fcntl is False:
        return False
    by_flock = _attempt(flock)
    if by_fcntl is None and by_flock is None:
        raise InputError(
            f"{directory} is on a file system without locks, so two jobs could overwrite each other. "
            "Choose another --out, or have it mounted with the flock option."
        )
    return bool(by_fcntl or by_flock)


def _attempt(lock: Callable[[], object]) -> bool | None:
    """Try to take a lock. Returns whether it was free, or None if the file system has no such locks."""
    try:
        lock()
    except OSError as error:
        return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
    return True


def cache_directory() -> Path:
    """Return a writable cache folder: NEXA_CACHE or ~/.cache/nexa, or failing that a temporary one."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    wanted = Path(os.environ.get("NEXA_CACHE") or Path(base, "nexa"))
    has_no_home = wanted.parts[:1] == ("~",)  # as for a container's unnamed user
    return wanted if not has_no_home and _can_write_in(wanted) else _temporary_cache_directory()


def _temporary_cache_directory() -> Path:
    """This user's cache among the node's temporary files. Its name is fixed, so that a restart finds it again."""
    folder = Path(tempfile.gettempdir(), f"nexa-cache-{os.getuid()}")
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if found.st_uid == os.getuid() and not found.st_mode & 0o022:  # it holds code, so nobody else may write there
            return folder
    return Path(tempfile.mkdtemp(prefix="nexa-cache-"))


def _can_write_in(directory: Path) -> bool:
    """Make the directory and write a byte there, since permissions do not show a full disk or quota."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as trial:
            trial.write(b"0")
    except OSError:
        return False
    return True
