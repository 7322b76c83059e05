"""Open a file whatever its compression, encoding and line endings."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from nexa_ds.errors import InputError

MAX_RECORD_CHARS = 64 * 2**20  # about twenty times War and Peace
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_STRAY_WORD = re.compile("[\udc80-\udcff]{4}")
_BEYOND_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")


def too_large(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}:{line}: a record exceeds the limit of {MAX_RECORD_CHARS:,} characters. Split it into documents."
    )


class _Zstd(io.RawIOBase):
    """Reads every frame, and fails on a cut-off one, which the library's own reader takes for the end."""

    def __init__(self, raw: IO[bytes]) -> None:
        import zstandard  # here, so that training on a prepared corpus does without it

        self._raw, self._ready, self._damage = raw, memoryview(b""), zstandard.ZstdError
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
        self._frame = self._decompressor.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            packed = (self._frame.eof and self._frame.unused_data) or self._raw.read(4096)
            if not packed:
                if not self._frame.eof:
                    raise EOFError("the compressed data ends early")
                return 0
            if self._frame.eof:
                self._frame = self._decompressor.decompressobj()
            try:
                self._ready = memoryview(self._frame.decompress(packed))
            except self._damage as error:
                raise OSError(str(error)) from error
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[Any, IO[bytes]]]:
    """The decompressed stream and the file beneath it. Content, not the name, tells the compression."""
    try:
        with open(path, "rb") as raw:
            head = raw.peek(10)
            stream: Any = raw
            if head.startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=raw)
            elif re.match(rb"BZh\d(1AY&SY|\x17rE8P)", head):
                stream = bz2.BZ2File(raw)
            elif head.startswith(b"\xfd7zXZ"):
                stream = lzma.LZMAFile(raw)  # noqa: SIM115
            elif head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
                stream = _Zstd(raw)
            yield (raw if stream is raw else io.BufferedReader(stream, 2**16)), raw
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} cannot be read to its end: {error}. Check it, or fetch it again.") from error


def read_lines(stream: Any, path: Path, encoding: str | None, notify: Callable[[str], None]) -> Iterator[str]:
    """Lines that end in "\\n"; one longer than a record may be comes in pieces.

    Bytes that fit no encoding stay as lone surrogates, so that the record that holds them is reported.
    """
    stated = encoding or _detect(stream.peek(4096)[:4096])
    seen_utf8 = seen_windows = False
    try:
        text = io.TextIOWrapper(stream, encoding=stated or "utf-8", errors="surrogateescape")
        while line := text.readline(MAX_RECORD_CHARS + 1):
            if "\0" in line:
                raise InputError(f"{path} holds a NUL, as binary data does. Save it as plain text, or leave it out.")
            if not stated and not seen_utf8 and not line.isascii():
                if not _STRAY_BYTE.search(line):
                    seen_utf8 = not seen_windows
                elif (seen_windows or not _BEYOND_ASCII.search(line)) and (western := _as_windows(line)):
                    if not seen_windows:
                        notify(f"{path} is not UTF-8 and is read as Windows-1252. If it is neither, pass --encoding.")
                    line, seen_windows = western, True
            yield line.lstrip("\ufeff")  # joined files carry a mark at each seam
    except UnicodeError as error:
        raise InputError(f"{path} is not valid {stated}: {error}. Save it as UTF-8, or pass --encoding.") from None


def _detect(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 50:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _as_windows(line: str) -> str | None:
    if _STRAY_WORD.search(line):  # whole words beyond ASCII are another script
        return None
    try:
        return line.encode("utf-8", "surrogateescape").decode("cp1252")
    except UnicodeDecodeError:
        return None
