"""CSV, TSV and Excel files as people save them: any common delimiter, a title above the header, blank rows."""

import csv
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from nexa_ds.corpus.archives import _Allowance
from nexa_ds.corpus.fields import field_key
from nexa_ds.corpus.labels import _SPLITS
from nexa_ds.corpus.records import Broken, Record
from nexa_ds.corpus.streams import MAX_RECORD_CHARS, too_large
from nexa_ds.errors import InputError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 30


def read_table(lines: Iterator[str], path: Path, wanted: Collection[str]) -> Iterator[Record | Broken]:
    """Yield a table's rows as dictionaries. The header is the first line that names a `wanted` column."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    head = list(islice(lines, _HEADER_WITHIN_LINES))
    if not any(line.strip() for line in head):
        return
    above, delimiter, header = _find_header(head, wanted, "\t,;|" if ".tsv" in path.name.lower() else _DELIMITERS)
    _check_header(header, wanted, f"{path}:{above + 1}")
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


def _read_workbook(file: Path, path: Path, wanted: Collection[str], notify: Callable[[str], None]) -> Iterator[Record]:
    """Yield the rows of each sheet that names a `wanted` column, or else those of the first, to show its columns."""
    import openpyxl

    try:
        with zipfile.ZipFile(file) as packed:
            _Allowance(path, file).spend(sum(member.file_size for member in packed.infolist()), len(packed.infolist()))
        with open(file, "rb") as stream, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            headers = {sheet.title: _header_of(sheet, wanted) for sheet in book.worksheets}
            filled = [title for title, (_, header) in headers.items() if header]
            chosen = [title for title in filled if any(field_key(name) in wanted for name in headers[title][1])]
            for title in filled if chosen else ():
                if title not in chosen:
                    notify(f"{path}: left out the sheet {title!r}, in which no column is known to hold text.")
            for title in chosen or filled[:1]:
                above, header = headers[title]
                split = {"split": title} if len(chosen) > 1 and title.strip().lower() in _SPLITS else {}
                _check_header(header, wanted, f"{path}:{above + 1}")
                for line, row in enumerate(book[title].iter_rows(min_row=above + 2, values_only=True), above + 2):
                    if any(cells := _cells(row)):
                        named = zip(header, chain(cells, repeat("")), strict=False)
                        yield Record(line, split | {name: cell for name, cell in named if name.strip()})
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, SyntaxError, TypeError, IndexError, OSError) as error:
        raise InputError(f"{path} is not a whole workbook, or has a password ({error}). Save it again.") from None


def _header_of(sheet: Any, wanted: Collection[str]) -> tuple[int, list[str]]:
    sheet.reset_dimensions()  # some programs state a million rows
    rows = enumerate(map(_cells, sheet.iter_rows(max_row=_HEADER_WITHIN_LINES, values_only=True)))

    def rank(row: tuple[int, list[str]]) -> tuple[bool, bool]:
        return any(field_key(cell) in wanted for cell in row[1]), sum(map(bool, row[1])) > 1

    return max((row for row in rows if any(row[1])), key=rank, default=(0, []))


def _cells(row: Sequence[Any]) -> list[str]:
    """Excel stores a carriage return as _x000D_."""
    return ["" if cell is None else re.sub("_x000D_\n?|\r\n?", "\n", str(cell)) for cell in row]


def _check_header(header: list[str], wanted: Collection[str], place: str) -> None:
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
