"""List and read the files at a URL. Requests are retried, and no message holds the URL's credentials."""

import io
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlsplit

from nexa_ds.errors import InputError, NexaError, require
from nexa_ds.privacy import without_credentials

_Result = TypeVar("_Result")
_VERSION_KEYS = ("ETag", "etag", "blob_id", "Last-Modified", "LastModified", "mtime")
_RETRY_SECONDS: tuple[float, ...] = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
_SILENCE_SECONDS = 60
_LEAST_BLOCK, _MOST_BLOCK = 2**18, 2**24
_FOLDER_DEPTH = 20  # a web server's index may link to itself
REQUESTS_AT_ONCE = 8


class RemoteFile(NamedTuple):
    """A file as it was listed. One that is not `streamable` cannot be read in ranges, or shows no change."""

    address: str  # as fsspec takes it, with any credentials
    name: str  # its URL without the protocol and credentials
    size: int | None
    version: str
    streamable: bool


class Server:
    """One input's URL: a file, a folder or a pattern."""

    def __init__(self, url: str) -> None:
        self.protocol, self.shown = url.partition("://")[0].lower(), without_credentials(url)
        self._is_web = self.protocol in ("http", "https")
        self._options: dict[str, Any] = {}
        self._path = url.partition("://")[2]
        if self.protocol == "s3":
            require("s3fs", "s3")
        if self._is_web:
            from aiohttp import ClientTimeout

            timeout = ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
            session = {"timeout": timeout, "trust_env": True, "auto_decompress": False}
            session["headers"] = {"Accept-Encoding": "identity"}
            self._options = {"client_kwargs": session, "encoded": True, "simple_links": False}  # a signature must hold
            self._path = quote(f"{self.protocol}://{self._path.partition('#')[0]}", safe="%/:?&=@+,;~*![]$'()")
        elif self.shown != url:
            raise InputError(
                f"{self.shown} holds credentials. Give them in the environment, as its own tools take them."
            )
        self.name = self._name_of(self._path)
        self._pauses = _RETRY_SECONDS[:3]  # until it has answered, since the address may be mistyped

    @property
    def _files(self) -> Any:
        """fsspec keeps one for each process, since a connection does not survive a fork."""
        import fsspec

        try:
            return fsspec.filesystem(self.protocol, **self._options)
        except (ImportError, ValueError) as error:
            raise InputError(f"{self.shown} cannot be opened: {error}. Or use https://, s3:// or hf://.") from None

    def list_files(self) -> list[RemoteFile]:
        self._files.invalidate_cache()
        found = self._retried(self._on_the_web if self._is_web else self._in_storage)
        self._pauses = _RETRY_SECONDS
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return list(
                pool.map(lambda address: self._retried(partial(self._described, address, found)), sorted(found))
            )

    def read(self, file: RemoteFile, start: int, length: int) -> bytes:
        """Up to `length` bytes. Each retry asks for half as many, in case the connection never lasts for long."""
        lengths = (max(1, length >> tries) for tries in range(len(_RETRY_SECONDS) + 1))

        def fetch() -> bytes:
            wanted = next(lengths)
            if len(block := self._files.cat_file(file.address, start=start, end=start + wanted)) != wanted:
                raise EOFError(f"{len(block):,} bytes of {file.name} came, in place of {wanted:,}")
            return block

        return self._retried(fetch)

    def download(self, file: RemoteFile, target: Path) -> None:
        """Where the server states no size, only a second copy of the same size shows that the first was whole."""
        sizes = {file.size}

        def fetch() -> None:
            self._files.get_file(file.address, str(target))
            if (size := target.stat().st_size) not in sizes:
                if file.size is None:
                    sizes.add(size)
                raise EOFError(f"{file.name} was cut short, or differs each time")

        self._retried(fetch)

    def _in_storage(self) -> dict[str, Any]:
        files = self._files
        is_pattern = re.search(r"[*?\[]", self._path) and not files.exists(self._path)
        matches = files.glob(self._path, detail=True) if is_pattern else {self._path: files.info(self._path)}
        found: dict[str, Any] = {}
        for path, facts in matches.items():
            found |= files.find(path, detail=True) if facts["type"] == "directory" else {path: facts}
        return {path: facts for path, facts in found.items() if facts["type"] == "file" and not path.endswith("/")}

    def _on_the_web(self) -> dict[str, Any]:
        """A folder's files are the links in its index page."""
        files, path = self._files, urlsplit(self._path).path
        if re.search(r"[*\[]", path):
            matches = files.glob(self._path, maxdepth=_FOLDER_DEPTH if "**" in path else None, detail=True)
            links = [link.rstrip("/") + "/" * (facts["type"] == "directory") for link, facts in matches.items()]
        else:
            is_folder = not Path(path).suffix and urlsplit(files.info(self._path)["url"]).path.endswith("/")
            if not (is_folder or path.endswith("/")):
                return {self._path: None}
            links = [self._path.rstrip("/") + "/"]
        if urlsplit(self._path).query:
            raise InputError(f"{self.shown}: a folder or pattern cannot have a query. Drop it, or name each file.")
        found = []
        for _ in range(_FOLDER_DEPTH):
            links = [link for link in links if not re.search(r"[?#]|/\.\.?(/|$)|/(mailto|javascript):", link)]
            found += [link for link in links if not link.endswith("/")]
            folders = [link for link in links if link.endswith("/")]
            links = [link for folder in folders for link in files.ls(folder, detail=False) if link != folder]
        return dict.fromkeys(found)

    def _described(self, address: str, listed: dict[str, Any]) -> RemoteFile:
        facts = listed[address] or self._files.info(address)
        version = next((str(facts[key]) for key in _VERSION_KEYS if facts.get(key)), "")
        streamable = bool(version and facts["size"])
        if streamable and self._is_web:
            with self._files.open(address, block_size=0, size=facts["size"], headers={"Range": "bytes=0-0"}) as probe:
                streamable = probe.r.status == 206
        return RemoteFile(address, self._name_of(address), facts["size"], version, streamable)

    def _name_of(self, address: str) -> str:
        if not self._is_web:
            return address.rstrip("/")
        parts = urlsplit(address)
        return parts.netloc.rpartition("@")[2] + unquote(parts.path).rstrip("/")

    def _retried(self, request: Callable[[], _Result]) -> _Result:
        pauses = iter(self._pauses)
        while True:
            try:
                return request()
            except NexaError:
                raise
            except Exception as error:  # each protocol's library has errors of its own
                if type(error).__name__ == "NoCredentialsError" and not self._options:
                    self._options = {"anon": True}  # a public bucket needs none
                elif refusal := _refusal(error):
                    raise InputError(f"{self.shown}: {refusal}") from None
                elif (pause := next(pauses, None)) is None:
                    cause = without_credentials(str(error.__cause__ or error)).rstrip(".") or type(error).__name__
                    raise NexaError(
                        f"{self.shown} cannot be read: {cause}. Check the connection, and run it again to go on."
                    ) from None
                else:
                    time.sleep(pause)


