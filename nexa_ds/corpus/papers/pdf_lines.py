"""A PDF page's lines of text with their places and fonts, from PDFium.

A call into PDFium for each character would double the time, so only lines that seem to hold scripts get that.
"""

import ctypes
import math
import re
from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pypdfium2.raw as pdfium

_BREAK = "\ufffe"  # PDFium's mark for a hyphen at the end of a line
_LINE = re.compile(f"[^\\s{_BREAK}](?:[^\r\n{_BREAK}]*[^\\s{_BREAK}])?{_BREAK}?")
_GUTTER = 0.9  # the least gap between columns, in font sizes


@dataclass(slots=True)
class _Line:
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


class _PageReader:
    """Reads one page. Lines come in the order that they were drawn, which typesetters make the reading order."""

    def __init__(self, page: Any, number: int) -> None:
        self._textpage, self._number, self._middle = page.get_textpage(), number, page.get_width() / 2
        self._raw, self._matrix = self._textpage.raw, pdfium.FS_MATRIX()
        self._numbers = [ctypes.c_double() for _ in range(4)]
        self._name, self._flags = ctypes.create_string_buffer(128), ctypes.c_int()
        self._text = self._textpage.get_text_range(errors="replace")
        if len(self._text) != (count := self._textpage.count_chars()):  # it hides some, so indices would be off
            codes = (pdfium.FPDFText_GetUnicode(self._raw, index) for index in range(count))
            self._text = "".join(_BREAK if code == 2 else chr(min(code or 0xFFFD, 0x10FFFF)) for code in codes)

    def lines(self) -> list[_Line]:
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

    def _line(self, start: int, end: int) -> tuple[_Line, int]:
        """A line, and the index at which it seems to cross into a second column, or 0."""
        text = self._text[start:end]
        middle = (start + end) // 2
        while middle > start and not self._text[middle].isalpha():
            middle -= 1
        (size, angle), base = self._size(middle), middle
        if middle > start and (first := self._size(start)[0]) > 1.15 * size and self._size(end - 1)[0] > 1.15 * size:
            size, base = first, start  # the middle is a script
        y = self._origin(base, angle)[1]
        left, right = self._origin(start, angle)[0], self._origin(end - 1, angle)[0] + size / 2
        gutter = 0
        if not angle and (runs := pdfium.FPDFText_CountRects(self._raw, start, end - start)) > 1:
            has_scripts, has_gutter = self._look_at_runs(runs, y, size)
            text = self._with_scripts(start, end, y, size) if has_scripts else text
            gutter = self._gutter(start, end) if has_gutter else 0
        font = self._font(middle)
        is_one_font = len(text) > 150 or self._font(start) == font == self._font(end - 1)
        return _Line(text.rstrip(), left, right, y, size, font, angle, self._number, is_one_font), gutter

    def _look_at_runs(self, runs: int, y: float, size: float) -> tuple[bool, bool]:
        """Whether any run of one font is raised or lowered, and whether a gap parts the line in mid-page."""
        left, top, right, bottom = self._numbers
        has_scripts, has_gutter, edge = False, False, math.inf
        for run in range(runs):
            pdfium.FPDFText_GetRect(self._raw, run, left, top, right, bottom)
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
        x, height, origin, levels = *self._numbers[:2], pdfium.FPDFText_GetCharOrigin, []
        for index in range(start, end):
            level = ""
            if self._text[index] != " ":
                origin(self._raw, index, x, height)
                if 0.08 * size < abs(height.value - y) < 0.7 * size and self._size(index)[0] < 0.9 * size:
                    level = "^" if height.value > y else "_"
            levels.append(level)
        runs = groupby(zip(self._text[start:end], levels, strict=True), key=lambda pair: pair[1])
        return "".join(_script(level, "".join(letter for letter, _ in run)) for level, run in runs)

    def _size(self, index: int) -> tuple[float, int]:
        """A character's size on the page, and its direction in quarter turns."""
        matrix = self._matrix
        pdfium.FPDFText_GetMatrix(self._raw, index, matrix)
        size = abs(pdfium.FPDFText_GetFontSize(self._raw, index)) * math.hypot(matrix.c, matrix.d)
        return round(size, 1) or 1.0, round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) % 4 if matrix.b else 0

    def _origin(self, index: int, angle: int) -> tuple[float, float]:
        pdfium.FPDFText_GetCharOrigin(self._raw, index, *self._numbers[:2])
        x, y = self._numbers[0].value, self._numbers[1].value
        return ((x, y), (y, -x), (-x, -y), (-y, x))[angle]

    def _font(self, index: int) -> bytes:
        pdfium.FPDFText_GetFontInfo(self._raw, index, self._name, len(self._name), self._flags)
        return self._name.value.rpartition(b"+")[2]


def _script(level: str, text: str) -> str:
    return f"{level}{{{text}}}" if level else text


def _joined(pieces: list[_Line]) -> list[_Line]:
    """PDFium ends a line at a tall formula or a script. Put such pieces back on their line."""
    lines: list[_Line] = []
    for piece in pieces:
        line = lines[-1] if lines else None
        size = max(line.size, piece.size) if line else 0
        if not line or abs(piece.y - line.y) > 0.65 * size or not -1.5 * size < piece.left - line.right < 3 * size:
            lines.append(piece)
            continue
        if piece.size < 0.9 * line.size and abs(piece.y - line.y) > 0.08 * size:
            line.text += _script("^" if piece.y > line.y else "_", piece.text)
        else:
            line.text += " " * (piece.text[0] not in ".,;:)]") + piece.text
            if piece.right - piece.left > line.right - line.left:
                line.y, line.size, line.font = piece.y, piece.size, piece.font
        line.right = max(line.right, piece.right)
    return lines
