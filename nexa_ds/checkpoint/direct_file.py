"""Write large files with O_DIRECT, since filling the page cache costs more CPU time than the rest of a save."""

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
    """Write byte arrays to one file, bypassing the page cache where possible. Returns the file's checksum."""
    buffer, filled, digest = np.frombuffer(mmap.mmap(-1, _BUFFER_BYTES), np.uint8), 0, xxhash.xxh3_128()
    with open(path, "wb", buffering=0) as file:
        buffered = fcntl.fcntl(file, fcntl.F_GETFL)
        with contextlib.suppress(OSError):  # not every file system supports O_DIRECT
            fcntl.fcntl(file, fcntl.F_SETFL, buffered | os.O_DIRECT)

        def flush(data: memoryview) -> None:
            digest.update(data)
            while data:
                try:
                    data = data[file.write(data) :]
                except OSError as error:
                    if error.errno != errno.EINVAL or fcntl.fcntl(file, fcntl.F_GETFL) == buffered:
                        raise
                    fcntl.fcntl(file, fcntl.F_SETFL, buffered)  # O_DIRECT refuses a partial last block

        for part in parts:
            while len(part):
                count = min(len(part), len(buffer) - filled)
                buffer[filled : filled + count], part = part[:count], part[count:]
                if (filled := filled + count) == len(buffer):
                    flush(buffer.data)
                    filled = 0
        flush(buffer[:filled].data)
    return digest.hexdigest()
