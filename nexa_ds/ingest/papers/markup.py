"""The text of a JATS, TEI or HTML tree. They share their tables, scripts and formulas, and differ in tag names."""

import re
from typing import Any

from nexa_ds.ingest.papers.elements import (
    SEAM,
    all_text,
    doubted,
    finished,
    flowing,
    names,
    tag_of,
    text_before,
    without_seams,
)
from nexa_ds.ingest.papers.markup_tables import TABLES, TableReader
from nexa_ds.ingest.papers.mathml import latex_of
from nexa_ds.ingest.papers.symbol_fonts import in_unicode
from nexa_ds.ingest.papers.text import REFERENCES, YEAR, fenced, kept_as_is, tidied, underlined
from nexa_ds.ingest.streams import UNKNOWN, Record

_CELLS = names("td th entry cell")
_LINKS = names("a xref ref")
_SCRIPT = re.compile(r"(?i)(?<![\w-])(su[pb]|super|superscript|subscript)(?![\w-])")
_SHIFT = re.compile(r"(?<![\w-])(top|bottom|vertical-align): *(-?\d*\.?\d+)(p[tx]|em|ex|%)")
_POINTS = {"pt": 1, "px": 1, "em": 10, "ex": 5, "%": 0.1}


class Markup:
    """Renders elements. A subclass sorts its tags into the sets below, and handles the special ones itself."""

    skipped: frozenset[str] = frozenset()
    blocks: frozenset[str] = frozenset()
    styles: frozenset[str] = frozenset()  # these change only the look, and may begin within a number
    phrases: frozenset[str] = frozenset()  # these stand in a sentence, but not within a number

    def __init__(self) -> None:
        self.verbatim: list[str] = []

    def record(self, line: int, *pieces: str) -> Record:
        """Finish rendered pieces as one document."""
        text = without_seams(_without_references("\n\n".join(pieces)))
        text = re.sub(r"\^\{([-−–+])\}\^\{", r"^{\1", text)  # an exponent's sign in an element of its own
        text = re.sub(r"(?<=\d)\]\^\{([,–-])\} \[(?=\d)", r"\1", text)  # and the comma between two citations
        text = re.sub(r"(?<=\d),\] \[(?=\d)", ",", text)
        text = re.sub(r"(?<=\d\])([-–]) (?=\[\d)", r"\1", text)
        return Record(line, *finished(tidied(text, self.verbatim)))

    def inside(self, element: Any) -> str:
        parts = [flowing(element.text)]
        for child in element:
            parts += [self.render(child), flowing(child.tail)]
        return "".join(parts)

    def line(self, element: Any) -> str:
        return "" if element is None else " ".join(without_seams(self.inside(element)).split())

    def is_hidden(self, element: Any) -> bool:
        return False

    def render(self, element: Any) -> str:
        tag = tag_of(element)
        if not tag:
            return ""
        if tag in self.skipped:
            return SEAM
        if tag in ("sub", "sup"):
            return self.script(element, is_raised=tag == "sup")
        if tag in ("del", "s", "strike"):
            return self.struck(element)
        if tag == "math":
            return self.formula(element, latex_of(element))
        if tag in ("pre", "preformat"):
            return self.code(element)
        if tag in TABLES:
            return TableReader(element, self._table_part, self.is_hidden).text()
        if tag in ("br", "break", "lb", "hr"):
            return "\n"
        if tag in self.styles:
            return self.styled(element)
        text = self.inside(element)
        if tag in ("li", "list-item", "item"):
            text = text.strip(f" \n{SEAM}")
            return f"\n- {text}{SEAM}" if text and not text.startswith("#") else f"\n{text}\n"
        if tag in self.blocks:
            return f"\n\n{text}\n\n"
        if tag in _LINKS and re.fullmatch(r"\d+([-–, ]+\d+)*,?", text) and _is_raised_by_style(element):
            return _citation(element, text)
        if tag in self.phrases or tag in _LINKS:
            return SEAM + text + SEAM
        if self.is_in_a_sentence(element):
            kept = text if text.strip(f" \n{SEAM}") else UNKNOWN
            return SEAM + doubted(f"unknown element <{tag}>", kept) + SEAM
        return f" {text} "

    def styled(self, element: Any) -> str:
        """Text whose look may be its meaning: raised, lowered, struck, under or over a line, or in the font Symbol."""
        looks = (element.get(name, "") for name in ("style", "rend", "rendition"))
        look = f"{tag_of(element)} {' '.join(looks)} font-family:{element.get('face', '')}".lower()
        if height := script_height(look) or _shift(element, look):
            return self.script(element, is_raised=height > 0)
        if "strike" in look or "line-through" in look:
            return self.struck(element)
        if "overline" in look:  # on a digit, a crystallographer's minus
            return f"$\\overline{{{self.line(element)}}}$"
        text, own = self.inside(element), flowing(element.text)
        if re.search(r"font-family:\W*symbol", look) and text.strip():  # its letters may be the font's, or Unicode's
            return doubted("text in the font Symbol", in_unicode(own, "symbol") + text.removeprefix(own))
        return underlined(text) if re.search(r"^u |underline", look) else text

    def script(self, element: Any, is_raised: bool) -> str:
        """A sub- or superscript. A raised number that links is a citation, and must not read as a power."""
        inner = self.line(element)
        if not inner:
            return " " if all_text(element) else SEAM
        links = [one for one in (element.getparent(), *element.iter()) if tag_of(one) in _LINKS]
        if is_raised and links and re.match(r"[\[(]?\d", inner):
            return _citation(links[0] if links[0] is element.getparent() else element, inner)
        return f"{'^' if is_raised else '_'}{{{inner}}}"

    def struck(self, element: Any) -> str:
        text = self.inside(element)
        return text.replace(text.strip(), doubted("struck-out text", f"~~{text.strip()}~~")) if text.strip() else text

    def formula(self, element: Any, latex: str) -> str:
        is_displayed = element.get("display") == "block" or any(
            tag_of(outer) == "disp-formula" for outer in element.iterancestors()
        )
        return delimited(latex, is_displayed) if latex else SEAM

    def code(self, element: Any) -> str:
        for inner in element.iter("{*}br", "{*}break"):
            inner.text = "\n"
        for inner in element.iter("{*}sub", "{*}sup"):
            inner.text = ("_{" if tag_of(inner) == "sub" else "^{") + (inner.text or "")
            inner.tail = "}" + (inner.tail or "")
        code = fenced(all_text(element), flowing(element.get("language", "")).lower())
        return f"\n\n{kept_as_is(code, self.verbatim)}\n\n"

    def is_in_a_sentence(self, element: Any) -> bool:
        """Whether text stands right beside an element, or beside the inline elements around it; or it is in a cell."""
        while (parent := element.getparent()) is not None:
            if text_before(element).strip() or (element.tail or "").strip() or tag_of(parent) in _CELLS:
                return True
            if tag_of(parent) not in self.styles | self.phrases | _LINKS | {"sub", "sup"}:
                break
            element = parent
        return False

    def _table_part(self, element: Any) -> str:
        if tag_of(element) not in _CELLS:
            return self.render(element)
        text = self.struck(element) if "line-through" in element.get("style", "") else self.inside(element)
        return re.sub("\0(\\d+)\0", lambda code: self.verbatim[int(code[1])], text)  # code too is on the row's line


