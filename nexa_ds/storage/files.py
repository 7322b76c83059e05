"""Crash-safe writes and consistent reads of files and folders."""

import errno
import hashlib
import json
import os
import shutil
import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from nexa_ds.errors import InputError
from nexa_ds.storage.locks import exclusive
from nexa_ds.storage.permissions import copy_folder_permissions, copy_permissions

_READ_ATTEMPTS = 10
_DIGEST_BYTES = 2**23
_Result = TypeVar("_Result")


def sync(path: Path) -> None:
    """Flush a file's bytes, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Descriptor:
    """A file that is open for reading, until its last user lets go of it."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)

    def read_into(self, out: memoryview, offset: int) -> None:
        """Fill `out` from the byte `offset` on, or raise EOFError."""
        while (count := os.preadv(self.number, [out], offset)) < len(out):
            if not count:
                raise EOFError
            out, offset = out[count:], offset + count


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which then replaces `path` atomically and keeps its permissions."""
    draft = path.with_name(f".{path.name}.{socket.gethostname()}.{os.getpid()}.tmp")
    try:
        if path.exists():
            draft.touch(0o600)
        yield draft
        publish_file(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def publish_file(draft: Path, target: Path) -> None:
    """Rename a finished file to `target`, with the permissions of the file that it replaces."""
    sync(draft)
    with suppress(FileNotFoundError):
        copy_permissions(target, draft)
    draft.replace(target)


def write_text(path: Path, text: str) -> None:
    """Replace a file atomically: a reader sees the old content or the new, never a part."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Replace a JSON file atomically."""
    write_text(path, json.dumps(value, indent=1) + "\n")


def write_checked(path: Path, content: dict[str, Any]) -> None:
    """Replace a JSON file atomically, adding a checksum of its content."""
    content = json.loads(json.dumps(content))  # as it will be read: with keys as strings, which sort differently
    write_json(path, content | {"sha256": _content_digest(content)})


def read_checked(path: Path) -> dict[str, Any] | None:
    """What `write_checked` wrote, or None if the file is missing or corrupt."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        content = json.loads(path.read_bytes())
        if content.pop("sha256") == _content_digest(content):
            return content
    return None


def _content_digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def publish(draft: Path, target: Path) -> None:
    """Rename a finished directory to `target`. An existing one is deleted only once the new one is in place.

    The new one keeps its permissions. The old one first steps aside, since most shared file systems cannot swap two
    names. After a kill at that moment, `mend_publication` brings it back.
    """
    sync(draft)
    mend_publication(target)
    if target.is_dir():
        copy_folder_permissions(target, draft)
    removed = target.with_name(f".{target.name}.removed")
    for leftover in (removed, _aside(target)):
        shutil.rmtree(leftover, ignore_errors=True)
    _replace_in_two_steps(draft, target)
    sync(target.parent)
    with suppress(OSError):  # first under another name, so that `mend_publication` never finds a part of it
        shutil.rmtree(_aside(target).rename(removed))


def _replace_in_two_steps(draft: Path, target: Path) -> None:
    while True:
        if target.exists():
            target.rename(_aside(target))
        try:
            draft.rename(target)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # those mean that a reader has mended it
                mend_publication(target)
                raise


def _aside(target: Path) -> Path:
    return target.with_name(f".{target.name}.replaced")


def mend_publication(target: Path) -> None:
    """Bring back a directory whose replacement was cut short."""
    with suppress(OSError, ValueError):
        if not target.exists():
            _aside(target).rename(target)


def unmoved(folder: Path, read: Callable[[], _Result]) -> _Result:
    """Call `read` until `folder` has not been replaced meanwhile, so that all it read belongs together."""

    def identity() -> tuple[int, int]:
        mend_publication(folder)
        found = folder.stat()
        return found.st_ino, found.st_mtime_ns

    for _ in range(_READ_ATTEMPTS):
        before = identity()
        try:
            result = read()
        except (InputError, OSError):
            if identity() == before:
                raise
        else:
            if identity() == before:
                return result
    raise InputError(f"{folder} keeps changing while it is read. Wait for the job that writes it.")


@contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """Be the only writer of `target`. Yields a private path for its next version, and deletes what is left there."""
    folder = target.with_name(f".{target.name}.partial")
    with ExitStack() as stack:
        try:
            stack.enter_context(exclusive(folder))
        except InputError as error:
            raise InputError(str(error).replace(str(folder), str(target))) from None
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        shutil.rmtree(folder / "draft", ignore_errors=True)
        (folder / "draft").mkdir(0o700)
        mend_publication(target)
        yield folder / "draft" / target.name
    with suppress(OSError):  # NFS keeps it while its lock is open
        folder.rmdir()


def is_vacant(path: Path) -> bool:
    """Whether `path` is missing or an empty directory."""
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def file_digest(path: Path) -> str:
    """Return a file's XXH128 checksum."""
    return digest_of(Descriptor(path))


def digest_of(file: Descriptor) -> str:
    digest, offset = xxhash.xxh3_128(), 0
    while part := os.pread(file.number, _DIGEST_BYTES, offset):
        digest.update(part)
        offset += len(part)
    return digest.hexdigest()


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def link_folder(source: Path, target: Path) -> None:
    """Make `target` a copy of a folder of files."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for file in source.iterdir():
        link_or_copy(file, target / file.name)


def unused_name(path: Path) -> Path:
    """`path` or, if that exists, the first of PATH.1, PATH.2 and so on that does not."""
    copies = (path.with_name(f"{path.name}.{copy}") for copy in count(1))
    return next(name for name in chain([path], copies) if not name.exists())
