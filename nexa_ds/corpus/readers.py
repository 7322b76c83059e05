"""Read each input format as a stream of records."""

import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nexa_ds.corpus.fields import RESIDUES
from nexa_ds.corpus.json_reader import read_json
from nexa_ds.corpus.records import Broken, Record
from nexa_ds.corpus.sources import COMPRESSIONS, Source, _Reader
from nexa_ds.corpus.streams import MAX_RECORD_CHARS, read_lines, too_large
from nexa_ds.corpus.table_reader import read_table
from nexa_ds.errors import InputError


def read_records(
    source: Source, stream: Any, wanted: Collection[str], encoding: str | None, notify: Callable[[str], None]
) -> Iterator[Record | Broken]:
    """Parse a file's decompressed `stream` with the reader for its format. `wanted` helps to find a table's header."""
    if source.reader:
        return _read_with(source.reader, source.path, stream)
    if source.format in ("parquet", "arrow"):
        return _read_columnar(stream, source)
    lines = read_lines(stream, source.path, encoding, notify)
    if source.format == "table":
        return read_table(lines, source.path, wanted)
    readers = {"json": read_json, "text": _read_text, "fasta": _read_fasta}
    return readers[source.format](lines, source.path)


def _read_with(reader: _Reader, path: Path, stream: Any) -> Iterator[Record | Broken]:
    """Run a user's reader, on a decompressed copy if need be. Its error is the file's last record, a broken one."""
    with tempfile.TemporaryDirectory() as folder:
        if _is_compressed(stream):
            path = Path(folder, path.stem if path.suffix.lower() in COMPRESSIONS else path.name)
            with open(path, "wb") as copy:
                shutil.copyfileobj(stream, copy)
        number = 0
        try:
            records = reader(path)
            if not isinstance(records, Iterable):
                raise InputError(f"The reader returned {records!r:.40} for {path.name}. Yield strings or dictionaries.")
            for number, record in enumerate([records] if isinstance(records, str | dict) else records, 1):
                yield Record(number, record)
        except ValueError as error:
            yield Broken(number + 1, f"its reader stopped here: {str(error).rstrip('.')}")


def _is_compressed(stream: Any) -> bool:
    return not hasattr(stream.raw, "closefd")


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


def _read_columnar(stream: Any, source: Source) -> Iterator[Record | Broken]:
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        head = stream.peek(6)[:6]
        if _is_compressed(stream):  # these formats keep their index at the end
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, unpacked)
            unpacked.seek(0)
            stream = unpacked
        try:
            if source.format == "parquet":
                batches = pyarrow.parquet.ParquetFile(stream).iter_batches(batch_size=256)
            elif head == b"ARROW1":
                file = pyarrow.ipc.open_file(stream)
                batches = (file.get_batch(index) for index in range(file.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(stream)
            slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
            for number, row in enumerate((row for rows in slices for row in rows.to_pylist()), 1):
                yield Record(number, row)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise InputError(f"{source.path} is not a whole {source.format} file: {error}") from None
