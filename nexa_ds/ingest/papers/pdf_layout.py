"""From a PDF's lines to its prose: paragraphs and headings, without running heads, figure labels or references."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from nexa_ds.ingest.papers.pdf_characters import BREAK
from nexa_ds.ingest.papers.pdf_lines import Line
from nexa_ds.ingest.papers.pdf_margins import CAPTION, without_margins
from nexa_ds.ingest.papers.text import REFERENCES, YEAR

_FINISHED = re.compile(r"[.!?:。](?<!\bal.)(?<!\be\.g.)(?<!\bi\.e.)(?<!\bFig.)[\"'”’)\]]*(?:\^\{[^{}]*\}|\d{1,2})?$")
_FULL_STOP = re.compile(r"[\d)}a-z]\.(?: [A-Z^]|$)")
_INITIAL = re.compile(r"[ (][A-Z]\.$")  # as of a genus
_NUMBERED = re.compile(r"(\d{1,2}(\.\d{1,2})*\.?|[IVX]{1,4}\.|[A-H](\.\d)*\.) +[A-Z][A-Za-z]")
_APPENDIX = re.compile(r"(?i)appendi|annex|supplement|supporting")
_BOLD = re.compile(rb"(?i)bold|medi|demi|black|heavy|bx|[.-]bd?i?$|sb$")
_WORD = re.compile(r"[\u3040-\u9fff]{2}|[^\W\d_]{2,}")
_SCRIPT = re.compile(r"[\^_]\{[^{}]*\}")
_FEW_BLOCKS = 10  # too few to tell a body from the rest


@dataclass(eq=False)
class _Block:
    """Consecutive lines of one size. `kind` is body, heading, caption or aside (such as a footnote)."""

    lines: list[Line]
    kind: str = "body"
    is_overtaken: bool = False  # it is unfinished, and other prose has come since

    @property
    def text(self) -> str:
        return " ".join(line.text for line in self.lines)

    @cached_property
    def is_prose(self) -> bool:
        """Whether it is mostly words, or else numbers in sentences, as a compound's spectra are."""
        if _are_mostly_words(self.lines[:3]) or (len(self.lines) > 3 and _are_mostly_words(self.lines)):
            return True
        text = self.text
        return len(re.findall("[,;:=] ", text)) > max(2, len(self.lines)) and bool(_FULL_STOP.search(text))


@dataclass(frozen=True)
class _Body:
    """How most of the text is set. `pitch` is the distance between lines, in font sizes."""

    size: float
    font: bytes
    pitch: float


def paragraphs_of(pages: Sequence[list[Line]]) -> list[list[str]]:
    """Return each paragraph's lines. A paragraph that a figure, footnote, column or page interrupts is made whole."""
    lines = without_margins(pages)
    if not lines:
        return []
    body = _body_of(lines)
    blocks = list(_blocks(lines, body))
    for block in blocks:
        block.kind = _kind(block, body)
    paragraphs = []
    for block in _rejoined(_without_references(blocks), body):
        if block.kind == "heading":
            paragraphs.append(["## " + block.lines[0].text, *(line.text for line in block.lines[1:])])
        elif len(blocks) < _FEW_BLOCKS or _is_text(block, body):
            paragraphs.append([line.text for line in block.lines])
    return paragraphs


def _body_of(lines: list[Line]) -> _Body:
    styles: Counter[tuple[float, bytes]] = Counter()
    for line in lines:
        styles[line.size, line.font] += len(line.text)
    # Small print, such as references and tables, can outweigh the text.
    most = styles.most_common(1)[0][1]
    size, font = max((style for style, count in styles.items() if count >= 0.6 * most), key=lambda style: style[0])
    steps = Counter(
        round((above.y - below.y) / size, 1)
        for above, below in pairwise(lines)
        if above.size == below.size == size and 0.8 * size < above.y - below.y < 3 * size
    )
    return _Body(size, font, steps.most_common(1)[0][0] if steps else 1.2)


def _blocks(lines: list[Line], body: _Body) -> Iterator[_Block]:
    block, right = [lines[0]], lines[0].right
    for before, line in pairwise(lines):
        if _starts_a_block(block[0], before, line, right, body):
            yield _Block(block)
            block, right = [], line.right
        block.append(line)
        right = max(right, line.right)
    yield _Block(block)


def _starts_a_block(first: Line, before: Line, line: Line, right: float, body: _Body) -> bool:
    drop = (before.y - line.y) / line.size
    if line.page != before.page or not _is_alike(line.size, before.size) or drop < 0.3:
        return True
    if drop > 1.35 * max(1.2, body.pitch) and not (drop < 2.5 and before.text[-1] == BREAK):
        return True
    is_short = before.right < max(right, line.right) - 2.5 * line.size
    if line.text[0].islower() and len(before.text) > 30:
        return False
    if not line.text[0].islower() and _FINISHED.search(before.text[-24:]):
        return (
            is_short or line.left > before.left + 0.6 * line.size or _stands_out(line, body) > _stands_out(first, body)
        )
    if REFERENCES.fullmatch(line.text) or REFERENCES.fullmatch(before.text):
        return True
    is_heading = _stands_out(first, body) or (first is before and _NUMBERED.match(before.text))
    return bool(is_short and is_heading and not _stands_out(line, body) and not line.text[0].islower())


def _is_alike(size: float, other: float) -> bool:
    return abs(size - other) <= 0.04 * other


def _stands_out(line: Line, body: _Body) -> bool:
    return line.is_one_font and line.font != body.font


