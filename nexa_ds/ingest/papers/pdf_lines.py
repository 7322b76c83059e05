"""A PDF page's lines of text, with their places, fonts and scripts.

A call into PDFium for each character would double the time, so only lines that seem to hold scripts or signs get that.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from nexa_ds.ingest.papers.pdf_characters import BREAK, END, Box, Characters
from nexa_ds.ingest.papers.pdf_fonts import Fonts
from nexa_ds.ingest.papers.pdf_glyphs import UNREADABLE

_LINE = re.compile(f"[^\\s{BREAK}][^{END}{BREAK}]*(?<!\\s){BREAK}?")
_WORD = re.compile("[A-Za-z\u0400-\u04ff\u3040-\u9fff]{4}")
_Runs = dict[tuple[int, int, int], int]  # runs' numbers by their width, bottom and top, which tell the same glyphs
_SHORT = 16  # characters, in a piece of a line that may be nearly all scripts
_GUTTER = 0.9  # the least gap between columns, in font sizes
_RETURN = 40  # the least way back to the start of the next line, in points
_SIGNS_WIDTH = 2.2  # the most that a run such as "= −" takes, in font sizes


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

    def __init__(self, page: Any, number: int, fonts: Fonts) -> None:
        self._characters, self._fonts = Characters(page), fonts
        self._number, self._middle = number, page.get_width() / 2
        self._style: tuple[bytes, float, bool] = b"", 0, True  # of the line before

    def lines(self) -> list[Line]:
        """The lines that run in the page's main direction. Margin stamps and axis labels do not."""
        found = list(self._spans(0, len(self._characters.text)))
        read = [self._line(*span) for span in found]
        lines = [line for line, _ in read]
        if sum(bool(gutter) for _, gutter in read) > max(2, len(read) / 2):  # two columns, drawn row by row
            halves = [
                [self._part(start, gutter), self._part(gutter, end)] if gutter else [line]
                for (start, end, _), (line, gutter) in zip(found, read, strict=True)
            ]
            last = max(index for index, own in enumerate(halves) if len(own) == 2)
            columns = [line for own in halves[: last + 1] for line in own]
            rest = [own[0] for own in halves[last + 1 :]]
            lines = sorted(columns + rest, key=lambda line: line.left > 0.9 * self._middle)
        angles: Counter[int] = Counter()
        for line in lines:
            angles[line.angle] += len(line.text)
        main = max(angles, key=angles.__getitem__, default=0)
        return _joined([line for line in lines if line.angle == main and line.text])

    def _spans(self, first: int, last: int) -> Iterator[tuple[int, int, list[Box]]]:
        """Each line's ends, and its runs' boxes. PDFium does not end a line if the next starts with a script."""
        for match in _LINE.finditer(self._characters.text, first, last):
            start, end = match.span()
            boxes = self._characters.run_boxes(start, end)
            number = _first_of_next_line(boxes) if boxes and boxes[-1][1] < boxes[0][3] else 0
            if number and start < (cut := self._characters.start_of_run(start, end, number)) < end:
                yield from self._spans(start, cut)
                yield from self._spans(cut, end)
            else:
                yield start, end, boxes

    def _part(self, start: int, end: int) -> Line:
        return self._line(start, end, self._characters.run_boxes(start, end))[0]

    def _line(self, start: int, end: int, boxes: list[Box]) -> tuple[Line, int]:
        """A line, and the index at which it seems to cross into a second column, or 0."""
        characters = self._characters
        word = _WORD.search(characters.text, (start + end) // 2, end) or _WORD.search(characters.text, start, end)
        middle = word.start() + 2 if word else start
        size, angle = characters.size_and_angle(middle)
        samples = range(start, end) if end - start < _SHORT else (start, (start + end) // 2, end - 1)
        if boxes and size != self._style[1] and max(map(characters.size, samples)) > size:
            middle = self._main_character(start, end)  # that was a script, or a small capital
            size = characters.size(middle)
        left, y = characters.origin(start, angle)
        if boxes:
            y = characters.origin(middle, angle)[1]
        font = characters.font(middle)
        is_trusted = self._fonts.is_trusted(font)
        if (font, size) != self._style[:2] or not is_trusted:
            is_one_font = not boxes or characters.font(start) == font == characters.font(end - 1)
            self._style = font, size, is_one_font
            if word and is_one_font and end - start > 7:
                self._fonts.of_words.add(font)
                is_trusted = True
        text, gutter = characters.spaced(start, end), 0
        if not angle:
            has_gutter, raised, short = self._look_at_runs(boxes, y, size) if boxes else (False, {}, {})
            is_unreadable = not text.rstrip(BREAK).isprintable() and UNREADABLE.search(text)
            if raised or is_unreadable or not is_trusted or (short and self._has_other_fonts(start, end, short)):
                plain, text = text, self._mixed_text(start, end, y, size)
                if text == plain:
                    self._fonts.plain_boxes.update(raised, short)
            gutter = self._gutter(start, end) if has_gutter else 0
        right = characters.right(end - 1, angle)
        return Line(text.strip(), left, right, y, size, font, angle, self._number, self._style[2]), gutter

    def _look_at_runs(self, boxes: list[Box], y: float, size: float) -> tuple[bool, _Runs, _Runs]:
        """Whether a gap parts the line in mid-page, the runs that may be scripts, and those that may be signs."""
        has_gutter, edge = False, math.inf
        raised: _Runs = {}
        short: _Runs = {}
        for number, (left, top, right, bottom) in enumerate(boxes):
            low, high = (bottom - y) / size, (top - y) / size
            is_raised = (low > 0.1 and high > 0.45) or (low < -0.04 and 0 < high < 0.5 and high - low < 0.65)
            if is_raised or right - left < _SIGNS_WIDTH * size:
                shape = int(50 * (right - left)), int(500 * low), int(500 * high)
                if shape not in self._fonts.plain_boxes:
                    (raised if is_raised else short)[shape] = number
            if left - edge > _GUTTER * size and abs(left / self._middle - 1.05) < 0.12:
                has_gutter = True
            edge = right
        return has_gutter, raised, short

    def _has_other_fonts(self, start: int, end: int, short: _Runs) -> bool:
        firsts = (self._characters.start_of_run(start, end, number) for number in short.values())
        if all(self._fonts.is_trusted(self._characters.font(first)) for first in firsts):
            self._fonts.plain_boxes.update(short)
            return False
        return True

    def _gutter(self, start: int, end: int) -> int:
        words = (start + word.start() for word in re.finditer(r"(?<= )\S", self._characters.text[start:end]))
        found = next((index for index in words if self._characters.origin(index)[0] > 0.98 * self._middle), 0)
        return found if found - start > 15 and end - found > 5 else 0

    def _main_character(self, start: int, end: int) -> int:
        """A character of the largest size that a fair part of the line has, or any part of a short one."""
        by_size: dict[float, list[range]] = {}
        for run in self._characters.runs(start, end):
            by_size.setdefault(self._characters.size(run.start), []).append(run)
        counts = {size: sum(map(len, runs)) for size, runs in by_size.items()}
        least = 1 if end - start < _SHORT else 0.3 * max(counts.values())
        size = max(size for size, count in counts.items() if count >= least)
        return max(by_size[size], key=len).start

    def _mixed_text(self, start: int, end: int, y: float, size: float) -> str:
        """A line's text, with its true signs, and its scripts marked."""
        characters, parts = self._characters, []
        for run in characters.runs(start, end):
            text = characters.text[run.start : run.stop]
            if text == " ":  # PDFium's own, between two runs
                parts.append(text)
                continue
            text = self._fonts.true_text(characters, run)
            if shown := text.strip():
                first = run.start + text.find(shown)
                height = characters.origin(first)[1]
                if 0.08 * size < abs(height - y) < 0.7 * size and characters.size(first) < 0.9 * size:
                    text = text.replace(shown, _script(shown, height - y))
            parts.append(text)
        return "".join(parts)


def _first_of_next_line(boxes: list[Box]) -> int:
    """The number of the first run that lies below the one before it and far to its left, or 0."""
    for number, ((_, _, right, bottom), (left, top, _, _)) in enumerate(pairwise(boxes), 1):
        if left < right - _RETURN and top < bottom:
            return number
    return 0


def _script(text: str, rise: float) -> str:
    return f"^{{{text}}}" if rise > 0 else f"_{{{text}}}"


def _joined(pieces: list[Line]) -> list[Line]:
    """PDFium ends a line at a tall formula or a script. Put such pieces back on their line."""
    lines: list[Line] = []
    for piece in pieces:
        line = lines[-1] if lines else None
        size = max(line.size, piece.size) if line else 0
        if not line or abs(piece.y - line.y) > 0.65 * size or not -1.5 * size < piece.left - line.right < 3 * size:
            lines.append(piece)
            continue
        rise = piece.y - line.y
        if piece.size < 0.9 * line.size and abs(rise) > 0.08 * size:
            line.text += _script(piece.text, rise)
        else:
            is_leading = line.size < 0.9 * piece.size and abs(rise) > 0.08 * size  # as in an isotope
            if is_leading:
                line.text = _script(line.text, -rise)
            is_touching = abs(piece.left - line.right) < 0.12 * size or piece.text[0] in ".,;:)]"
            line.text += piece.text if is_touching else " " + piece.text
            if is_leading or piece.right - piece.left > line.right - line.left:
                line.y, line.size, line.font = piece.y, piece.size, piece.font
        line.right = max(line.right, piece.right)
    return lines
