"""Tell a sign by its shape, where a PDF's font gives no character for it, or a wrong one.

Publishers' symbol fonts call a minus "2", an equals sign "5" or "¼" and a micro sign "m", each font in its own way.
PDFium does not give glyph names, and many of these fonts have none that tell. So the glyph is drawn, and compared with
the same signs in the standard fonts.
"""

import ctypes
import math
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pypdfium2.raw as pdfium

from nexa_ds.ingest.papers.pdf_characters import Characters
from nexa_ds.ingest.streams import UNKNOWN

UNREADABLE = re.compile("[\x00-\t\x0b-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd]")
_SIGNS = {
    b"Symbol": "−+±×=<>≤≥≈≠≡∼°′″•⋅→←↔∞∝∂√∈∗()[]{}/|%αβγδεζηθκλμνξπρστφϕχψωΓΔΘΛΠΣΦΨΩ",
    b"Helvetica": "+±×÷=<>°·©®†‡§*()[]/%,.:;μ",
    b"Times-Roman": "†‡§¶*,;—",
}
_LIGATURES = ("fi", "fl", "ff", "ft")  # or fi would pass for θ
_TEXT_FONTS = (b"Times-Roman", b"Times-Italic", b"Helvetica", b"Helvetica-BoldOblique")
_CODES = {"μ": "µ", "Δ": "∆", "Ω": "\u2126"}  # what the standard fonts call them
_PIXELS = 48  # to the font size
_GRID, _ZONES = 24, 6
_WAYS = np.arange(8)[:, None, None] * math.pi / 4
_ALIKE = 0.1  # the most that two drawings of one sign differ
_MARGIN = 0.08  # how much better another sign must fit than the one that the font claims
_UNLIKE = 0.3  # the least that a glyph differs from a character that it surely is not


class _Shape(NamedTuple):
    """A glyph, or with one more axis a stack of them. Lengths are in font sizes."""

    edges: Any  # a unit vector: how much of the outline faces each of 8 ways, in each zone
    middle: Any  # the height of its centre over the baseline
    extent: Any  # its longer side

    def outline_difference(self, other: "_Shape") -> Any:
        return 1 - np.einsum("...i,i", other.edges, self.edges)  # BLAS would start threads

    def difference(self, other: "_Shape") -> Any:
        place = (self.middle - other.middle) ** 2 + 0.15 * np.log(self.extent / other.extent) ** 2
        return self.outline_difference(other) + place


def identify(characters: Characters, run: range, index: int, is_suspect: bool) -> str:
    """What the glyph at `index` of a run shows: the character that it claims, another sign, a space, or `UNKNOWN`.

    In a suspect font, a sign that fits only a little better wins too.
    """
    claimed, size, textpage = characters.text[index], characters.size(index), characters.textpage
    is_readable = not UNREADABLE.match(claimed)
    own, boxes = textpage.get_charbox(index), [textpage.get_charbox(one) for one in run if characters.text[one] != " "]
    if is_readable and boxes.count(own) > 1:  # a ligature
        return claimed
    left, right = min(box[0] for box in boxes), max(box[2] for box in boxes)
    top = (max(box[3] for box in boxes) - characters.origin(index)[1]) / size
    is_plausible = 0 < right - left < 100 * size and own[3] - own[1] < 5 * size  # a bitmap font may give any size
    drawing = pdfium.FPDFText_GetTextObject(textpage, index)
    if not is_plausible or (pixels := _drawn(characters.page.pdf, characters.page, drawing)) is None:
        return claimed if is_readable else UNKNOWN
    if len(inked := np.flatnonzero(pixels.any(axis=0))):
        pixels = pixels[:, inked[0] : inked[-1] + 1]
    start, end = (round((x - left) / (right - left) * pixels.shape[1]) for x in (own[0], own[2]))
    if not (shape := _shape(pixels[:, start:end], top)):
        return claimed if is_readable else " "
    return _closest(shape, claimed if is_readable else "", _MARGIN / 4 if is_suspect else _MARGIN)


def _closest(shape: _Shape, claimed: str, margin: float) -> str:
    as_claimed = []
    for font in _TEXT_FONTS:
        as_claimed += [one for _, one in _standard(font, claimed)]
        if as_claimed and shape.difference(as_claimed[-1]) < margin:
            return claimed
    difference = min(map(shape.difference, as_claimed), default=_UNLIKE / 2)
    signs, shapes = _signs()
    differences = shape.difference(shapes)
    least, sign = differences.min(), signs[differences.argmin()]
    if least < _ALIKE and (not claimed or (least + margin < difference and sign != UNKNOWN)):
        return sign
    if claimed.isalpha():  # letters vary more
        return claimed if difference < 1.5 * _UNLIKE else UNKNOWN
    difference = min(map(shape.outline_difference, as_claimed), default=0)  # brackets come in any size
    return claimed if claimed and difference < _UNLIKE else UNKNOWN


