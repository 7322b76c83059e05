"""The text of a Word document's elements, as it reads with all tracked changes accepted."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nexa_ds.ingest.papers.elements import doubted, tag_of
from nexa_ds.ingest.papers.markup import delimited, heading_line
from nexa_ds.ingest.papers.symbol_fonts import in_unicode
from nexa_ds.ingest.papers.table import table_text
from nexa_ds.ingest.papers.text import underlined
from nexa_ds.ingest.papers.word_equations import ARGUMENTS, STRUCTURES, math_run, structure
from nexa_ds.ingest.papers.word_styles import Styles
from nexa_ds.ingest.papers.word_tree import attribute, child, content, is_on, table_rows
from nexa_ds.ingest.streams import UNKNOWN

# XML has no control characters, so they can stand for what is settled later.
_MARKS = {"superscript": ("\x04", "^{", "}"), "subscript": ("\x05", "_{", "}"), "strike": ("\x06", "~~", "~~")}

_CHARACTERS = {"tab": " ", "ptab": " ", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_EMU_A_POINT, _LINE_POINTS = 12_700, 30
_LIST_FIELD = re.compile(r"\s*(TOC|INDEX|BIBLIOGRAPHY|ADDIN\s+(ZOTERO_BIBL|EN\.REFLIST|RW\.BIB|[\w ]*BIBLIOGRAPHY))\b")
_DRAWN_FIELD = re.compile(r"(?i)\s*(EQ|SYMBOL|FORMCHECKBOX|FORMDROPDOWN)\b")  # Word stores no result for these
_LIST_STYLE = re.compile(r"(endnote ?)?bibliography( ?title)?|toc ?(\d|heading)")


@dataclass
class _Field:
    instruction: str = ""
    is_shown: bool = False


class WordBody:
    """Renders elements in order, since fields and lists run across paragraphs. `notes` are by tag and id."""

    def __init__(self, styles: Styles, notes: dict[tuple[str, str], Any]) -> None:
        self._styles, self._notes, self._notes_seen = styles, notes, 0
        self._fields: list[_Field] = []
        self._asides: list[str] = []

    def blocks(self, body: Any) -> list[str]:
        """Each paragraph and table, followed by its footnotes and text boxes."""
        outer, self._fields = (self._fields, self._asides), []
        blocks, self._asides = [], []
        for block in self._blocks(body):
            blocks += [block, *self._asides]
            self._asides = []
        if self._is_muted():
            raise ValueError("a field, such as a citation, is never closed")
        self._fields, self._asides = outer
        return [block.strip() for block in blocks if block.strip()]

    def _blocks(self, container: Any) -> Iterator[str]:
        begun = ""
        for element in content(container):
            if tag_of(element) != "p":
                if text := self._render(element):
                    yield _finished(f"{begun}\n\n{text}")
                    begun = ""
            elif _runs_on(element):
                begun += self._inside(element)
            else:
                yield self._paragraph(element, _finished(begun + self._inside(element)))
                begun = ""
        yield _finished(begun)

    def _paragraph(self, paragraph: Any, text: str) -> str:
        name, settings = self._styles.name(paragraph), self._styles.formatting(paragraph, "pPr", paragraph)
        is_hidden = not text and is_on(child(paragraph, "pPr/rPr/vanish"))
        label = "" if is_hidden else self._styles.next_label(settings.get("numPr"))
        if _LIST_STYLE.fullmatch(name) or not (text or (label != "-" and tag_of(paragraph.getparent()) == "tc")):
            return ""
        named = re.fullmatch(r"heading ?(\d)", name)
        level = int(named[1]) if named else int(attribute(settings.get("outlineLvl"), default="9")) + 1
        if (name == "title" or level < 10) and next(paragraph.iterancestors("{*}tc"), None) is None:
            return heading_line(1 if name == "title" else level + 1, " ".join(text.split()))
        return f"{label} {text}".strip()

    def _inside(self, element: Any) -> str:
        return "".join(map(self._render, content(element)))

    def _is_muted(self) -> bool:
        return not all(field.is_shown for field in self._fields)

    def _render(self, element: Any) -> str:
        tag = tag_of(element)
        if tag == "r":
            return self._run(element)
        if tag == "tbl":
            return table_text(table_rows(element, lambda cell: " ".join(self._blocks(cell)).strip()))
        if tag in ("fldChar", "instrText"):
            return self._field(element)
        if self._is_muted():
            return ""
        if tag == "t":
            return element.text or ""
        if tag in _CHARACTERS:
            return _CHARACTERS[tag]
        if tag in ("sym", "symEx"):
            return _decoded(chr(int(attribute(element, "char"), 16)), attribute(element, "font"))
        if tag == "fldSimple":
            return self._inside(element) or _drawn(attribute(element, "instr"))
        if tag == "oMath":
            latex = " ".join(self._inside(element).split())
            return delimited(latex, tag_of(element.getparent()) == "oMathPara") if latex else ""
        if tag in STRUCTURES:
            return structure(element, self._render)
        if tag in ("footnoteReference", "endnoteReference"):
            return self._note(self._notes.pop((tag.removesuffix("Reference"), attribute(element, "id")), None))
        if tag in ("drawing", "pict", "object"):
            return self._drawing(element)
        if tag in ("oMathPara", "p") or tag in ARGUMENTS:
            return self._inside(element)
        return doubted(f"unknown element <{tag}>") + self._inside(element)

    def _run(self, run: Any) -> str:
        paragraph = next(run.iterancestors("{*}p"), None)
        settings = self._styles.formatting(run, "rPr", paragraph)
        if is_on(settings.get("vanish")):
            for mark in run.iterchildren("{*}fldChar", "{*}instrText"):
                self._field(mark)
            return ""
        font, text = attribute(settings.get("rFonts"), "ascii"), ""
        for one in content(run):
            text += _decoded(self._render(one), font) if tag_of(one) == "t" else self._render(one)
        if "math" in run.tag:
            return math_run(run, text)
        if is_on(settings.get("u")):
            text = underlined(text)
        if text.strip() and not text.startswith(("[^", "\x01")) and not _is_an_initial(paragraph):
            for kind in _marks_of(settings, text):
                text = _MARKS[kind][0] + text + _MARKS[kind][0]
        return text

    def _field(self, element: Any) -> str:
        """Follow a field through its start, instruction, result and end. Only the result is text."""
        step = attribute(element, "fldCharType")
        if step == "begin":
            self._fields.append(_Field())
        elif self._fields and step == "end":
            field = self._fields.pop()
            return "" if self._is_muted() else _drawn(field.instruction)
        elif self._fields and step == "separate":
            self._fields[-1].is_shown = not _LIST_FIELD.match(self._fields[-1].instruction)
        elif self._fields:
            self._fields[-1].instruction += element.text or ""
        return ""

    def _note(self, note: Any) -> str:
        if note is None:
            return doubted("missing footnote")
        self._notes_seen += 1
        mark = f"[^{self._notes_seen}]"
        text = "\n\n".join(self.blocks(note))
        self._asides.append(f"{mark}: {text}")
        return mark

    def _drawing(self, element: Any) -> str:
        for box in element.iter("{*}txbxContent"):
            if next(box.iterancestors("{*}drawing", "{*}pict", "{*}object")) is element:
                blocks = self.blocks(box)
                self._asides += blocks
        if tag_of(element) == "object":
            is_equation = attribute(child(element, "OLEObject"), "ProgID").startswith(("Equation", "MathType"))
            return doubted("MathType equation" if is_equation else "embedded object")
        return _picture(element)


def _runs_on(paragraph: Any) -> bool:
    """Whether the next paragraph continues this one, whose end is deleted or which is a large initial."""
    is_deleted = any(child(paragraph, f"pPr/rPr/{change}") is not None for change in ("del", "moveFrom"))
    return is_deleted or _is_an_initial(paragraph)


def _is_an_initial(paragraph: Any) -> bool:
    return attribute(child(paragraph, "pPr/framePr"), "dropCap") in ("drop", "margin")


def _picture(element: Any) -> str:
    """Nothing for a figure. A picture that is as low as the line that holds it stands for a sign or a formula."""
    style = attribute(child(element, "shape"), "style")
    if child(element, "anchor") is not None or "position:absolute" in style:
        return ""
    height = re.search(r"height:(\d+)[\d.]*pt", style)
    points = int(height[1]) if height else int(attribute(child(element, "inline/extent"), "cy", "0")) / _EMU_A_POINT
    return doubted("picture within a line") if 0 < points < _LINE_POINTS else " "


def _marks_of(settings: dict[str, Any], text: str) -> Iterator[str]:
    raised = attribute(settings.get("position"))  # in half points; converters from PDF write scripts so
    if (place := attribute(settings.get("vertAlign"))) in _MARKS:
        yield place
    elif re.fullmatch(r"-?\d+", raised) and abs(int(raised)) >= 4 and len(text) < 10:
        yield "subscript" if int(raised) < 0 else "superscript"
    if is_on(settings.get("strike")) or is_on(settings.get("dstrike")):
        yield "strike"


def _finished(text: str) -> str:
    """Join the runs into which Word cuts a script."""
    for mark, opening, closing in reversed(_MARKS.values()):
        text = re.sub(f"{mark}( *)([^{mark}]*?)( ?){mark}", rf"\1{opening}\2{closing}\3", text.replace(mark * 2, ""))
    return text.strip()


def _decoded(text: str, font: str) -> str:
    return in_unicode(text, font).replace(UNKNOWN, doubted(f"unknown sign in the font {font or 'of the text'}"))


def _drawn(instruction: str) -> str:
    kind = _DRAWN_FIELD.match(instruction)
    return doubted(f"{kind[1].upper()} field") if kind else ""
