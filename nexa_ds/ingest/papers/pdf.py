"""Read a PDF's text layer, or say why it has none to learn from."""

import re
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium

from nexa_ds.errors import InputError
from nexa_ds.ingest.papers.pdf_fonts import Fonts
from nexa_ds.ingest.papers.pdf_glyphs import UNREADABLE
from nexa_ds.ingest.papers.pdf_layout import paragraphs_of
from nexa_ds.ingest.papers.pdf_lines import Line, PageReader
from nexa_ds.ingest.papers.pdf_words import unwrapped
from nexa_ds.ingest.papers.text import too_large
from nexa_ds.ingest.streams import UNKNOWN, Doubt, Record, Unusable

_MAX_BYTES = 2**30
_MAX_PAGES = 10_000
_OWN_READER = "Run OCR on it, or give `prepare` your own reader for .pdf"


def read_pdf(path: Path, shown: Path, notify: Callable[[str], None]) -> Record:
    """Return the prose of the PDF at `path`. Messages call it `shown`."""
    if path.stat().st_size > _MAX_BYTES:
        raise too_large(shown, _MAX_BYTES, "bytes")
    try:
        with closing(pypdfium2.PdfDocument(path)) as document:
            if len(document) > _MAX_PAGES:
                raise too_large(shown, _MAX_PAGES, "pages")
            fonts = Fonts()
            pages = [_read_page(document, number, fonts) for number in range(len(document))]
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
    if not (text := unwrapped(paragraphs_of(good))):
        raise Unusable(f"it has no text layer, as if scanned or drawn. {_OWN_READER}")
    places = (found.start() for found in re.finditer(UNKNOWN, text))
    return Record(1, text, [Doubt("unreadable glyph", text[max(0, at - 8) : at + 9]) for at in places])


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


def _read_page(document: Any, number: int, fonts: Fonts) -> tuple[list[Line], str]:
    """A page's lines, and "scanned" or "garbled" if they are not its content."""
    with closing(document[number]) as page:
        lines = PageReader(page, number, fonts).lines()
        text = " ".join(line.text for line in lines)
        if len(text) < 300:  # no more than a library's stamp
            images = (one.get_bounds() for one in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE]))
            area = sum((right - left) * (top - bottom) for left, bottom, right, top in images)
            if area > (0.7 if text else 0.1) * page.get_width() * page.get_height():
                return lines, "scanned"
    if UNREADABLE.search(text):  # perhaps one font of several
        for line in lines:
            if UNREADABLE.search(line.text) and len(line.text) > 8 and _is_garbled(line.text):
                line.text = UNKNOWN
        readable = " ".join(line.text for line in lines if line.text != UNKNOWN)
        if len(readable) < min(300, len(text) / 2):
            return lines, "garbled"
        text = readable
    return lines, "garbled" if _is_garbled(text[len(text) // 4 :][:600] if len(text) > 800 else text) else ""


def _is_garbled(text: str) -> bool:
    """A font without a map to Unicode gives control codes, symbols, or other letters, and so words without vowels."""
    letters = len(text) - text.count(" ")
    if len(UNREADABLE.findall(text)) > 0.2 * letters:
        return True
    if letters > 40 and len(re.findall("[!-'*;-@\\\\`|~¡-ÿ]", text)) > 0.45 * letters:
        return True
    unspoken = sum(map(len, re.findall("[b-df-hj-np-tv-xz]{5,}", text.lower())))
    words = re.findall("[A-Za-z]{4,}", text) if unspoken else []
    return len(words) > 8 and unspoken > 0.28 * sum(map(len, words))
