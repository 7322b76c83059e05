"""Give remote inputs local paths, so that folders, splits and domains follow the same rules wherever the files are.

A URL's files are mirrored in a scratch folder. Most are stand-ins: sparse files with the right name and size, and a
time that follows from the remote version. `open_input` reads such a file from its server.
"""

import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nexa_ds.arguments import split_url
from nexa_ds.errors import InputError, NexaError
from nexa_ds.ingest.remote.server import REQUESTS_AT_ONCE, RangeStream, RemoteFile, Server
from nexa_ds.keys import key64
from nexa_ds.privacy import WITHHELD
from nexa_ds.storage.files import file_digest
from nexa_ds.storage.scratch import scratch_folder

_READ_WHILE_LISTING = (".tex", ".latex", ".ltx", ".sty", "/state.json")
_open_mirrors: list["_Mirror"] = []  # forked workers inherit it


class _Mirror:
    """The files of one URL, under `folder`, which stands for its protocol."""

    def __init__(self, url: str, folder: Path) -> None:
        self.server, self.folder = Server(url), folder
        if WITHHELD in url:
            raise InputError(
                f"{url} was given with credentials or a query, which Nexa does not store. Give the whole command again."
            )
        self.listed = self.server.list_files()
        if not self.listed:
            raise InputError(f"{self.server.shown}: no file is there, or matches it as a pattern. Check the address.")
        if outside := [file.name for file in self.listed if ".." in file.name.split("/")]:
            raise InputError(f"{self.server.shown} holds {outside[0]}, whose path leads out of it. Rename that.")
        # A LaTeX document's figures are told from papers by their pages.
        latex_folders = tuple({file.name.rpartition("/")[0] for file in self.listed if file.name.endswith(".tex")})
        self.stand_ins = {
            self.path_of(file.name): file
            for file in self.listed
            if file.streamable
            and not file.name.lower().endswith(_READ_WHILE_LISTING)
            and not (file.name.lower().endswith(".pdf") and file.name.startswith(latex_folders))
        }

    def path_of(self, name: str) -> Path:
        return self.folder / name.lstrip("/")

    def write(self) -> None:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            list(pool.map(self._write, self.listed))

    def _write(self, file: RemoteFile) -> None:
        path = self.path_of(file.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        if path in self.stand_ins:
            os.truncate(path, file.size or 0)
        else:
            self.server.download(file, path)
        seconds = key64(content_id(path)) % 2**31
        os.utime(path, (seconds, seconds))


@contextmanager
def mirrored(inputs: Sequence[str]) -> Iterator[list[str]]:
    """Yield the inputs with a path in place of each URL. An error that passes through names the URLs again."""
    with ExitStack() as stack:
        local, folder = [], None
        for given in inputs:
            label, url = split_url(given)
            if not url:
                local.append(given)
                continue
            folder = folder or stack.enter_context(scratch_folder()).resolve()
            mirror = _Mirror(url, folder / url.partition(":")[0].lower())
            _open_mirrors.append(mirror)
            stack.callback(_open_mirrors.remove, mirror)
            mirror.write()
            local.append(f"{label}{mirror.path_of(mirror.server.name)}")
        try:
            yield local
        except NexaError as error:
            if folder and isinstance(error, InputError):
                check_unchanged()  # a record may be broken only because its file was replaced midway
            error.args = (with_urls(str(error)),)
            raise


def check_unchanged() -> None:
    """Raise if a remote file has changed since it was listed. What was read may then be partly of each version."""
    for mirror in _open_mirrors:
        now = {file.name: (file.size, file.version) for file in mirror.server.list_files()}
        for file in mirror.listed:
            if file.streamable and now.get(file.name) != (file.size, file.version):
                name = with_urls(str(mirror.path_of(file.name)))
                raise NexaError(f"{name} changed while it was read. Run the same command again, to read it as it is.")


def with_urls(text: str) -> str:
    """Put each mirrored file's URL, without credentials, in place of its path."""
    for mirror in _open_mirrors:
        text = text.replace(f"{mirror.folder}/", f"{mirror.server.protocol}://")
    return text


def open_input(path: Path) -> io.BufferedReader:
    remote = _remote(path)
    return io.BufferedReader(RangeStream(*remote), 2**16) if remote else open(path, "rb")


def content_id(path: Path) -> str:
    """A local file's digest, or the version that a remote one has on its server."""
    remote = _remote(path)
    return f"{remote[1].name} {remote[1].version}" if remote else file_digest(path)


def _remote(path: Path) -> tuple[Server, RemoteFile] | None:
    for mirror in _open_mirrors:
        if file := mirror.stand_ins.get(path.resolve()):
            return mirror.server, file
    return None
