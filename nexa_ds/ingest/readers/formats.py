"""Read each input format as a stream of records."""

import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, count
from pathlib import Path
from typing import Any

from nexa_ds.errors import InputError
from nexa_ds.ingest.fields import RESIDUES
from nexa_ds.ingest.readers.archives import Allowance
from nexa_ds.ingest.readers.json_files import read_json, unwrapped
from nexa_ds.ingest.readers.tables import read_table, read_workbook
from nexa_ds.ingest.remote.server import RangeStream
from nexa_ds.ingest.source import COMPRESSIONS, Reader, Source, uncompressed_name
from nexa_ds.ingest.streams import MAX_RECORD_CHARS, Broken, Record, Unclear, read_lines, too_large
from nexa_ds.storage.scratch import scratch_folder

_SMILES = re.compile(r"(?:\[[\w@+:*-]+\]|Cl|Br|[BCNOPSFIbcnops*\d%()=#$:/\\.+>~-])++")
_COLUMNAR_RATIO = 10_000  # a column of one repeated label packs far better than text does


def read_records(
    source: Source, stream: Any, wanted: Collection[str], encoding: str | None, notify: Callable[[str], None]
) -> Iterator[Record | Broken]:
    """Parse a file's decompressed `stream` with the reader for its format. `wanted` helps to find a table's header."""
    path = source.path
    if source.reader or source.format in ("pdf", "word", "workbook"):
        return _read_as_a_file(source, stream, wanted, notify)
    if source.format in ("parquet", "arrow"):
        return _read_columnar(stream, source)
    if source.format in ("xml", "html", "notebook", "latex"):
        return _read_paper(source, stream, encoding, notify)
    lines = read_lines(stream, path, encoding, notify)
    if source.format == "table":
        return read_table(lines, path, wanted)
    if source.format == "json":
        return unwrapped(read_json(lines, path), wanted)
    if source.format == "citations" or uncompressed_name(path).suffix in (".txt", ".text"):
        return _read_citations_or_text(lines, source, notify)
    return {"text": _read_text, "fasta": _read_fasta, "smiles": _read_smiles}[source.format](lines, path)


def _read_as_a_file(
    source: Source, stream: Any, wanted: Collection[str], notify: Callable[[str], None]
) -> Iterator[Record | Broken]:
    """For readers that take a path, and so need a copy of a file that is compressed or remote."""
    file = path = source.path
    with ExitStack() as stack:
        if not isinstance(stream.raw, io.FileIO):
            name = path.stem if path.suffix.lower() in COMPRESSIONS else path.name
            file = Path(stack.enter_context(scratch_folder()), name)
            Allowance(path, path).copy(stream, file)
        if source.reader:
            yield from _read_with(source.reader, file)
        elif source.format == "workbook":
            yield from read_workbook(file, path, wanted, notify)
        elif source.format == "word":
            from nexa_ds.ingest.papers.word import read_word

            yield read_word(file, path)
        else:
            from nexa_ds.ingest.papers.pdf import read_pdf

            yield read_pdf(file, path, notify)


def _read_with(reader: Reader, path: Path) -> Iterator[Record | Broken]:
    """Run a user's reader. Its error is the file's last record, a broken one."""
    number = 0
    try:
        records = reader(path)
        if not isinstance(records, Iterable):
            raise Unclear(f"The reader returned {records!r:.40} for {path.name}. Yield strings or dictionaries.")
        for number, record in enumerate([records] if isinstance(records, str | dict) else records, 1):
            yield Record(number, record)
    except ValueError as error:
        yield Broken(number + 1, f"its reader stopped here: {str(error).rstrip('.')}")


def _read_paper(source: Source, stream: Any, encoding: str | None, notify: Callable[[str], None]) -> Iterator[Record]:
    from nexa_ds.ingest.papers.jats import read_xml
    from nexa_ds.ingest.papers.latex import read_latex
    from nexa_ds.ingest.papers.latex_files import LatexProject
    from nexa_ds.ingest.papers.notebook import MAX_CHARS, read_notebook
    from nexa_ds.ingest.papers.text import whole_text
    from nexa_ds.ingest.papers.web import read_html

    path = source.path
    try:
        if source.format == "xml":
            yield from read_xml(stream, path, notify)
        elif source.format == "html":
            yield read_html(stream, path, encoding, notify)
        elif source.format == "notebook":
            whole = whole_text(stream, path, encoding, notify, MAX_CHARS)
            yield Record(1, read_notebook(whole, path))
        else:
            project = LatexProject(path, source.root or path.parent, encoding, notify)
            yield read_latex(project.source())
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to read. Flatten it, or leave it out.") from None
    except ValueError as error:
        raise InputError(f"{path} cannot be read: {error}. Repair it, or leave it out.") from None


