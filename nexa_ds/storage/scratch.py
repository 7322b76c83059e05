"""Folders outside the user's own: the cache, and temporary copies of text, which the next job removes after a kill."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nexa_ds.errors import InputError
from nexa_ds.storage.locks import exclusive

_PREFIX = "nexa-scratch-"
_CONTENT = "nexa-temporary-files"  # made once the lock is held, so a folder that is just being set up is never removed


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield an empty folder in TMPDIR that only this user can read, and remove it afterwards."""
    remove_abandoned_scratch()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        with suppress(InputError):  # on a file system without locks, no other job can take it either
            stack.enter_context(exclusive(folder))
        (folder / _CONTENT).mkdir()
        stack.callback(shutil.rmtree, folder / _CONTENT, ignore_errors=True)
        yield folder / _CONTENT


def remove_abandoned_scratch() -> None:
    """Remove this user's scratch folders whose lock is free, which means that their job has died."""
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError, InputError):
                found = folder.lstat()
                if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and (folder / _CONTENT).is_dir():
                    with exclusive(folder):
                        shutil.rmtree(folder, ignore_errors=True)


def cache_directory() -> Path:
    """Return a writable cache folder: NEXA_CACHE or ~/.cache/nexa, or failing that a temporary one."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    wanted = Path(os.environ.get("NEXA_CACHE") or Path(base, "nexa"))
    has_no_home = wanted.parts[:1] == ("~",)  # as for a container's unnamed user
    return wanted if not has_no_home and can_write_in(wanted) else temporary_cache_directory()


def temporary_cache_directory() -> Path:
    """This user's cache among the node's temporary files. Its name is fixed, so that a restart finds it again."""
    folder = Path(tempfile.gettempdir(), f"nexa-cache-{os.getuid()}")
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if found.st_uid == os.getuid() and not found.st_mode & 0o022:  # it holds code, so nobody else may write there
            return folder
    return Path(tempfile.mkdtemp(prefix="nexa-cache-"))


def can_write_in(directory: Path) -> bool:
    """Make the directory and write a byte there, since permissions do not show a full disk or quota."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as trial:
            trial.write(b"0")
    except OSError:
        return False
    return True