def _refusal(error: Exception) -> str:
    """What to tell the user if the server has answered, and another try would get the same answer."""
    cause = error.__cause__ or error  # fsspec reports any failure on the web as a missing file
    status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
    if status in (401, 403) or isinstance(error, PermissionError):
        return "the server refuses it. Check the address and your credentials, or get a new link if this has expired."
    is_unreachable = not status and isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
    is_dropped = not status and type(cause).__module__.startswith("aiohttp")
    is_missing = isinstance(error, FileNotFoundError) and not (is_unreachable or is_dropped or status)
    if is_missing or status in (400, 404, 410):
        return "no such file or folder. Check the address."
    return ""


class RangeStream(io.RawIOBase):
    """A remote file, read in blocks that grow while it is read in order, so that a look at its start costs little."""

    def __init__(self, server: Server, file: RemoteFile) -> None:
        self._server, self._file, self._size = server, file, file.size or 0
        self._position = self._block_start = 0
        self._block = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        offset = self._position - self._block_start
        if not 0 <= offset < len(self._block):
            length = max(_LEAST_BLOCK, len(buffer), 4 * offset if offset == len(self._block) else 0)
            length = min(length, _MOST_BLOCK, self._size - self._position)
            self._block = memoryview(self._server.read(self._file, self._position, length))
            self._block_start, offset = self._position, 0
        piece = self._block[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