def delimited(latex: str, is_displayed: bool) -> str:
    if re.match(r"\\begin\{(equation|eqnarray|align|gather|multline)\*?\}", latex):
        return f"\n{latex}\n"
    return f"\n$${latex}$$\n" if is_displayed else f"${latex}$"


def heading_line(level: int, title: str) -> str:
    return f"\n\n{'#' * min(level, 6)} {title}\n\n" if title else ""


def captioned(label: str, caption: str, rest: str) -> str:
    """A figure or table."""
    opening = f"{label.rstrip('.: ')}: {caption}" if label and caption else caption or label
    return f"\n\n{opening}\n\n{rest}\n\n"


def script_height(look: str) -> int:
    """1 if a class or an alignment names a superscript, -1 for a subscript, and else 0."""
    if not (script := _SCRIPT.search(look)):
        return 0
    return 1 if "sup" in script[0].lower() else -1


def _shift(element: Any, look: str) -> float:
    """By how many points a few characters stand above their line, as word processors and converters write scripts."""
    if re.search(r"position: *(absolute|fixed)", look) or not 0 < len(all_text(element).strip()) < 10:
        return 0
    if shift := _SHIFT.search(look):
        points = float(shift[2]) * _POINTS[shift[3]] * (-1 if shift[1] == "top" else 1)
        return points if abs(points) >= 2 else 0
    return 1 if "font-size" in look and re.search(r"vertical-align: *(text-)?top", look) else 0


def _is_raised_by_style(link: Any) -> bool:
    """Whether a link, or the first of its run, touches the number or word before it, as only a raised one does."""
    while re.fullmatch(r"[-–, ]{0,2}", text_before(link)):
        if (previous := link.getprevious()) is None or previous.tag != link.tag:
            break
        link = previous
    touched = r"[\w)%][.,;:]?$" if "bibr" in (link.get("ref-type"), link.get("type")) else r"\d[.,]?$"
    return bool(re.search(touched, text_before(link)[-2:]))


def _citation(element: Any, text: str) -> str:
    """Right after a number it is a doubt, since publishers also link exponents by mistake."""
    before = text_before(element)[-4:]
    if re.search(r"[×x·*]\s?10$", before):
        return doubted("exponent that links like a citation", f"^{{{text}}}")
    text = " " + (text if text[0] in "[(" else f"[{text}]")
    return doubted("citation right after a number", text) if before[-1:].isdigit() else text


def _without_references(text: str) -> str:
    """Leave out each section that has the title and the look of a reference list, with the sections under it."""
    kept, place = [], 0
    for heading in re.finditer(r"(?m)^(#+) (.*)$", text):
        if heading.start() >= place and REFERENCES.fullmatch(heading[2]):
            following = re.compile(rf"(?m)^#{{1,{len(heading[1])}}} ").search(text, heading.end())
            end = following.start() if following else len(text)
            body = text[heading.end() : end]
            is_prose = re.search(r"[a-z]\.\s", body + " ") and not YEAR.search(body)
            if not is_prose or body.lstrip().startswith(SEAM):  # where the list was left out by its own markup
                kept.append(text[place : heading.start()])
                place = end
    return "".join(kept) + text[place:]
