"""Write an HTML page where the user points: whole or not at all, and over nothing but an earlier page."""

import re
from pathlib import Path

from nexa_ds.errors import InputError
from nexa_ds.storage.files import replacing

_MARK = '<meta name="generator" content="Nexa">'
_CHARSET = re.compile(r'<meta charset="utf-8" ?/?>')
_START_BYTES = 2**12
_PLOT_BYTES = 2**16
# How the dashboard and the page of experts began in releases that wrote no mark.
_UNMARKED_START = re.compile(
    r'<!doctype html>\s*<html lang="en">\s*(<head>\s*)?<meta charset="utf-8">\s*<meta name="viewport" [^>]*>\s*'
    r'(<title>Nexa</title>\s*<link rel="icon" href="data:,">|<title>Experts</title><style>.*<h1>The experts of )',
    re.DOTALL,
)
_UNMARKED_PLOT = re.compile(r'"text":"Scores".*"title":\{"text":"[^"]*: [\d,]+ held-out examples"\}', re.DOTALL)


def check_page_path(path: Path) -> None:
    """Raise if a page at `path` would replace anything of the user's. Call it before any slow work."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, and a page is one file. Name the file, such as {path / 'page.html'}.")
    if path.exists() and not _is_stream(path) and not is_own_page(path):
        raise InputError(f"{path} exists, and is not a page that Nexa wrote. Choose another name, or remove it.")


def write_page(path: Path, text: str) -> None:
    """Write the page `text`, marked as Nexa's. A name that is not UTF-8 stays visible in it."""
    check_page_path(path)
    content = _CHARSET.sub(rf"\g<0>{_MARK}", text, count=1).encode("utf-8", "backslashreplace")
    if _is_stream(path):
        path.write_bytes(content)
        return
    path = path.resolve()  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(content)


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which has nothing to lose and cannot be replaced."""
    return path.is_fifo() or path.is_char_device()


def is_own_page(path: Path) -> bool:
    if not path.is_file():
        return False
    if not (size := path.stat().st_size):
        return path.suffix in (".html", ".htm")
    with open(path, "rb") as file:
        start = file.read(_START_BYTES).decode("utf-8", "replace")
        file.seek(max(0, size - _PLOT_BYTES))
        end = file.read().decode("utf-8", "replace")
    if not start.lower().startswith(("<!doctype html>", "<html>")):
        return False
    return _MARK in start or bool(_UNMARKED_START.match(start) or _UNMARKED_PLOT.search(end))
