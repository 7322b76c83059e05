"""Tables as people save them: CSV, TSV and Excel, with any common delimiter, a title above the header, or blank rows.

A workbook's hidden sheets, rows and columns are left out, with a notice.
"""

import csv
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple
from xml.parsers import expat

from nexa_ds.errors import InputError
from nexa_ds.ingest.readers.archives import Allowance
from nexa_ds.ingest.records import field_key
from nexa_ds.ingest.source import SPLIT_NAMES
from nexa_ds.ingest.streams import MAX_RECORD_CHARS, Broken, Record, too_large

_DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 30
_MMLU = ["question", "A", "B", "C", "D", "answer"]  # the columns of its files, which have no header
_DAMAGE = (zipfile.BadZipFile, zlib.error, expat.ExpatError, KeyError, ValueError, SyntaxError, TypeError, IndexError)


def read_table(lines: Iterator[str], path: Path, wanted: Collection[str]) -> Iterator[Record | Broken]:
    """Yield a table's rows as dictionaries. The header is the first line that names a `wanted` column."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    head = list(islice(lines, HEADER_WITHIN_LINES))
    if not any(line.strip() for line in head):
        return
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else _DELIMITERS
    above, delimiter, header = _find_mmlu(head, wanted, delimiters) or _find_header(head, wanted, delimiters)
    check_header(header, wanted, f"{path}:{above + 1}")
    named = max(index for index, name in enumerate(header) if name.strip() or not index) + 1
    # Spaces that begin a cell are its indentation, unless they follow the header's delimiters or precede a quote.
    is_spaced = above >= 0 and f"{delimiter} " in head[above]
    is_spaced |= delimiter != "\t" and any(re.search(f'[{delimiter}] +"[^"{delimiter}\\n]', line) for line in head)
    for line, row in _rows(chain(head[above + 1 :], lines), above + 2, delimiter, len(header), is_spaced):
        if isinstance(row, csv.Error):
            if "field limit" in str(row):
                raise too_large(path, line)
            if "end of data" in str(row):  # it swallowed every later row, so skipping would lose them uncounted
                raise InputError(f"{path}:{line}: a quote opens here and never closes. Repair it.")
            yield Broken(line, f'a stray quote ({row}); inside a quoted cell, write " as ""')
            continue
        if not any(cell.strip() for cell in row) or [cell.lstrip(" ") for cell in row] == header:
            continue
        if len(row) < named or any(cell.strip() for cell in row[len(header) :]):
            yield Broken(line, f"{len(row)} cells under a header of {named}; quote cells that hold {delimiter!r}")
        else:
            yield Record(line, {name: cell for name, cell in zip(header, row, strict=False) if name.strip()})


def _rows(
    lines: Iterator[str], line: int, delimiter: str, width: int, is_spaced: bool
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Yield each row's cells, or its fault, with its line.

    Some programs quote a TSV file's cells, and others write them as they are. Quotes are text from the first row on
    that they would break or join to others, though each of its lines has `width` cells.
    """
    taken: list[str] = []

    def recorded() -> Iterator[str]:
        for text in lines:
            taken.append(text)
            yield text

    rows = csv.reader(recorded(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    may_be_unquoted = delimiter == "\t"
    while True:
        row: list[str] | csv.Error
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            row = error
        is_broken = isinstance(row, csv.Error) or len(row) != width
        if may_be_unquoted and '"' in taken[0] and (is_broken or len(taken) > 1):
            fits = all(text.count("\t") == width - 1 for text in taken if text.strip())
            looks_quoted = width == 1 or any('""' in text or text.startswith("\t") for text in taken)
            if fits and (is_broken or not looks_quoted):
                yield from enumerate((text.rstrip("\n").split("\t") for text in chain(taken, lines)), line)
                return
            may_be_unquoted = is_broken
        yield line, row
        line += len(taken)
        taken.clear()


def _find_mmlu(head: list[str], wanted: Collection[str], delimiters: str) -> tuple[int, str, list[str]] | None:
    """As `_find_header`, if below any title every row is a question, four choices and the right one's letter."""
    for delimiter in delimiters if "question" in wanted else ():
        reader = csv.reader((line[: 2**16] for line in head), delimiter=delimiter, skipinitialspace=True)
        above, rows = -1, list[list[str]]()
        for row in reader:
            cells = [cell.strip() for cell in row if cell.strip()]
            if not rows and len(cells) <= 2 and not any(field_key(cell) in wanted for cell in cells):
                above = reader.line_num - 1
            elif cells:
                rows.append(row)
        if len(head) == HEADER_WITHIN_LINES and len(rows) > 1:
            rows.pop()  # which may go on in the next line
        has_sentences = any(len(row[0].split()) > 1 for row in rows) and field_key(rows[0][0]) not in wanted
        if has_sentences and all("".join(row[5:]).strip().upper() in _MMLU[1:5] for row in rows):
            return above, delimiter, _MMLU
    return None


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
            Allowance(path, file).spend(sum(member.file_size for member in packed.infolist()), len(packed.infolist()))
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
                split = {"split": title} if len(chosen) > 1 and title.strip().lower() in SPLIT_NAMES else {}
                check_header(header, wanted, f"{path}:{header_row}")
                left_out = 0
                rows = book[title].iter_rows(min_row=header_row + 1)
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
    rows = enumerate(map(_cells, sheet.iter_rows(max_row=HEADER_WITHIN_LINES)), 1)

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
    return ["" if cell.value is None else _as_shown(cell) for cell in row]


def _as_shown(cell: Any) -> str:
    """Excel stores 25% as 0.25, a date with the time 0:00, and a carriage return as _x000D_."""
    if cell.data_type == "n" and cell.number_format.endswith("%") and not cell.number_format.endswith("\\%"):
        return f"{100 * cell.value:.12g}%"
    if cell.data_type == "d":
        return str(cell.value).removesuffix(" 00:00:00")
    return re.sub("_x000D_\n?|\r\n?", "\n", str(cell.value))
