"""A Jupyter notebook's prose and code, with short outputs and without images."""

import json
import re
from pathlib import Path
from typing import Any

from nexa_ds.errors import InputError
from nexa_ds.ingest.papers.text import fenced

MAX_CHARS = 2**28  # most of it images
_LONGEST_OUTPUT = 2000
_NOT_TEXT = re.compile(r"(?s)data:[\w/+.-]+;base64,[\w+/=]+|<!--.{0,9999}?-->|\x1b\[[\d;]*m")


def read_notebook(text: str, path: Path) -> str:
    try:
        book = json.loads(text)
        cells = book["cells"] if "cells" in book else [cell for sheet in book["worksheets"] for cell in sheet["cells"]]
        language = book.get("metadata", {}).get("language_info", {}).get("name", "")
        parts = [part for cell in cells for part in _parts_of(cell, language)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a whole notebook ({error!r:.200}). Open it in Jupyter, and save it.") from None
    return "\n\n".join(filter(None, (_NOT_TEXT.sub("", part).strip() for part in parts)))


def _parts_of(cell: dict[str, Any], language: str) -> list[str]:
    source = "".join(cell.get("source") or cell.get("input") or "")
    if cell["cell_type"] != "code" or not source.strip():
        return [source]
    shown = (output.get("data", output) for output in cell.get("outputs", ()))
    texts = [
        "".join(one.get("text/latex") or one.get("text/plain") or one.get("text") or "")
        for one in shown
        if "image/png" not in one
    ]
    texts = [re.sub(r"(?m)^.*\r", "", text.replace("\r\n", "\n")) for text in texts]  # a progress bar's last state
    outputs = [text for text in texts if text.strip() and len(text) <= _LONGEST_OUTPUT]
    return [fenced(source, language), *(fenced(text, "output") for text in outputs)]
