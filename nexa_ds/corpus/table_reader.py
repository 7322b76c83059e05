"""CSV and TSV files as people save them: any common delimiter, a title above the header, blank rows."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from nexa_ds.corpus.record_fields import field_key
from nexa_ds.corpus.records import Broken, Record
from nexa_ds.corpus.streams import MAX_RECORD_CHARS, too_large
from nexa_ds.errors import InputError

_DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 30


def read_table(lines: Iterator[str], path: Path, wanted: Collection[str]) -> Iterator[Record | Broken]:
    """Yield a table's rows as dictionaries. The header is the first line that names a `wanted` column."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    head = list(islice(lines, HEADER_WITHIN_LINES))
    if not any(line.strip() for line in head):
        return
    above, delimiter, header = _find_header(head, wanted, "\t,;|" if ".tsv" in path.name.lower() else _DELIMITERS)
    check_header(header, wanted, f"{path}:{above + 1}")
    named = max(index for index, name in enumerate(header) if name.strip() or not index) + 1
    rows = csv.reader(chain(head[above + 1 :], lines), delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        line = above + rows.line_num + 2
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(path, line) from None
            if "end of data" in str(error):  # it swallowed every later row, so skipping would lose them uncounted
                raise InputError(f"{path}:{line}: a quote opens here and never closes. Repair it.") from None
            yield Broken(line, f'a stray quote ({error}); inside a quoted cell, write " as ""')
            continue
        if not any(cell.strip() for cell in row) or row == header:
            continue
        if len(row) < named or any(cell.strip() for cell in row[len(header) :]):
            yield Broken(line, f"{len(row)} cells under a header of {named}; quote cells that hold {delimiter!r}")
        else:
            yield Record(line, {name: cell for name, cell in zip(header, row, strict=False) if name.strip()})


def check_header(header: list[str], wanted: Collection[str], place: str) -> None:
    keys = [field_key(name) for name in header]
    if repeated := [key for key in keys if key in wanted and keys.count(key) > 1]:
        raise InputError(f"{place}: two columns are called {repeated[0]}. Rename one.")


def _find_header(head: list[str], wanted: Collection[str], delimiters: str) -> tuple[int, str, list[str]]:
    readings = [
        (index, delimiter, next(csv.reader([line[: 2**16].rstrip("\n")], delimiter=delimiter, skipinitialspace=True)))
        for index, line in enumerate(head)
        if line.strip() and not line.lower().startswith("sep=")
        for delimiter in delimiters
    ] or [(0, ",", [head[0]])]

    def columns(reading: tuple[int, str, list[str]]) -> int:
        return sum(bool(cell.strip()) for cell in reading[2])

    naming = [reading for reading in readings if any(field_key(cell) in wanted for cell in reading[2])]
    # A title that happens to read "Text" has one cell, and the header below it more.
    candidates = [one for one in naming if columns(one) > 1] or naming
    candidates = candidates or [one for one in readings if columns(one) > 1] or readings
    index, delimiter, header = max((one for one in candidates if one[0] == candidates[0][0]), key=columns)
    # A cell of data may read "article". Then the real header stands directly above, and names other columns.
    by_line = {one[0]: one for one in readings if one[1] == delimiter}
    chosen = index
    while chosen - 1 in by_line and 1 < columns(by_line[chosen - 1]) >= len(header) and not all(map(_is_name, header)):
        chosen -= 1
    return by_line[chosen]


def _is_name(cell: str) -> bool:
    return bool(re.fullmatch(r"\s*([^\W\d][\w.-]*)?\s*", cell))
