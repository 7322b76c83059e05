"""Read a PDF's text layer, or say why it has none to learn from."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium

from nexa_ds.errors import InputError
from nexa_ds.ingest.papers.pdf_layout import paragraphs_of
from nexa_ds.ingest.papers.pdf_lines import BREAK, Line, PageReader
from nexa_ds.ingest.papers.text import too_large
from nexa_ds.ingest.streams import Unusable

_MAX_BYTES = 2**30
_MAX_PAGES = 10_000
_OWN_READER = "Run OCR on it, or give `prepare` your own reader for .pdf"
_UNREADABLE = re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ud800-\uf8ff\ufffd]")
_ACCENTS = {"¨": "\u0308", "´": "\u0301", "ˆ": "\u0302", "˜": "\u0303", "ˇ": "\u030c", "˚": "\u030a"}
_LOOSE_ACCENT = re.compile(f"([{''.join(_ACCENTS)}])([aeiouıcnszAEIOU])")
_SPACES_AND_LIGATURES = re.compile("[\xa0\u2000-\u200a\u202f\ufb00-\ufb06]")
_LINE_END = re.compile(f"[-‐\xad{BREAK}]$")


def read_pdf(path: Path, shown: Path, notify: Callable[[str], None]) -> str:
    """Return the prose of the PDF at `path`. Messages call it `shown`."""
    if path.stat().st_size > _MAX_BYTES:
        raise too_large(shown, _MAX_BYTES, "bytes")
    try:
        with closing(pypdfium2.PdfDocument(path)) as document:
            if len(document) > _MAX_PAGES:
                raise too_large(shown, _MAX_PAGES, "pages")
            pages = [_read_page(document, number) for number in range(len(document))]
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
            raise Unusable("it is encrypted. Save a copy without the password") from None
        raise InputError(f"{shown} is not a whole PDF ({str(error).rstrip('.')}). Fetch it again.") from None
    good = [lines for lines, fault in pages if not fault]
    faults = [fault for _, fault in pages if fault]
    if len(faults) > sum(map(bool, good)):
        cause = "its text is garbled" if "garbled" in faults else "it is scanned, and has no text layer"
        raise Unusable(f"{cause}. {_OWN_READER}")
    if "garbled" in faults or len(faults) > len(pages) / 5:  # a few pages without text are figures
        notify(f"{shown}: left out {len(faults)} of {len(pages)} pages, which are {' or '.join(sorted(set(faults)))}.")
    if not (text := _unwrapped(paragraphs_of(good))):
        raise Unusable(f"it has no text layer, as if scanned or drawn. {_OWN_READER}")
    return text


def is_made_by_tex(path: Path) -> bool:
    with suppress(pypdfium2.PdfiumError, ValueError), closing(pypdfium2.PdfDocument(path)) as document:
        return bool(
            re.search("TeX|dvip", document.get_metadata_value("Producer") + document.get_metadata_value("Creator"))
        )
    return False


def is_figure(path: Path) -> bool:
    """Whether a PDF is a single page of another shape than A4 or Letter."""
    with suppress(pypdfium2.PdfiumError), closing(pypdfium2.PdfDocument(path)) as document:
        width, height = document.get_page_size(0)
        return len(document) == 1 and not (590 < width < 615 and 785 < height < 845)
    return False


def _read_page(document: Any, number: int) -> tuple[list[Line], str]:
    """A page's lines, and "scanned" or "garbled" if they are not its content."""
    with closing(document[number]) as page:
        lines = PageReader(page, number).lines()
        text = " ".join(line.text for line in lines)
        if len(text) < 300:  # no more than a library's stamp
            images = (one.get_bounds() for one in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE]))
            area = sum((right - left) * (top - bottom) for left, bottom, right, top in images)
            if area > (0.7 if text else 0.1) * page.get_width() * page.get_height():
                return lines, "scanned"
    if _is_garbled(text[len(text) // 4 :][:600] if len(text) > 800 else text):
        return lines, "garbled"
    if _UNREADABLE.search(text):  # perhaps one font of several
        lines = [line for line in lines if not (_UNREADABLE.search(line.text) and _is_garbled(line.text))]
    return lines, ""


def _is_garbled(text: str) -> bool:
    """A font without a map to Unicode gives control codes, symbols, or other letters, and so words without vowels."""
    letters = len(text) - text.count(" ")
    if len(_UNREADABLE.findall(text)) > 0.2 * letters:
        return True
    if letters > 40 and len(re.findall("[!-'*;-@\\\\`|~¡-ÿ]", text)) > 0.45 * letters:
        return True
    words = re.findall("[A-Za-z]{4,}", text)
    unspoken = sum(map(len, re.findall("(?i)[b-df-hj-np-tv-xz]{5,}", text)))
    return len(words) > 8 and unspoken > 0.28 * sum(map(len, words))


def _unwrapped(paragraphs: list[list[str]]) -> str:
    """Join lines. A hyphen at a line's end stays if the paper has the word with it, or only its halves, elsewhere."""
    whole = " ".join(line for lines in paragraphs for line in lines).lower()
    words = {word.strip(".,;:()[]") for word in set(whole.split())}
    halves = {half for word in words if "-" in word for half in word.split("-") if len(half) > 2}
    texts = []
    for lines in paragraphs:
        parts = []
        for line, following in zip(lines, [*lines[1:], ""], strict=True):
            if not following or not _LINE_END.match(line[-1]) or not line[-2:-1].strip():
                parts.append(line + (" " if not line.endswith(("–", "—", "/")) or line[-2:-1] == " " else ""))
                continue
            head = re.split(r"[^\w-]", line[-40:-1])[-1].lower()
            tail = re.split(r"[^\w-]", following[:40], maxsplit=1)[0]
            is_compound = head + tail.lower() not in words and (
                f"{head}-{tail.lower()}" in words
                or tail[:1].isupper() > line[-2].isupper()
                or not (head[-1:].isalpha() and tail[:1].isalpha())
                or (len(tail) > 3 and (halves.issuperset((head, tail)) or (len(head) > 3 and {head, tail} <= words)))
            )
            parts.append(line[:-1] + ("-" if is_compound else ""))
        texts.append("".join(parts).strip())
    text = _UNREADABLE.sub("", "\n\n".join(filter(None, texts)).replace(BREAK, "-").replace("\xad", ""))
    text = _SPACES_AND_LIGATURES.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return _LOOSE_ACCENT.sub(_accented, text).strip()


def _accented(found: re.Match[str]) -> str:
    """TeX's older fonts draw an accent, and then its letter."""
    return unicodedata.normalize("NFC", found[2].replace("ı", "i") + _ACCENTS[found[1]])
