"""Temporary folders for copies of the user's text. The next job removes those that a killed one has left."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nexa_ds.errors import InputError
from nexa_ds.locks import exclusive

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
