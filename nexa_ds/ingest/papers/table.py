"""One model of a table for every format. Each value stays under its heading, whatever is empty or spanned."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MAX_CELLS = 2**20  # with the places that spans cover


class Cell(NamedTuple):
    """`column` counts from 0, for a format that names it. Otherwise a cell takes its row's next free place."""

    text: str
    rows: int = 1
    columns: int = 1
    column: int | None = None


def table_text(rows: Sequence[Iterable[Cell]]) -> str:
    """Write rows as `| a | b |`. A cell's text stands in each place that it spans, but once if it fills its row."""
    grid = _grid(rows)
    width = max((max(row) + 1 for row in grid if row), default=0)
    if width * len(grid) > MAX_CELLS:
        raise _too_large()
    lines = []
    for row in grid:
        texts = [row[column].text if column in row else "" for column in range(width)]
        if row.get(0) and row[0].columns == width:
            texts = texts[:1]
        if any(texts):
            lines.append(f"| {' | '.join(texts)} |")
    return "\n\n" + "\n".join(lines) + "\n\n"


def _grid(rows: Sequence[Iterable[Cell]]) -> list[dict[int, Cell]]:
    grid: list[dict[int, Cell]] = [{} for _ in rows]
    places = 0
    for number, row in enumerate(rows):
        column = 0
        for cell in row:
            column = column if cell.column is None else cell.column
            while column in grid[number]:
                column += 1
            text = re.sub(r"(?<!\S)\|(?!\S)", "\u2223", " ".join(cell.text.split()))  # a bar that parts no cells
            cell = Cell(text, max(1, cell.rows), max(1, cell.columns))
            spanned = grid[number : number + cell.rows]
            if (places := places + len(spanned) * cell.columns) > MAX_CELLS:
                raise _too_large()
            for below in spanned:
                below.update(dict.fromkeys(range(column, column + cell.columns), cell))
            column += cell.columns
    return grid


def _too_large() -> ValueError:
    return ValueError(f"a table exceeds the limit of {MAX_CELLS:,} cells")