@cache
def _signs() -> tuple[list[str], _Shape]:
    signs = [one for font, characters in _SIGNS.items() for one in _standard(font, characters)]
    signs += [one for font in _TEXT_FONTS for one in _standard(font, _LIGATURES)]
    signs += _standard(b"Symbol", "αβγδεηθκλμπρστφχω", slant=0.25)
    shapes = dict(signs)
    # TeX has these two at full size on the line, and raises them as scripts.
    signs += [(sign, shapes[like]._replace(middle=0.27, extent=0.48)) for sign, like in ("′/", "°°")]
    signs += [(UNKNOWN, shape) for _, shape in _standard(b"Helvetica", "0123456789")]  # or 8 would pass for δ
    stack = map(np.array, zip(*(shape for _, shape in signs), strict=True))
    return [sign for sign, _ in signs], _Shape(*stack)


@cache
def _standard(font: bytes, characters: Sequence[str], slant: float = 0) -> list[tuple[str, _Shape]]:
    """The shapes of those of `characters` that a standard font has."""
    document, shapes = _scratch_document(), []
    for character in characters:
        drawing = pdfium.FPDFPageObj_NewTextObj(document, font, _PIXELS)
        pdfium.FPDFText_SetText(drawing, (ctypes.c_ushort * 3)(*map(ord, _CODES.get(character, character))))
        pdfium.FPDFPageObj_Transform(drawing, 1, 0, slant, 1, 0, 0)
        left, bottom, right, top = (ctypes.c_float() for _ in range(4))
        pdfium.FPDFPageObj_GetBounds(drawing, left, bottom, right, top)
        pixels = _drawn(document, None, drawing)
        if pixels is not None and (shape := _shape(pixels, top.value / _PIXELS)):
            shapes.append((character, shape))
        pdfium.FPDFPageObj_Destroy(drawing)
    return shapes


@cache
def _scratch_document() -> Any:
    return pdfium.FPDF_CreateNewDocument()


def _drawn(document: Any, page: Any, drawing: Any) -> np.ndarray | None:
    """Where a text object has ink, as (rows, columns)."""
    matrix, font_size = pdfium.FS_MATRIX(), ctypes.c_float()
    pdfium.FPDFPageObj_GetMatrix(drawing, matrix)
    pdfium.FPDFTextObj_GetFontSize(drawing, font_size)
    size = abs(font_size.value * matrix.d)  # within a form, this is not the size on the page
    if not size or not (raw := pdfium.FPDFTextObj_GetRenderedBitmap(document, page, drawing, _PIXELS / size)):
        return None
    shape = pdfium.FPDFBitmap_GetHeight(raw), pdfium.FPDFBitmap_GetWidth(raw), 4
    pixels = ctypes.string_at(pdfium.FPDFBitmap_GetBuffer(raw), math.prod(shape))
    pdfium.FPDFBitmap_Destroy(raw)
    return np.frombuffer(pixels, np.uint8).reshape(shape)[:, :, 3] > 80


def _shape(pixels: np.ndarray, top: float) -> _Shape | None:
    rows, columns = np.flatnonzero(pixels.any(axis=1)), np.flatnonzero(pixels.any(axis=0))
    if not len(rows):
        return None
    first, last = int(rows[0]), int(rows[-1]) + 1
    ink = pixels[first:last, columns[0] : columns[-1] + 1]
    (height, width), extent = ink.shape, max(ink.shape)
    # The shorter side is stretched part of the way, since fonts differ in their proportions.
    image = (
        _blur(_GRID, height, 0.85 * (height / extent) ** 0.4)
        @ ink
        @ _blur(_GRID, width, 0.85 * (width / extent) ** 0.4).T
    )
    down, across = image[2:, 1:-1] - image[:-2, 1:-1], image[1:-1, 2:] - image[1:-1, :-2]
    along = np.maximum(0, np.cos(_WAYS) * across + np.sin(_WAYS) * down) ** 2
    facing = along * along * along / (np.hypot(down, across) ** 5 + 1e-9)
    pool = _blur(_ZONES, _GRID - 2, 1)
    edges = np.sqrt(pool @ facing @ pool.T).ravel()
    return _Shape(edges / np.linalg.norm(edges), top - (first + last) / 2 / _PIXELS, extent / _PIXELS)


@lru_cache(1024)
def _blur(cells: int, pixels: int, share: float) -> np.ndarray:
    """The (cells, pixels) matrix that spreads a row of pixels over the middle `share` of a row of cells."""
    places = (((np.arange(pixels) + 0.5) / pixels - 0.5) * share + 0.5) * cells - 0.5
    return np.exp(-1.5 * (np.arange(cells)[:, None] - places) ** 2)
