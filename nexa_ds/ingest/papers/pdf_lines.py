"""A PDF page's lines of text with their places and fonts, from PDFium.

A call into PDFium for each character would double the time, so only lines that seem to hold scripts get that.
"""

import ctypes
import math
import re
from array import array
from collections import Counter
from dataclasses import dataclass
from itertools import groupby, repeat
from typing import Any

import pypdfium2.raw as pdfium

BREAK = "\ufffe"  # PDFium's mark for a hyphen at the end of a line
_LINE = re.compile(f"[^\\s{BREAK}](?:[^\r\n{BREAK}]*[^\\s{BREAK}])?{BREAK}?")
_GUTTER = 0.9  # the least gap between columns, in font sizes
_NAME_BYTES = ctypes.c_ulong(128)


def _unchecked(name: str) -> Any:
    """One of PDFium's text functions, without the conversion of arguments that takes most of a call's time."""
    checked = getattr(pdfium, f"FPDFText_{name}")
    function = ctypes.cast(checked, type(checked))
    function.restype = checked.restype
    return function


_unicode, _char_origin, _char_matrix, _font_size, _font_info, _count_rects, _rect = map(
    _unchecked, ("GetUnicode", "GetCharOrigin", "GetMatrix", "GetFontSize", "GetFontInfo", "CountRects", "GetRect")
)


@dataclass(slots=True)
class Line:
    """`left` and `right` run along the text, and the baseline `y` up the page, in points."""

    text: str
    left: float
    right: float
    y: float
    size: float
    font: bytes
    angle: int = 0
    page: int = 0
    is_one_font: bool = True


