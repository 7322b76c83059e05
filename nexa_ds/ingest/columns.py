"""Columns of a user's file, in any format that `nexa prepare` reads."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from nexa_ds.errors import InputError
from nexa_ds.ingest.inputs.listing import find_sources
from nexa_ds.ingest.readers.formats import read_records
from nexa_ds.ingest.records import field_key
from nexa_ds.ingest.streams import Broken, open_bytes


def read_columns(path: Path, say: Callable[[str], None], *columns: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's line number and values. Each of `columns` lists its accepted names, preferred first."""
    for source in find_sources([str(path)], say):
        with open_bytes(source.path) as (stream, _):
            for record in read_records(source, stream, columns[0], None, say):
                if isinstance(record, Broken):
                    raise InputError(f"{source.path}:{record.line}: {record.reason}. Repair the record.")
                cells = (
                    {field_key(key): cell for key, cell in record.value.items()}
                    if isinstance(record.value, dict)
                    else {}
                )
                for names in columns:
                    if not set(names) & set(cells):
                        raise InputError(
                            f"{source.path}:{record.line}: one field must be called {' or '.join(names)}. "
                            f"The fields are: {', '.join(cells)[:200]}."
                        )
                yield record.line, [next(str(cells[name]) for name in names if name in cells) for names in columns]
