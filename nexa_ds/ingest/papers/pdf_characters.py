"""A PDF page's characters by index, with their places and fonts, from PDFium."""

import ctypes
import math
import re
from array import array
from bisect import bisect
from collections.abc import Iterator
from functools import partial
from itertools import groupby, repeat
from typing import Any

import pypdfium2.raw as pdfium

Box = tuple[float, float, float, float]  # left, top, right, bottom
BREAK = "\ufffe"  # PDFium's mark for a hyphen at the end of a line
END = "\u2028"  # of a line
NO_SPACE = "\u200b"  # in place of a space that PDFium made up
_FALSE_SPACES = "\t\n\v\f\r\x1c\x1d\x1e\x1f\x85"  # a font's own codes for its glyphs
_UNIT = re.compile("[0-9][A-Za-zµμ](?![0-9])")  # PDFium overlooks a thin space
_NAME_BYTES = ctypes.c_ulong(128)


def _unchecked(name: str, result: Any = None) -> Any:
    """One of PDFium's text functions, without the conversion of arguments that takes most of a call's time."""
    checked = getattr(pdfium, f"FPDFText_{name}")
    function = ctypes.cast(checked, type(checked))
    function.restype = result or checked.restype
    return function


_unicode, _origin, _matrix, _font_size, _font_info, _count_rects, _rect = map(
    _unchecked, ("GetUnicode", "GetCharOrigin", "GetMatrix", "GetFontSize", "GetFontInfo", "CountRects", "GetRect")
)
_loose_box, _text_object = _unchecked("GetLooseCharBox"), _unchecked("GetTextObject", ctypes.c_void_p)


class Characters:
    """Places are in points, sizes are as printed, and angles are in quarter turns."""

    def __init__(self, page: Any) -> None:
        self.page, self.textpage = page, page.get_textpage()
        self._raw, self._matrix, self._box = self.textpage.raw, pdfium.FS_MATRIX(), pdfium.FS_RECTF()
        self._to_matrix, self._to_box = ctypes.byref(self._matrix), ctypes.byref(self._box)
        self._numbers = [ctypes.c_double() for _ in range(4)]
        self._to_numbers = list(map(ctypes.byref, self._numbers))
        self._name, self._flags = ctypes.create_string_buffer(_NAME_BYTES.value), ctypes.byref(ctypes.c_int())
        text = self.textpage.get_text_range(errors="replace")
        if len(text) != (count := self.textpage.count_chars()):  # it hides some, so indices would be off
            codes = array("I", map(_unicode, repeat(self._raw), range(count))).tobytes()
            text = re.sub("\2", self._break_or_glyph, codes.decode("utf-32", "surrogatepass"))
        self.text: str = text.replace("\r\n", 2 * END)
        for code in _FALSE_SPACES:
            self.text = self.text.replace(code, chr(0xE000 + ord(code)))
        self.text = re.sub("\0 (?=\\S)", self._with_true_space, self.text)
        units = [found.start() for found in _UNIT.finditer(self.text)]
        self._thin_spaces = [index for index in reversed(units) if self._has_gap_after(index)]

    def spaced(self, start: int, end: int) -> str:
        """A part of the text, with its thin spaces."""
        text = self.text[start:end]
        for index in self._thin_spaces:
            if start <= index < end:
                text = f"{text[: index + 1 - start]} {text[index + 1 - start :]}"
        return text.replace(NO_SPACE, "")

    def runs(self, start: int, end: int) -> Iterator[range]:
        """The stretches that were drawn at once, and so have one font, size and baseline."""
        for _, same in groupby(map(_text_object, repeat(self._raw), range(start, end))):
            stop = start + len(list(same))
            yield range(start, stop)
            start = stop

    def run_boxes(self, start: int, end: int) -> list[Box]:
        """The box around each run, or nothing if there is just one. Far quicker than `runs`."""
        if (count := _count_rects(self._raw, start, end - start)) < 2:
            return []
        (left, top, right, bottom), boxes = self._numbers, []
        raw, (to_left, to_top, to_right, to_bottom) = self._raw, self._to_numbers
        for run in range(count):
            _rect(raw, run, to_left, to_top, to_right, to_bottom)
            boxes.append((left.value, top.value, right.value, bottom.value))
        return boxes

    def size_and_angle(self, index: int) -> tuple[float, int]:
        matrix = self._matrix
        _matrix(self._raw, index, self._to_matrix)
        size = round(10 * abs(_font_size(self._raw, index)) * math.hypot(matrix.c, matrix.d)) / 10
        return size or 1.0, round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) % 4 if matrix.b else 0

    def size(self, index: int) -> float:
        return self.size_and_angle(index)[0]

    def origin(self, index: int, angle: int = 0) -> tuple[float, float]:
        _origin(self._raw, index, self._to_numbers[0], self._to_numbers[1])
        x, y = self._numbers[0].value, self._numbers[1].value
        return ((y, -x), (-x, -y), (-y, x))[angle - 1] if angle else (x, y)

    def right(self, index: int, angle: int = 0) -> float:
        """Where the next character would start."""
        if angle:
            return self.origin(index, angle)[0]
        _loose_box(self._raw, index, self._to_box)
        return self._box.right

    def font(self, index: int) -> bytes:
        has_name = _font_info(self._raw, index, self._name, _NAME_BYTES, self._flags)
        return self._name.value.rpartition(b"+")[2] if has_name else b""

    def start_of_run(self, start: int, end: int, number: int) -> int:
        """The index of the first character in `run_boxes(start, end)[number]`."""
        return start + bisect(range(1, end - start), number, key=partial(_count_rects, self._raw, start))

    def _break_or_glyph(self, found: re.Match[str]) -> str:
        return BREAK if pdfium.FPDFText_IsHyphen(self._raw, found.start()) else found[0]

    def _with_true_space(self, found: re.Match[str]) -> str:
        """PDFium takes the glyph of code 0, which is TeX's minus, to have no width, and so sees a space after it."""
        gap = self.origin(found.end())[0] - self.right(found.start())
        return "\0" + NO_SPACE if abs(gap) < 0.15 * self.size(found.start()) else found[0]

    def _has_gap_after(self, index: int) -> bool:
        gap = self.origin(index + 1)[0] - self.right(index)
        return gap > 0.5 and gap > 0.1 * self.size(index)