class PageReader:
    """Reads one page. Lines come in the order that they were drawn, which typesetters make the reading order."""

    def __init__(self, page: Any, number: int) -> None:
        self._textpage, self._number, self._middle = page.get_textpage(), number, page.get_width() / 2
        self._raw, self._matrix = self._textpage.raw, pdfium.FS_MATRIX()
        self._numbers = [ctypes.c_double() for _ in range(4)]
        self._name, self._flags = ctypes.create_string_buffer(_NAME_BYTES.value), ctypes.byref(ctypes.c_int())
        self._to_numbers, self._to_matrix = list(map(ctypes.byref, self._numbers)), ctypes.byref(self._matrix)
        self._style: tuple[bytes, float, bool] = b"", 0, True  # of the line before
        self._text = self._textpage.get_text_range(errors="replace")
        if len(self._text) != (count := self._textpage.count_chars()):  # it hides some, so indices would be off
            codes = array("I", map(_unicode, repeat(self._raw), range(count))).tobytes()
            self._text = codes.decode("utf-32", "replace").replace("\2", BREAK).replace("\0", "\ufffd")

    def lines(self) -> list[Line]:
        """The lines that run in the page's main direction. Margin stamps and axis labels do not."""
        found = [(match.start(), match.end()) for match in _LINE.finditer(self._text)]
        read = [self._line(*ends) for ends in found]
        lines = [line for line, _ in read]
        if sum(bool(gutter) for _, gutter in read) > max(2, len(read) / 2):  # two columns, drawn row by row
            halves = [
                [self._line(start, gutter)[0], self._line(gutter, end)[0]] if gutter else [line]
                for (start, end), (line, gutter) in zip(found, read, strict=True)
            ]
            last = max(index for index, own in enumerate(halves) if len(own) == 2)
            columns = [line for own in halves[: last + 1] for line in own]
            rest = [own[0] for own in halves[last + 1 :]]
            lines = sorted(columns + rest, key=lambda line: line.left > 0.9 * self._middle)
        angles: Counter[int] = Counter()
        for line in lines:
            angles[line.angle] += len(line.text)
        main = max(angles, key=angles.__getitem__, default=0)
        return _joined([line for line in lines if line.angle == main])

    def _line(self, start: int, end: int) -> tuple[Line, int]:
        """A line, and the index at which it seems to cross into a second column, or 0."""
        text, raw = self._text[start:end], self._raw
        middle = (start + end) // 2
        while middle > start and not self._text[middle].isalpha():
            middle -= 1
        size, angle = self._size(middle)
        (left, y), right = self._origin(start, angle), self._origin(end - 1, angle)[0] + size / 2
        gutter, runs = 0, _count_rects(raw, start, end - start)
        if runs > 1:
            first_y, y = y, self._origin(middle, angle)[1]
            if y != first_y and min(first := self._size(start)[0], self._size(end - 1)[0]) > 1.15 * size:
                size, y = first, first_y  # the middle is a script
            has_scripts, has_gutter = (False, False) if angle else self._look_at_runs(runs, y, size)
            text = self._with_scripts(start, end, y, size) if has_scripts else text
            gutter = self._gutter(start, end) if has_gutter else 0
        font = self._font(middle)
        if (font, size) != self._style[:2]:
            self._style = font, size, runs == 1 or self._font(start) == font == self._font(end - 1)
        return Line(text.rstrip(), left, right, y, size, font, angle, self._number, self._style[2]), gutter

    def _look_at_runs(self, runs: int, y: float, size: float) -> tuple[bool, bool]:
        """Whether any run of one font is raised or lowered, and whether a gap parts the line in mid-page."""
        left, top, right, bottom = self._numbers
        has_scripts, has_gutter, edge = False, False, math.inf
        for run in range(runs):
            _rect(self._raw, run, *self._to_numbers)
            low, high = (bottom.value - y) / size, (top.value - y) / size
            has_scripts |= (low > 0.1 and high > 0.55) or (low < -0.04 and 0.1 < high < 0.5 and high - low < 0.65)
            has_gutter |= left.value - edge > _GUTTER * size and abs(left.value / self._middle - 1.05) < 0.12
            edge = right.value
        return has_scripts, has_gutter

    def _gutter(self, start: int, end: int) -> int:
        words = (start + word.start() for word in re.finditer(r"(?<= )\S", self._text[start:end]))
        found = next((index for index in words if self._origin(index, 0)[0] > 0.98 * self._middle), 0)
        return found if found - start > 15 and end - found > 5 else 0

    def _with_scripts(self, start: int, end: int, y: float, size: float) -> str:
        raw, height, (to_x, to_y) = self._raw, self._numbers[1], self._to_numbers[:2]
        heights = [(_char_origin(raw, index, to_x, to_y), height.value)[1] for index in range(start, end)]
        parts, at = [], start
        for own, run in groupby(heights):
            text = self._text[at : at + len(list(run))]
            shown = text.strip()
            first = at + text.find(shown)
            if shown and 0.08 * size < abs(own - y) < 0.7 * size and self._size(first)[0] < 0.9 * size:
                parts.append(text.replace(shown, _script("^" if own > y else "_", shown)))
            else:
                parts.append(text)
            at += len(text)
        return "".join(parts)

    def _size(self, index: int) -> tuple[float, int]:
        """A character's size on the page, and its direction in quarter turns."""
        matrix = self._matrix
        _char_matrix(self._raw, index, self._to_matrix)
        size = abs(_font_size(self._raw, index)) * math.hypot(matrix.c, matrix.d)
        return round(size, 1) or 1.0, round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) % 4 if matrix.b else 0

    def _origin(self, index: int, angle: int) -> tuple[float, float]:
        _char_origin(self._raw, index, self._to_numbers[0], self._to_numbers[1])
        x, y = self._numbers[0].value, self._numbers[1].value
        return ((y, -x), (-x, -y), (-y, x))[angle - 1] if angle else (x, y)

    def _font(self, index: int) -> bytes:
        _font_info(self._raw, index, self._name, _NAME_BYTES, self._flags)
        return self._name.value.rpartition(b"+")[2]


def _script(level: str, text: str) -> str:
    return f"{level}{{{text}}}" if level else text


def _joined(pieces: list[Line]) -> list[Line]:
    """PDFium ends a line at a tall formula or a script. Put such pieces back on their line."""
    lines: list[Line] = []
    for piece in pieces:
        line = lines[-1] if lines else None
        size = max(line.size, piece.size) if line else 0
        if not line or abs(piece.y - line.y) > 0.65 * size or not -1.5 * size < piece.left - line.right < 3 * size:
            lines.append(piece)
            continue
        if piece.size < 0.9 * line.size and abs(piece.y - line.y) > 0.08 * size:
            line.text += _script("^" if piece.y > line.y else "_", piece.text)
        else:
            line.text += (" " if piece.text[0] not in ".,;:)]" else "") + piece.text
            if piece.right - piece.left > line.right - line.left:
                line.y, line.size, line.font = piece.y, piece.size, piece.font
        line.right = max(line.right, piece.right)
    return lines
