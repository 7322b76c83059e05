"""Safetensors files, written as a stream and read by range.

They are written with O_DIRECT, since filling the page cache costs more CPU time than the rest of a save.
"""

import contextlib
import errno
import fcntl
import json
import math
import mmap
import os
import resource
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open

from nexa_ds.errors import InputError
from nexa_ds.storage.files import Descriptor, digest_of
from nexa_ds.storage.locks import Lease

_SPARE_DESCRIPTORS = 160  # for sockets, logs and the corpus
_MAX_HEADER_BYTES = 10**8  # as in the safetensors library
_TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}
_READ_ELEMENTS = 2**21
EXPORT_SUMS = "checksums.json"
_BUFFER_BYTES = 2**23


class RankFiles:
    """It keeps as many files open as the process may. `places` holds each file's tensors, as (first byte, length)."""

    def __init__(self, places: dict[Path, dict[str, tuple[int, int]]] | None = None) -> None:
        self.places = places or {}
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._open: Any = lru_cache(max(8, most - _SPARE_DESCRIPTORS))(Descriptor)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return RankFiles, (self.places,)

    def digest(self, path: Path) -> str:
        return digest_of(self._open(path))

    def tensors(self, path: Path) -> dict[str, tuple[int, int]]:
        """The library would map the file and open it again, and a rank's file is always flat fp32."""
        if path not in self.places:
            try:
                self.read_into(path, memoryview(head := bytearray(8)), 0)
                size = min(struct.unpack("<Q", head)[0], _MAX_HEADER_BYTES)
                self.read_into(path, memoryview(text := bytearray(size)), 8)
                spans = {key: one["data_offsets"] for key, one in json.loads(text).items() if key != "__metadata__"}
                self.places[path] = {key: (8 + size + start, (end - start) // 4) for key, (start, end) in spans.items()}
            except (ValueError, KeyError, TypeError, AttributeError):
                raise InputError(f"{path} is not a complete safetensors file. Restore it from a copy.") from None
        return self.places[path]

    def read_into(self, path: Path, out: memoryview, offset: int) -> None:
        try:
            self._open(path).read_into(out, offset)
        except EOFError:
            raise InputError(f"{path} is not a complete safetensors file. Restore it from a copy.") from None

    def close(self) -> None:
        """An open file would keep its disk space after it is pruned."""
        self._open.cache_clear()


def write_tensors(
    path: Path,
    shapes: Mapping[str, Sequence[int]],
    dtype: torch.dtype,
    values: Iterable[torch.Tensor],
    in_fp32: Collection[str] = (),
) -> str:
    """Stream tensors to a safetensors file one at a time, which the library cannot. Returns the file's checksum."""
    dtypes = [torch.float32 if name in in_fp32 else dtype for name in shapes]
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for (name, shape), own in zip(shapes.items(), dtypes, strict=True):
        end = offset + math.prod(shape) * own.itemsize
        header[name] = {"dtype": _TYPE_NAMES[own], "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    head = np.frombuffer(struct.pack("<Q", len(text)) + text, np.uint8)
    tensors = (tensor.to(own).reshape(-1).view(torch.uint8).numpy() for own, tensor in zip(dtypes, values, strict=True))
    return write_direct(path, chain([head], tensors))


class Piece(NamedTuple):
    """A range of a parameter: `length` elements from `start`, at `offset` in the file's flattened tensor `key`."""

    name: str
    start: int
    length: int
    path: Path
    key: str
    offset: int = 0


class RangeReader:
    """Reads any range of any parameter, however it was sharded when saved.

    A checkpoint's pieces are read through `files`. Any other file must stay as it was when the reader was made.
    """

    files: RankFiles | None = None
    lease = Lease()  # on its checkpoint, against pruning

    def __init__(self, pieces: Iterable[Piece], files: RankFiles | None = None) -> None:
        self._pieces, self._files = defaultdict(list), files
        for piece in sorted(pieces):
            self._pieces[piece.name].append(piece)
        self._versions = {} if files else {path: _version(path) for path in self.paths}

    def read_into(self, name: str, start: int, out: torch.Tensor) -> None:
        """Fill the 1-D tensor `out` from the flattened parameter `name`, beginning at element `start`."""
        reached, end = start, start + len(out)
        for piece in self._pieces[name]:
            last = min(end, piece.start + piece.length)
            if piece.start <= reached < last:
                self._read(piece, piece.offset + reached - piece.start, out[reached - start : last - start])
                reached = last
        if reached != end:
            raise InputError(f"The stored model lacks {name} from element {reached}. Use a complete one.")

    @property
    def paths(self) -> set[Path]:
        return {piece.path for own in self._pieces.values() for piece in own}

    def read(self, name: str, shape: Sequence[int], start: int = 0) -> torch.Tensor:
        out = torch.empty(math.prod(shape))
        self.read_into(name, start, out)
        return out.view(*shape)

    def _read(self, piece: Piece, at: int, out: torch.Tensor) -> None:
        if not self._files:
            with safe_open(piece.path, "pt") as file:
                out[:] = file.get_tensor(piece.key).view(-1)[at : at + len(out)]
            if _version(piece.path) != self._versions[piece.path]:
                raise InputError(f"{piece.path} was replaced while it was read. Run the command again.")
            return
        offset = self._files.tensors(piece.path)[piece.key][0] + 4 * at
        for part in out.split(_READ_ELEMENTS):
            values = np.empty(len(part), np.float32)
            self._files.read_into(piece.path, values.data.cast("B"), offset)
            part.copy_(torch.from_numpy(values))
            offset += values.nbytes

    def close(self) -> None:
        self.lease.close()
        if self._files:
            self._files.close()


def _version(path: Path) -> tuple[int, bytes]:
    """It tells one export from the next, and is the same for a copy on another node."""
    sums = path.with_name(EXPORT_SUMS)
    return path.stat().st_size, sums.read_bytes() if sums.exists() else b""


def tensor_shapes(path: Path) -> dict[str, list[int]]:
    """Read the names and shapes of a safetensors file's tensors, without loading them."""
    try:
        with safe_open(path, "numpy") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a complete safetensors file ({error}). Copy or export it again.") from None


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
