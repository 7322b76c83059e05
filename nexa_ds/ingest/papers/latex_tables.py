"""The rows and columns of a LaTeX table."""

import re
from collections.abc import Callable

from nexa_ds.ingest.papers.latex_tokens import Tokens
from nexa_ds.ingest.papers.table import Cell

# By how many arguments stand before the one that describes the columns.
TABULARS = dict.fromkeys(("tabular", "longtable", "longtable*", "supertabular", "xtabular", "NiceTabular"), 0)
TABULARS |= dict.fromkeys(("tabular*", "tabularx", "tabulary", "xltabular"), 1)
_PARTS = ("\\endfirsthead", "\\endhead", "\\endfoot", "\\endlastfoot")  # of a longtable
CELL_ENDS = ("&", "\\\\", "\\tabularnewline", "\\cr", "\\nl", *_PARTS)
_MAX_COLUMNS = 1000

_Row = dict[int, Cell]  # by column


def column_joints(description: list[str], convert: Callable[[list[str]], str]) -> list[str]:
    """For each column, the text that is printed before it, such as the point in `r@{.}l`."""
    tokens, joints, joint = Tokens(description), list[str](), ""
    while tokens.peek() and len(joints) < _MAX_COLUMNS:
        if tokens.take("{"):  # a column's width or format
            tokens.until("}")
        elif tokens.option() is None:
            letter = "".join(tokens.argument()) or tokens.pop()
            if letter == "*":
                times = span("".join(tokens.argument()))
                tokens.push(tokens.argument() * min(times, _MAX_COLUMNS))
            elif letter in ("@", "!"):
                joint += convert([one for one in tokens.argument() if one != "$"])
            elif letter.isalpha():
                joints.append("" if "\\" in joint else joint)
                joint = ""
    return joints


def span(written: str) -> int:
    number = re.match(r"\s*(-?\d{1,6})", written)
    return int(number[1]) if number else 1


def table_rows(cells: list[tuple[Cell, str]], joints: list[str]) -> list[list[Cell]]:
    """Arrange cells, each of which comes with the token that ended it."""
    parts: dict[str, list[_Row]] = {}
    rows: list[_Row] = []
    row: _Row = {}
    column = 0
    for cell, end in cells:
        if row and column < len(joints) and joints[column] and cell.text:
            before = row.pop(start := max(row))
            row[start] = Cell(before.text + joints[column] + cell.text, 1, before.columns + cell.columns)
        else:
            row[column] = cell
        column += cell.columns
        if end != "&":
            if any(one.text for one in row.values()):
                rows.append(row)
            row, column = {}, 0
        if end in _PARTS:
            parts[end], rows = rows, []
    head = parts.get("\\endfirsthead", parts.get("\\endhead", []))
    rows = head + rows + parts.get("\\endlastfoot", parts.get("\\endfoot", []))
    _fill_row_spans(rows)
    return [[Cell(cell.text, 1, cell.columns, column) for column, cell in sorted(row.items())] for row in rows]


def _fill_row_spans(rows: list[_Row]) -> None:
    """\\multirow only prints over the empty cells below it, or above it if its count is negative."""
    for number, row in enumerate(rows):
        for column, cell in row.items():
            step = 1 if cell.rows > 0 else -1
            for other in range(number + step, number + cell.rows, step):
                if not 0 <= other < len(rows) or _is_taken(rows[other], column, cell.columns):
                    break
                for covered in range(column, column + cell.columns):
                    rows[other].pop(covered, None)
                rows[other][column] = cell._replace(rows=1)


def _is_taken(row: _Row, column: int, width: int) -> bool:
    return any(cell.text and start < column + width and column < start + cell.columns for start, cell in row.items())
