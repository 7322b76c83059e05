"""Write a large file past the page cache, whose filling costs more CPU time than all the rest of a save."""

import contextlib
import errno
import fcntl
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

_BUFFER_BYTES = 2**23


def write_direct(path: Path, parts: Iterable[np.ndarray]) -> str:
    """Write arrays of bytes end to end, and return the file's checksum."""
    buffer, filled, digest = np.frombuffer(mmap.mmap(-1, _BUFFER_BYTES), np.uint8), 0, xxhash.xxh3_128()
    with open(path, "wb", buffering=0) as file:
        buffered = fcntl.fcntl(file, fcntl.F_GETFL)
        with contextlib.suppress(OSError):  # not every file system offers it
            fcntl.fcntl(file, fcntl.F_SETFL, buffered | os.O_DIRECT)

        def flush(data: memoryview) -> None:
            digest.update(data)
            while data:
                try:
                    data = data[file.write(data) :]
                except OSError as error:
                    if error.errno != errno.EINVAL or fcntl.fcntl(file, fcntl.F_GETFL) == buffered:
                        raise
                    fcntl.fcntl(file, fcntl.F_SETFL, buffered)  # the last part is no whole block

        for part in parts:
            while len(part):
                count = min(len(part), len(buffer) - filled)
                buffer[filled : filled + count], part = part[:count], part[count:]
                if (filled := filled + count) == len(buffer):
                    flush(buffer.data)
                    filled = 0
        flush(buffer[:filled].data)
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while part := file.read(_BUFFER_BYTES):
            digest.update(part)
    return digest.hexdigest()
