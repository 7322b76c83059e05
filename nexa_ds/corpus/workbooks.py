"""Read what an Excel workbook shows. Hidden sheets, rows and columns are left out, with a notice."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple
from xml.parsers import expat

from nexa_ds.corpus.archives import _Allowance
from nexa_ds.corpus.labels import _SPLITS
from nexa_ds.corpus.record_fields import field_key
from nexa_ds.corpus.records import Record
from nexa_ds.corpus.table_reader import HEADER_WITHIN_LINES, check_header
from nexa_ds.errors import InputError

_DAMAGE = (zipfile.BadZipFile, zlib.error, expat.ExpatError, KeyError, ValueError, SyntaxError, TypeError, IndexError)


class _Layout(NamedTuple):
    """A sheet's header, in which hidden columns have no name, and what is hidden. Rows count from 1."""

    header_row: int
    header: list[str]
    hidden_rows: set[int]
    hidden_columns: list[str]


def read_workbook(file: Path, path: Path, wanted: Collection[str], notify: Callable[[str], None]) -> Iterator[Record]:
    """Yield the rows of each sheet that names a `wanted` column, or else those of the first, to show its columns."""
    import openpyxl

    def say_hidden(what: str) -> None:
        notify(f"{path}: left out {what}. To train on what is hidden, unhide it and save the workbook.")

    try:
        with zipfile.ZipFile(file) as packed:
            _Allowance(path, file).spend(sum(member.file_size for member in packed.infolist()), len(packed.infolist()))
            if damaged := packed.testzip():  # first, since a sheet's checksum comes after its rows
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        with open(file, "rb") as stream, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            layouts = {}
            for sheet in book.worksheets:
                if sheet.sheet_state != "visible":
                    say_hidden(f"the hidden sheet {sheet.title!r}")
                    continue
                layout = layouts[sheet.title] = _layout(sheet, wanted)
                if names := ", ".join(layout.hidden_columns):
                    say_hidden(f"the hidden column(s) {names[:200]} of the sheet {sheet.title!r}")
            filled = [title for title, layout in layouts.items() if any(layout.header)]
            chosen = [title for title in filled if any(field_key(name) in wanted for name in layouts[title].header)]
            for title in filled if chosen else ():
                if title not in chosen:
                    notify(f"{path}: left out the sheet {title!r}, in which no column is known to hold text.")
            for title in chosen or filled[:1]:
                header_row, header, hidden_rows, _ = layouts[title]
                split = {"split": title} if len(chosen) > 1 and title.strip().lower() in _SPLITS else {}
                check_header(header, wanted, f"{path}:{header_row}")
                left_out = 0
                rows = book[title].iter_rows(min_row=header_row + 1, values_only=True)
                for line, cells in enumerate(map(_cells, rows), header_row + 1):
                    if any(cells) and line in hidden_rows:
                        left_out += 1
                    elif any(cells):
                        named = zip(header, chain(cells, repeat("")), strict=False)
                        yield Record(line, split | {name: cell for name, cell in named if name.strip()})
                if left_out:
                    say_hidden(f"{left_out:,} hidden or filtered row(s) of the sheet {title!r}")
    except (*_DAMAGE, NotImplementedError, RuntimeError, OSError) as error:
        raise InputError(f"{path} is not a whole workbook, or has a password ({error}). Save it again.") from None


def _layout(sheet: Any, wanted: Collection[str]) -> _Layout:
    sheet.reset_dimensions()  # some programs state a million rows
    hidden_rows, hidden_spans = _hidden(sheet)
    rows = enumerate(map(_cells, sheet.iter_rows(max_row=HEADER_WITHIN_LINES, values_only=True)), 1)

    def rank(row: tuple[int, list[str]]) -> tuple[bool, bool]:
        return any(field_key(cell) in wanted for cell in row[1]), sum(map(bool, row[1])) > 1

    header_row, header = max((row for row in rows if any(row[1])), key=rank, default=(1, []))
    hidden_columns = []
    for index, name in enumerate(header):
        # A split is never text, and without it the test rows would be trained on.
        if name.strip() and field_key(name) != "split" and any(index + 1 in span for span in hidden_spans):
            hidden_columns.append(name)
            header[index] = ""
    return _Layout(header_row, header, hidden_rows, hidden_columns)


def _hidden(sheet: Any) -> tuple[set[int], list[range]]:
    """The numbers of the hidden rows and columns, which openpyxl tells only if it holds the whole sheet in memory."""
    rows, columns, row = set(), [], 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal row
        tag, is_hidden = tag.rpartition(":")[2], attributes.get("hidden") in ("1", "true")
        if tag == "row":
            row = int(float(attributes.get("r", row + 1)))
            if is_hidden:
                rows.add(row)
        elif tag == "col" and is_hidden:
            columns.append(range(int(attributes["min"]), int(attributes["max"]) + 1))

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    with sheet._get_source() as source:
        parser.ParseFile(source)
    return rows, columns


def _cells(row: Sequence[Any]) -> list[str]:
    """Excel stores a carriage return as _x000D_."""
    return ["" if cell is None else re.sub("_x000D_\n?|\r\n?", "\n", str(cell)) for cell in row]
