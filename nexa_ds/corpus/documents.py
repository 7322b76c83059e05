"""Turn an input file's records into documents."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nexa_ds.corpus.chat_template import _Template
from nexa_ds.corpus.fields import Document, Fields, UnclearFields
from nexa_ds.corpus.readers import read_records
from nexa_ds.corpus.records import Broken
from nexa_ds.corpus.sources import Source
from nexa_ds.corpus.streams import MAX_RECORD_CHARS, open_bytes, too_large
from nexa_ds.errors import InputError


@dataclass(frozen=True)
class Reading:
    """How to read the inputs."""

    fields: Fields = Fields()
    encoding: str | None = None
    skip_broken: bool = False


def read_documents(
    source: Source, reading: Reading, notify: Callable[[str], None], _template: _Template | None = None
) -> Iterator[tuple[Document | Broken, int]]:
    """Yield a file's documents, each with the bytes read so far. A broken record raises, unless skipping is allowed."""
    understood = False
    unclear = None
    with open_bytes(source.path) as (stream, raw):
        position = 0
        for record in read_records(source, stream, reading.fields.wanted(), reading.encoding, notify):
            position = position if raw.closed else raw.tell()
            outcome: Document | Broken
            if isinstance(record, Broken):
                outcome = record
            else:
                try:
                    outcome = reading.fields.document(record.value, source.domain, source.format == "fasta")
                    _check(outcome, source, record.line)
                    understood = True
                    if outcome.messages and _template and not _template.is_nexas:
                        outcome = outcome._replace(templated=tuple(_template.spans(outcome.messages)))
                except ValueError as error:
                    outcome = Broken(record.line, str(error))
                    if isinstance(error, UnclearFields) and not understood:
                        unclear = unclear or InputError(f"{source.path}:{record.line}: {error}.")
                        if not reading.skip_broken:
                            raise unclear from None
            if isinstance(outcome, Broken) and not reading.skip_broken:
                raise InputError(
                    f"{source.path}:{outcome.line}: {outcome.reason}. "
                    "Repair the record, or skip such records with `nexa prepare --skip-broken`."
                )
            yield outcome, position
    if unclear and not understood:
        raise unclear


def _check(document: Document, source: Source, line: int) -> None:
    text = document.text
    if len(text) > MAX_RECORD_CHARS:
        raise too_large(source.path, line)
    try:
        (text + document.domain).encode()
    except UnicodeEncodeError as error:
        where = line + text.count("\n", 0, error.start) if source.format == "text" and not source.reader else line
        raise ValueError(
            f"line {where} is not valid UTF-8; if the file has another encoding, pass --encoding"
        ) from None
