"""Unpack archives and check compressed files, within limits and never outside the given folder."""

import gzip
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from nexa_ds.errors import InputError
from nexa_ds.ingest.streams import Unusable, open_bytes

_FREE_BYTES = 2**28  # what any file may unpack to
_RATIO = 200
_MAX_MEMBERS = 1_000_000
MAX_NESTING = 3


class Allowance:
    """How much one input file may still unpack to. Archives within it draw on the same allowance."""

    def __init__(self, shown: Path, file: Path, ratio: int = _RATIO) -> None:
        self._shown, self._ratio = shown, ratio
        self._bytes, self._members = _FREE_BYTES + ratio * file.stat().st_size, _MAX_MEMBERS

    def spend(self, size: int, members: int = 0) -> None:
        self._bytes, self._members = self._bytes - size, self._members - members
        if self._bytes < 0 or self._members < 0:
            limit = f"{_FREE_BYTES // 2**20} MiB plus {self._ratio:,} times its size"
            raise InputError(
                f"{self._shown} unpacks to more than the limit of "
                f"{limit if self._bytes < 0 else f'{_MAX_MEMBERS:,} files'}. If it is sound, store it less packed."
            )

    def check(self, stated_size: int) -> None:
        """Refuse early what would be refused on the way."""
        self.spend(stated_size)
        self._bytes += stated_size

    def copy(self, stream: IO[bytes], target: Path) -> None:
        with open(target, "wb") as file:
            while block := stream.read(2**20):
                self.spend(len(block))
                file.write(block)


def verify_checksum(path: Path) -> None:
    """Raise if a compressed file is corrupt. Its checksum comes last, and any record before it may be the changed one.

    A file that is cut short, or has stray bytes after its end, passes: what it holds is sound, and reading reports it.
    """
    found = path.stat()
    _verify(path, found.st_ino, found.st_size, found.st_mtime_ns)


@lru_cache(maxsize=2**16)  # a job reads a file twice if it trains a tokenizer
def _verify(path: Path, inode: int, size: int, modified_ns: int) -> None:
    with open_bytes(path) as (stream, raw), suppress(EOFError):
        room = 0 if stream is raw else _FREE_BYTES + _RATIO * size  # beyond that, the readers' limits end the work
        try:
            while room > 0 and (block := stream.read(2**20)):
                room -= len(block)
        except gzip.BadGzipFile as error:
            if "Not a gzipped file" not in str(error):
                raise


def unpack(archive: Path, folder: Path, allowance: Allowance) -> list[tuple[str, str]]:
    """Write an archive's files into `folder`. Returns the name of each member that is left out, and why."""
    left_out = []
    with open_bytes(archive) as (packed, raw):  # around the copying too, which is where a checksum fails
        try:
            for name, opened in _members(archive, packed, raw, allowance):
                parts = PurePosixPath(name.replace("\\", "/")).parts
                target = folder.joinpath(*parts)
                if not parts or parts[0].startswith("/") or ".." in parts:
                    left_out.append((name, "its path leads out of the archive"))
                elif isinstance(opened, str):
                    left_out.append((name, opened))
                elif len(parts) > 50 or max(len(part.encode(errors="replace")) for part in parts) > 250:
                    left_out.append((name[:200], "its path is too long"))
                elif target.exists() or any(outer.is_file() for outer in target.parents):
                    left_out.append((name, "the archive holds another file of this name"))
                else:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with opened() as stream:
                        allowance.copy(stream, target)
        except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, NotImplementedError, ValueError) as error:
            raise InputError(f"{archive} is not a whole archive ({error}). Check it, or fetch it again.") from None
    return left_out


def _members(
    archive: Path, stream: Any, raw: IO[bytes], allowance: Allowance
) -> Iterator[tuple[str, Callable[[], Any] | str]]:
    """Yield each file's name, and a function that opens it or the reason not to."""
    head = stream.peek(2**16)
    if head.startswith(b"PK") or archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(raw) as packed:
            files = [member for member in packed.infolist() if not member.is_dir()]
            allowance.check(sum(member.file_size for member in files))
            allowance.spend(0, len(files))
            for member in files:
                reason = "it is encrypted" if member.flag_bits & 1 else ""
                is_link = member.external_attr >> 28 == 0o12
                yield member.filename, reason or ("it is a link" if is_link else "") or partial(packed.open, member)
    elif head[257:262] == b"ustar" or re.search(r"\.(tar|t[gbx]z2?)(\.\w+)?$", archive.name.lower()):
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            for entry in tar:
                allowance.check(entry.size)
                allowance.spend(0, 1)
                if not entry.isdir():
                    yield entry.name, partial(tar.extractfile, entry) if entry.isfile() else "it is a link"
            if tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE:  # type: ignore[union-attr]
                raise EOFError("it is cut off")
        while block := stream.read(2**20):  # to the checksum at the end
            allowance.spend(len(block))
    elif suffix := ".pdf" if head.startswith(b"%PDF") else (".tex" if re.search(rb"\\(document|begin)", head) else ""):
        yield archive_stem(archive) + suffix, partial(nullcontext, stream)  # arXiv serves one file without a tar
    else:
        raise Unusable("it is neither an archive nor LaTeX, and its name does not tell its format")


def archive_stem(archive: Path) -> str:
    return re.sub(r"(?i)(\.(zip|tar|t[gbx]z2?|gz|bz2|xz|zstd?))+$", "", archive.name)
