"""Questions about an lxml element, and the marks that its reader leaves in the text.

The marks are control characters, which `flowing` keeps out of a paper's own text. `finished` turns them into doubts,
once their neighbours are known.
"""

import re
from typing import Any

from nexa_ds.ingest.streams import UNKNOWN, Doubt

SEAM = "\3"  # where an element began, ended or was left out, so that digits must not join
_SEAM_IN_A_NUMBER = re.compile(r"(\d\.?)\x03+(?=(?:\x01[^\x02]*\x02|\x03)*+\.?\d)")
_CONTEXT_CHARS = 20


def tag_of(element: Any) -> str:
    """An element's name without its namespace or prefix, or "" for a comment."""
    return element.tag.rpartition("}")[2].rpartition(":")[2] if isinstance(element.tag, str) else ""


def names(words: str) -> frozenset[str]:
    return frozenset(words.split())


def flowing(text: str | None) -> str:
    return re.sub(r"[\s\x00-\x03]+", " ", text) if text else ""


def all_text(element: Any) -> str:
    return re.sub(r"[\x00-\x03]", " ", "".join(element.itertext()))


def text_before(element: Any) -> str:
    """The parent's own text between an element and the one before it."""
    previous = element.getprevious()
    return (element.getparent().text if previous is None else previous.tail) or ""


def doubted(cause: str, text: str = UNKNOWN) -> str:
    """Mark `text` as standing for something that the reader did not know."""
    start = len(text) - len(text.lstrip(f" \n{SEAM}"))
    return f"{text[:start]}\1{cause}\2{text[start:]}"


def picture() -> str:
    return doubted("picture in place of a sign or formula")


def without_seams(marked: str) -> str:
    """Remove the seams. One that stands within a number becomes a space and a doubt."""
    return _SEAM_IN_A_NUMBER.sub(r"\1" + doubted("digits that only markup keeps apart", " "), marked).replace(SEAM, "")


def finished(marked: str) -> tuple[str, list[Doubt]]:
    """Return the text without the marks of `doubted`, and a doubt for each."""
    pieces = re.split("\1([^\2]*)\2", marked)
    text, doubts, place = "".join(pieces[::2]), [], 0
    for before, cause in zip(pieces[::2], pieces[1::2], strict=False):
        place += len(before)
        start = text[max(0, place - _CONTEXT_CHARS) : place].rpartition("\n")[2]
        end = text[place : place + _CONTEXT_CHARS].partition("\n")[0]
        if not start and len(end) < 2:  # alone on its line, so only the line before can tell its place
            start = text[max(0, place - _CONTEXT_CHARS) : place]
        doubts.append(Doubt(cause, (start + end).strip()))
    return text, doubts
