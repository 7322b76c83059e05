"""Open an input file as bytes or as lines, and what readers of those yield and raise."""

import bz2
import errno
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from nexa_ds.errors import InputError, NexaError
from nexa_ds.ingest.remote.mirror import open_input

MAX_RECORD_CHARS = 64 * 2**20  # about twenty times War and Peace
UNKNOWN = "\ufffd"  # stands for a sign that cannot be told
# These say nothing about the file, so --skip-broken must not pass it over.
_OF_THE_MACHINE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENOMEM)
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_STRAY_WORD = re.compile("[\udc80-\udcff]{4}")
_BEYOND_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")


class Doubt(NamedTuple):
    """Something in a paper that its reader did not know, and has kept as written or marked with `UNKNOWN`."""

    cause: str  # such as "unknown command \\foo", the same wherever that occurs
    written: str  # what stands for it in the text, by which its place is found


class Record(NamedTuple):
    """A JSON value, a table's row or a whole text, with the line or row where it starts."""

    line: int
    value: Any
    doubts: Sequence[Doubt] = ()  # one for each occurrence


class Broken(NamedTuple):
    """A record that could not be parsed: where it starts, and why."""

    line: int
    reason: str


class Unusable(InputError):
    """A whole file that holds nothing to learn from, such as a scan. The message is the reason, without its name."""


class Unclear(InputError):
    """A fault of the options, such as the choice of fields, which `--skip-broken` does not pass over."""


def too_large(path: Path, line: int) -> InputError:
    """Build the error for a record past MAX_RECORD_CHARS."""
    return InputError(
        f"{path}:{line}: a record exceeds the limit of {MAX_RECORD_CHARS:,} characters. Split it into documents."
    )


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[Any, IO[bytes]]]:
    """Yield a file's decompressed stream, and the file itself, whose position shows the progress."""
    damage: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError)
    # xopen trusts the name over the content, takes text that begins "BZh" for bzip2, and misses pzstd's header.
    try:
        with open_input(path) as raw:
            head = raw.peek(10)
            stream: Any = raw
            if head.startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=raw)
            elif re.match(rb"BZh\d(1AY&SY|\x17rE8P)", head):
                stream = bz2.BZ2File(raw)
            elif head.startswith(b"\xfd7zXZ"):
                stream = lzma.LZMAFile(raw)  # noqa: SIM115
            elif head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
                from backports import zstd  # here, so that only such a file needs it

                damage += (zstd.ZstdError,)
                stream = zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})
            yield (raw if stream is raw else io.BufferedReader(stream, 2**16)), raw
    except damage as error:
        if getattr(error, "errno", None) in _OF_THE_MACHINE:
            raise NexaError(
                f"{path} could not be read or unpacked: {error}. Check the storage, and run it again."
            ) from None
        raise InputError(f"{path} cannot be read to its end: {error}. Check it, or fetch it again.") from error


def read_lines(stream: Any, path: Path, encoding: str | None, notify: Callable[[str], None]) -> Iterator[str]:
    """Decode a stream into lines that end in "\\n". One that is longer than a record may be comes in pieces.

    Bytes that fit no encoding stay as lone surrogates, so that the record that holds them is reported.
    """
    # chardet and charset-normalizer guess, and turn a Windows-1252 "naïve" into "naīve" and "naďve".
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
    if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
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
