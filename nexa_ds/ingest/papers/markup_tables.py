"""The rows and cells of a table in HTML, OASIS (CALS) or TEI markup."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from nexa_ds.ingest.papers.elements import SEAM, doubted, flowing, names, tag_of
from nexa_ds.ingest.papers.table import Cell, table_text

TABLES = names("table array tgroup")
_ROWS = names("tr row")
_CELLS = names("td th entry entrytbl cell")
_GROUPS = {"thead": 0, "tbody": 1, "tfoot": 2}  # in the order of reading, which need not be that of the file
_SPECS = names("col colgroup colspec spanspec")
_WIDEST_SPAN = 1000  # as in a browser


class TableReader:
    """Reads one table, with a `Markup`'s ways to render an element and to tell that it is hidden."""

    def __init__(self, table: Any, render: Callable[[Any], str], is_hidden: Callable[[Any], bool]) -> None:
        self._table, self._render, self._is_hidden = table, render, is_hidden
        self._others: list[str] = []  # the caption, and all else that is in no cell

    def text(self) -> str:
        rows = list(self._rows(self._table, {}))
        width = max((sum(cell.columns for cell in row) for row in rows if len(row) > 1), default=1)
        for row in rows:
            if len(row) == 1:  # a note across the table is often given a span that is surely enough
                row[0] = row[0]._replace(columns=min(row[0].columns, width))
        return "\n\n" + " ".join(self._others) + table_text(rows)

    def _rows(self, group: Any, outer_columns: dict[str, range], rows_left: int = 1) -> Iterator[list[Cell]]:
        columns = outer_columns | _named_columns(group)
        children = [child for child in group if tag_of(child) and not self._is_hidden(child)]
        self._others += [flowing(text) for text in group.xpath("text()") if text.strip()]
        if cells := [child for child in children if tag_of(child) in _CELLS]:
            yield [self._cell(cell, columns, rows_left) for cell in cells]
        rows_left = sum(tag_of(child) in _ROWS for child in children)
        for child in sorted(children, key=lambda child: _GROUPS.get(tag_of(child), 1)):
            tag = tag_of(child)
            if tag in _ROWS:
                yield from list(self._rows(child, columns, rows_left)) or [[]]  # a span counts an empty row too
                rows_left -= 1
            elif tag in _GROUPS or tag == "form":
                yield from self._rows(child, columns)
            elif tag not in _CELLS and tag not in _SPECS:
                self._others.append(self._render(child))

    def _cell(self, cell: Any, columns: dict[str, range], rows_left: int) -> Cell:
        is_table = tag_of(cell) == "entrytbl"
        text = _one_line(TableReader(cell, self._render, self._is_hidden).text() if is_table else self._render(cell))
        rows = _number(cell.get("rowspan") or cell.get("rows"), 1 + _number(cell.get("morerows"), 0))
        rows = min(rows or rows_left, rows_left)  # a span of 0 reaches the end of its group, and none goes beyond
        first = cell.get("spanname") or cell.get("namest") or cell.get("colname")
        last = cell.get("nameend") or first
        if first in columns and last in columns:
            return Cell(text, rows, columns[last].stop - columns[first].start, columns[first].start)
        if cell.get("spanname") or last != first:
            text = doubted("table cell that spans columns which are not declared", text)
        return Cell(text, rows, min(_number(cell.get("colspan") or cell.get("cols"), 1), _WIDEST_SPAN))


def _named_columns(group: Any) -> dict[str, range]:
    """The columns, counted from 0, that each name in an OASIS table stands for."""
    columns, number = {}, 0
    for spec in group:
        if tag_of(spec) == "colspec":
            number = _number(spec.get("colnum"), 0) or number + 1
            columns[spec.get("colname", "")] = range(number - 1, number)
        elif tag_of(spec) == "spanspec" and spec.get("namest") in columns and spec.get("nameend") in columns:
            columns[spec.get("spanname", "")] = range(
                columns[spec.get("namest")].start, columns[spec.get("nameend")].stop
            )
    return columns


def _number(attribute: str | None, default: int) -> int:
    digits = re.match(r"\s*(\d{1,9})", attribute or "")
    return int(digits[1]) if digits else default


def _one_line(text: str) -> str:
    """Join a cell's lines, so that two numbers do not read as one, nor a list's dash as a minus."""
    text = re.sub(r"(?m)^\| (.*) \|$", lambda row: f"[{row[1].replace(' | ', '; ')}]", text)  # an inner table
    text = re.sub(r"\n- ", "\n• ", text).strip(f" \n{SEAM}")
    return re.sub(r"(?<=[\d)%])[ \x03]*\n[\s\x03]*(?=[-−+.<>]?\d)", "; ", text)
