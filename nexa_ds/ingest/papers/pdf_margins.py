"""Take out what a PDF has in its margins: running heads, page numbers and line numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from nexa_ds.ingest.papers.pdf_lines import Line

CAPTION = re.compile(
    r"(?i:(?:supplementary )?(?:fig(?:ure|\.)?|table|scheme)) ?S?[\dIVX]+(?:\.\d+)?(?: ?[.:|] ?| [A-Z]|$)"
)
_PAGE_NUMBER = re.compile(r"(?i)[-–\[( ]*(page )?(\d{1,5}|[ivx]{1,5})( ?(of|/) ?\d+)?[-–\]) ]*")
_FIRST_NUMBER = re.compile(r"^(?:[\^_]\{)?(\d{1,5})\}?(?: |$)")
_LAST_NUMBER = re.compile(r"(?: | ?[\^_]\{)(\d{1,5})\}?$")


def without_margins(pages: Sequence[list[Line]]) -> list[Line]:
    pages = _without_running_heads(pages)
    for is_left, pattern in ((True, _FIRST_NUMBER), (False, _LAST_NUMBER)):
        numbered = [_numbered(page, is_left) for page in pages]
        every_line = [line for page, own in zip(pages, numbered, strict=True) for line in _counting(own, len(page))]
        for line in every_line or _counting_in_fives(pages, numbered, is_left):
            line.text = pattern.sub("", line.text)
        pages = [[line for line in page if line.text] for page in pages]
    return [line for page in pages for line in page]


def _without_running_heads(pages: Sequence[list[Line]]) -> list[list[Line]]:
    """Drop page numbers, and what stands apart at the top or bottom of several pages."""
    margins = [_margin(page, 1) + _margin(page, -1) for page in pages]

    def key(line: Line) -> tuple[str, bool]:
        return re.sub(r"[\d\s]+", "", line.text), line.size > 13  # a title may come again as the running head

    counts = Counter(one for margin in margins for one in set(map(key, margin)))
    least = 2 if len(pages) < 12 else 3
    dropped = {
        id(line)
        for margin in margins
        for line in margin
        if _PAGE_NUMBER.fullmatch(line.text) or (counts[key(line)] >= least and not CAPTION.match(line.text))
    }
    return [[line for line in page if id(line) not in dropped] for page in pages]


def _margin(page: list[Line], side: int) -> list[Line]:
    """The outermost few lines, if a gap parts them from the rest."""
    ordered = sorted(page, key=lambda line: -side * line.y)[:7]
    found = 1 if len(page) == 1 or (ordered and _PAGE_NUMBER.fullmatch(ordered[0].text)) else 0
    for count, (outer, inner) in enumerate(pairwise(ordered), 1):
        if abs(ordered[0].y - outer.y) > 4 * outer.size:
            break
        found = count if abs(outer.y - inner.y) > 1.6 * outer.size else found
    return ordered[:found]


def _numbered(page: list[Line], is_left: bool) -> list[tuple[int, Line]]:
    if is_left:
        found = [(_FIRST_NUMBER.match(line.text), line) for line in page if line.text[0] in "0123456789^_"]
    else:
        found = [(_LAST_NUMBER.search(line.text[-9:]), line) for line in page if line.text[-1] in "0123456789}"]
    return [(int(number[1]), line) for number, line in found if number]


def _counting(numbered: list[tuple[int, Line]], page_length: int) -> list[Line]:
    """The lines of a page that numbers every line. A number out of sequence is the text's own."""
    numbers = {number for number, _ in numbered}
    if sum(after[0] == before[0] + 1 for before, after in pairwise(numbered)) < max(8, 0.4 * page_length):
        return []
    bare = {number for number, line in numbered if line.text.isdigit()}
    return [
        line
        for number, line in numbered
        if (number - 1 in numbers or number + 1 in numbers) and (line.text.isdigit() or number not in bare)
    ]


def _counting_in_fives(
    pages: Sequence[list[Line]], numbered: list[list[tuple[int, Line]]], is_left: bool
) -> list[Line]:
    """The lines of a paper that numbers every fifth or tenth line, beside its text."""
    found = []
    for page, own in zip(pages, numbered, strict=True):
        fives = [(number, line) for number, line in own if number % 5 == 0]
        for number, line in fives:
            x = line.left + 0.3 * line.size if is_left else line.right - 0.3 * line.size
            crossing = sum(other.left < x < other.right for other in page)  # a running title may, and the numbers do
            if len(page) > 4 and crossing <= min(len(fives), len(page) / 5) + 1:
                found.append((number, line))
    steps = sum(after[0] - before[0] in (5, 10) for before, after in pairwise(found))
    return [line for _, line in found] if steps >= max(2, len(found) / 2, len(pages)) else []
