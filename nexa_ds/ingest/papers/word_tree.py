"""The structure of Word's XML: its settings, which elements hold content, and the grid of a table."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from nexa_ds.ingest.papers.elements import tag_of
from nexa_ds.ingest.papers.table import Cell

_SILENT = re.compile(
    r"\w+Pr|\w+Range(Start|End)|(bookmark|perm)(Start|End)|del|moveFrom|delText|delInstrText|proofErr|rt"
    r"|lastRenderedPageBreak|softHyphen|commentReference|(annotation|footnote|endnote)Ref|tblGrid|tblPrEx|"
)
_WRAPPERS = set("ins moveTo hyperlink smartTag customXml sdtContent Choice dir bdo ruby rubyBase".split())
_LIST_CONTROL = re.compile(r"(?i)bibliographies|table of contents|mendeley_bibliography|citavibibliography")


def attribute(element: Any, name: str = "val", default: str = "") -> str:
    """An attribute in any namespace, since the strict variant of the format has its own."""
    pairs = () if element is None else element.items()
    return next((value for key, value in pairs if key.rpartition("}")[2] == name), default)


def child(element: Any, path: str) -> Any:
    """The element at a path such as "pPr/pStyle", or None."""
    return None if element is None else element.find("{*}" + path.replace("/", "/{*}"))


def is_on(switch: Any) -> bool:
    return switch is not None and attribute(switch) not in ("0", "false", "off", "none")


def content(element: Any) -> Iterator[Any]:
    """An element's children, without settings and deletions, and out of what only wraps them."""
    for one in element:
        tag = tag_of(one)
        if tag == "AlternateContent" and len(one):
            yield from content(one[0])  # the others say the same for older programs
        elif tag == "sdt":
            kinds = (attribute(child(one, path)) for path in ("sdtPr/docPartObj/docPartGallery", "sdtPr/tag"))
            if not any(map(_LIST_CONTROL.match, kinds)) and not is_on(child(one, "sdtPr/showingPlcHdr")):
                yield from content(one)
        elif tag in _WRAPPERS:
            yield from content(one)
        elif not _SILENT.fullmatch(tag):
            yield one


def table_rows(table: Any, text_of: Callable[[Any], str]) -> list[list[Cell]]:
    """Word stores each place of a merged cell, and marks those after the first."""
    rows: list[dict[int, Cell]] = []
    tops: dict[int, dict[int, Cell]] = {}  # for each column, the row in which its last cell began
    for row in content(table):
        if child(row, "trPr/del") is not None:
            continue
        rows.append({})
        column = int(attribute(child(row, "trPr/gridBefore"), default="0"))
        for cell in content(row):
            if child(cell, "tcPr/cellDel") is not None:
                continue
            text = text_of(cell)
            width = int(attribute(child(cell, "tcPr/gridSpan"), default="1"))
            if _continues(cell, "vMerge") and column in tops and not text:
                tops[column][column] = tops[column][column]._replace(rows=tops[column][column].rows + 1)
            elif _continues(cell, "hMerge") and rows[-1] and not text:
                first, left = rows[-1].popitem()
                rows[-1][first] = left._replace(columns=left.columns + width)
            else:
                rows[-1][column], tops[column] = Cell(text, 1, width, column), rows[-1]
            column += width
    return [list(row.values()) for row in rows]


def _continues(cell: Any, merge: str) -> bool:
    setting = child(cell, f"tcPr/{merge}")
    return setting is not None and attribute(setting) != "restart"