def _kind(block: _Block, body: _Body) -> str:
    first, text = block.lines[0], block.text
    if CAPTION.match(text):
        return "caption"
    if len(block.lines) <= 3 and len(text) < 200 and _WORD.search(text) and not text[0].islower():
        is_larger = first.size > 1.08 * body.size and first.is_one_font
        is_marked = _stands_out(first, body) and (_BOLD.search(first.font) or _NUMBERED.match(text))
        is_titled = _NUMBERED.match(text) and len(block.lines) == 1 and len(text) < 60 and text[-1] != "?"
        if REFERENCES.fullmatch(text) or (
            (is_larger or is_marked or is_titled) and first.size > 0.88 * body.size and text[-1] not in ".,;" + BREAK
        ):
            return "heading"
    return "body" if _is_alike(first.size, body.size) else "aside"


def _is_text(block: _Block, body: _Body) -> bool:
    """Tell titles, footnotes, abstracts and boxes from the cells of a table and the labels in a figure."""
    if block.kind == "aside" and block.lines[0].size < body.size:
        return block.is_prose
    text = block.text
    is_whole = text[0].islower() and block.lines[0].font == body.font  # such as "where" between two formulas
    return len(text) > 80 or len(_WORD.findall(text)) > 2 or is_whole or bool(re.search("[=.:?!。]( |$)", text))


def _are_mostly_words(lines: list[Line]) -> bool:
    text = _SCRIPT.sub("", " ".join(line.text for line in lines))
    words = _WORD.findall(text)
    is_long = len(words) >= 6 * len(lines) or (len(words) > 3 and _FINISHED.search(text[-24:]))
    return bool(is_long) and sum(map(len, words)) > len(text) / 2


def _without_references(blocks: list[_Block]) -> Iterator[_Block]:
    """A reference list starts at its heading or at "[1]", if years follow, and ends at the next heading or prose."""
    start = None
    for index, block in enumerate(blocks):
        text = block.text
        is_first_entry = not start and index > len(blocks) / 2 and re.match(r"\[1\] [A-Z]", text)
        is_singular = REFERENCES.fullmatch(text + "s")
        if REFERENCES.fullmatch(text) or is_first_entry or is_singular:
            following = " ".join(one.text for one in blocks[index : index + 40])[:1500]
            least = max(2, len(following) // 300) if is_singular else len(following) // 800
            start = block if len(YEAR.findall(following)) > least else None
        elif start and _ends_references(block, start):
            start = None
        if not start or block.kind == "caption":
            yield block


def _ends_references(block: _Block, start: _Block) -> bool:
    text, first, title = block.text, block.lines[0], start.lines[0]
    if block.kind == "heading":
        is_sibling = start.kind == "heading" and first.font == title.font and _is_alike(first.size, title.size)
        if _APPENDIX.match(text) or (is_sibling and not re.search("[,;(]", text)):
            return True
        return not YEAR.search(text) and not re.search(r"[,;] .*[,;.] ", text)
    is_prose = len(text) > 500 and block.kind == "body" and text.count(",") < len(text) / 40
    return is_prose and not YEAR.search(text)


def _rejoined(blocks: Iterator[_Block], body: _Body) -> list[_Block]:
    """Append each block that goes on with an unfinished sentence to the block of its size that began it."""
    done: list[_Block] = []
    unfinished: list[_Block] = []
    for block in blocks:
        first = block.lines[0]
        unfinished = [one for one in unfinished[-5:] if first.page - one.lines[-1].page <= 4]
        candidates = [one for one in reversed(unfinished) if _goes_on(one, block, one is done[-1])]
        begun = max(candidates, key=lambda one: one.lines[-1].size == first.size, default=None)
        if begun:
            begun.lines += block.lines
            begun.is_overtaken = False
            unfinished.remove(begun)
        else:
            done.append(block)
        if block.kind == "body" and len(block.lines) > 1 and block.is_prose:
            for one in unfinished:  # a first page may draw its abstract, or a box, after its last paragraph
                one.is_overtaken = one.kind == "body"
        whole = begun or block
        if whole.kind != "heading" and _is_cut_off(block, bool(begun)):
            unfinished.append(whole)
    return done


def _is_cut_off(block: _Block, is_part: bool) -> bool:
    last = block.lines[-1]
    is_finished = _FINISHED.search(last.text[-24:]) and not _INITIAL.search(last.text[-4:])
    if is_finished or not (is_part or block.is_prose):
        return False
    return block.kind == "body" or (len(block.lines) > 1 and last.right > block.lines[-2].right - 3 * last.size)


def _goes_on(begun: _Block, block: _Block, is_next: bool) -> bool:
    last, first = begun.lines[-1], block.lines[0]
    if block.kind in ("heading", "caption") or not _is_alike(first.size, last.size):
        return False
    if begun.is_overtaken:
        return first.text[0].islower() and first.page == last.page + 1 and _ends_full(begun) and _is_sentence(block)
    if first.text[0].islower():
        return is_next or (begun.kind != "caption" and (block.is_prose or bool(_FINISHED.search(block.text[-24:]))))
    if _INITIAL.search(last.text[-4:]):
        return False
    is_indented = len(block.lines) > 1 and first.left > block.lines[1].left + 0.6 * first.size
    has_jumped = first.page != last.page or first.y > last.y or not is_next
    is_full = _ends_full(begun) or (len(begun.lines) == 1 and len(last.text) > 35 and last.font == first.font)
    return is_full and has_jumped and not is_indented and begun.kind == "body" and _is_sentence(block)


def _ends_full(block: _Block) -> bool:
    widths = [line.right - line.left for line in block.lines[-2:]]
    return len(widths) == 2 and widths[1] > 0.85 * widths[0]


def _is_sentence(block: _Block) -> bool:
    return block.is_prose or (len(block.lines) == 1 and bool(_FINISHED.search(block.text[-24:])))