def _read_citations_or_text(
    lines: Iterator[str], source: Source, notify: Callable[[str], None]
) -> Iterator[Record | Broken]:
    """Many databases name their exports .txt."""
    from nexa_ds.ingest.papers.citations import export_kind, opening_lines, read_citations

    head = opening_lines(lines)
    if source.format == "citations" or (head and export_kind(head[-1])):
        yield from read_citations(chain(head, lines), source.path, notify)
    else:
        yield from _read_text(chain(head, lines), source.path)


def _read_text(lines: Iterator[str], path: Path) -> Iterator[Record | Broken]:
    parts, size = [], 0
    for line in lines:
        parts.append(line)
        size += len(line)
        if size > MAX_RECORD_CHARS:
            raise too_large(path, 1)
    yield Record(1, "".join(parts).strip("\n"))


def _read_fasta(lines: Iterator[str], path: Path) -> Iterator[Record | Broken]:
    """Yield one record for each sequence, without its header line."""
    start, size = 0, 0
    parts: list[str] = []
    broken = None
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith(">"):
            if start or broken:
                yield broken or Record(start, "".join(parts))
            start, size, parts, broken = number, 0, [], None
        elif (residues := "".join(line.split())) and not line.startswith(";"):
            if not start:
                broken = broken or Broken(number, "text stands before the first '>' header")
            elif not RESIDUES.fullmatch(residues):
                broken = broken or Broken(number, "a sequence line holds characters that are not residues")
            parts.append(residues.upper())
            size += len(residues)
            if size > MAX_RECORD_CHARS:
                raise too_large(path, start)
    if start or broken:
        yield broken or Record(start, "".join(parts))


def _read_smiles(lines: Iterator[str], path: Path) -> Iterator[Record | Broken]:
    """Yield one record for each molecule, without the name that follows it."""
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_RECORD_CHARS:
            raise too_large(path, number)
        molecule = re.match(r'\s*"?([^\s,"]*)', line)[1]  # type: ignore[index]
        if molecule and not molecule.startswith("#") and "smiles" not in molecule.lower():
            is_valid = _SMILES.fullmatch(molecule) and molecule.count("(") == molecule.count(")")
            yield Record(number, molecule) if is_valid else Broken(number, f"{molecule[:40]!r} is not SMILES")


def _read_columnar(stream: Any, source: Source) -> Iterator[Record | Broken]:
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        head = stream.peek(6)[:6]
        is_compressed = not isinstance(stream.raw, io.FileIO | RangeStream)
        if is_compressed:  # these formats keep their index at the end
            copy = Path(stack.enter_context(scratch_folder()), "copy")
            Allowance(source.path, source.path).copy(stream, copy)
            stream = stack.enter_context(open(copy, "rb"))
        allowance = Allowance(source.path, source.path, _COLUMNAR_RATIO)
        try:
            if source.format == "parquet":
                table = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
                batches = _parquet_batches(table, source.path)
            elif head == b"ARROW1":
                file = pyarrow.ipc.open_file(stream)
                batches = (file.get_batch(index) for index in range(file.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(stream)
            slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
            done = 0
            for rows in slices:
                allowance.spend(rows.nbytes)
                yield from map(Record, count(done + 1), rows.to_pylist())
                done += len(rows)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise InputError(f"{source.path} is not a whole {source.format} file: {error}") from None


def _parquet_batches(file: Any, path: Path) -> Iterator[Any]:
    """Check the stated sizes first. One stored value may stand for many, so a file that packs well goes row by row."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    size = sum(group.total_byte_size for group in groups)
    Allowance(path, path, _COLUMNAR_RATIO).spend(max(size, 32 * file.metadata.num_rows))
    return file.iter_batches(batch_size=1 if size > 100 * path.stat().st_size else 256)
