"""A checkpoint's files, each opened once for its checksum, its header and its tensors."""

import json
import resource
import struct
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from nexa_ds.errors import InputError
from nexa_ds.files import _Descriptor, _digest_of

_SPARE_DESCRIPTORS = 160  # for sockets, logs and the corpus
_MAX_HEADER_BYTES = 10**8  # as in the safetensors library


class _RankFiles:
    """It keeps as many files open as the process may. `places` holds each file's tensors, as (first byte, length)."""

    def __init__(self, places: dict[Path, dict[str, tuple[int, int]]] | None = None) -> None:
        self.places = places or {}
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._open: Any = lru_cache(max(8, most - _SPARE_DESCRIPTORS))(_Descriptor)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _RankFiles, (self.places,)

    def digest(self, path: Path) -> str:
        return _digest_of(self._open(path))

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
