"""Turn an input file's records into documents."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from nexa_ds.errors import InputError
from nexa_ds.ingest.answers import Answer, AnswerKey
from nexa_ds.ingest.conversations import from_messages
from nexa_ds.ingest.fields import Fields
from nexa_ds.ingest.inputs.splits import is_called_test
from nexa_ds.ingest.preferences import Preferences
from nexa_ds.ingest.readers.formats import read_records
from nexa_ds.ingest.records import UnclearFields, unclear_field
from nexa_ds.ingest.source import PAPERS, Source
from nexa_ds.ingest.streams import MAX_RECORD_CHARS, Broken, Doubt, Record, Unclear, open_bytes, too_large
from nexa_ds.tokenizer.chat import ChatTemplate, Span
from nexa_ds.tokenizer.encoding import Document

_POINTER = re.compile(
    r"(?i)\s*([a-z\d]+://\S+|(~|\.{0,2})/[\w.-]+/[\w./ -]+|[a-z]:\\.+"
    r"|(\S*[/\\]\S+( \S+){0,3}|\S+)\.(pdf|txt|n?xml|html?|jsonl?|tex|md|csv|docx?|png|jpe?g|tiff?|gz|zip|pdb|wav))\s*"
)
_RECORDS_JUDGED = 20


@dataclass(frozen=True)
class Reading:
    """How to read the inputs."""

    fields: Fields = Fields()
    encoding: str | None = None
    skip_broken: bool = False


class _Read(NamedTuple):
    """A document or a broken record, its line, the bytes read so far, and the fields that are first left out here.

    A record's `doubts` come once, with the first of its documents.
    """

    outcome: Document | Broken
    line: int
    position: int
    unused: tuple[str, ...] = ()
    doubts: tuple[Doubt, ...] = ()


def read_file(
    source: Source, reading: Reading, notify: Callable[[str], None], template: ChatTemplate | None
) -> Iterator[_Read]:
    fields = replace(reading.fields, domain=source.domain) if source.is_labelled else reading.fields
    understood, unclear, named = False, None, set[str]()
    has_split_column = not is_called_test(source)  # a file called test that is read was asked for
    with open_bytes(source.path) as (stream, raw):
        position = 0
        records = read_records(source, stream, fields.wanted(), reading.encoding, notify)
        first = list(islice(records, _RECORDS_JUDGED))
        values = [record.value for record in first if isinstance(record, Record) and isinstance(record.value, dict)]
        fields = replace(fields, questions=fields.questions.for_file(source.path, values, notify))
        _check_for_pointers(values, fields, source, notify)
        preferences = Preferences(values, fields)
        answers = partial(_answers, source, fields, reading.encoding)
        key = AnswerKey(source, fields.questions.answers_from, answers, notify)
        for record in chain(first, records):
            position = position if raw.closed else raw.tell()
            outcomes: list[Document | Broken] = []
            unused: list[str] = []
            if isinstance(record, Broken):
                outcomes.append(record)
            else:
                try:
                    value = preferences.with_chosen(record.value)
                    document, unused = fields.read(value, source.domain, source.format == "fasta", key)
                    document, unused = preferences.judged(value, document, unused)
                    _check(document, source, record.line)
                    understood = True
                    split = source.split or document.split * has_split_column
                    outcomes += formatted(
                        document._replace(split=split) if split != document.split else document, template
                    )
                except ValueError as error:
                    outcomes.append(Broken(record.line, str(error)))
                    if isinstance(error, UnclearFields) and not understood:
                        unclear = unclear or Unclear(f"{source.path}:{record.line}: {error}.")
                        if not reading.skip_broken:
                            raise unclear from None
            doubts = tuple(record.doubts) if isinstance(record, Record) else ()
            for outcome in outcomes:
                if isinstance(outcome, Broken) and not reading.skip_broken:
                    raise InputError(f"{source.path}:{outcome.line}: {outcome.reason}. Repair the record.")
                yield _Read(outcome, record.line, position, tuple(name for name in unused if name not in named), doubts)
                named.update(unused)
                doubts = ()
    if unclear and not understood:
        raise unclear
    for notice in preferences.notices():
        notify(f"{source.path}: {notice}")


def _answers(source: Source, fields: Fields, encoding: str | None) -> Iterator[tuple[int, Answer]]:
    """Read a file once more, for its answers alone. Its faults are reported by the pass that makes the documents."""
    with suppress(InputError), open_bytes(source.path) as (stream, _):
        for record in read_records(source, stream, fields.wanted(), encoding, lambda notice: None):
            if isinstance(record, Record) and isinstance(record.value, dict):
                with suppress(ValueError):
                    if answer := fields.answer(record.value):
                        yield record.line, answer


def formatted(document: Document, template: ChatTemplate | None) -> list[Document]:
    """Apply the model's chat template. If that ends only the last reply, each reply gets a document of its own."""
    if not document.messages or not template or not any(span.trained for span in document.spans):
        return [document]
    documents = [document]
    if template.ends_only_the_last:
        ends = [index + 1 for index, message in enumerate(document.messages) if message["role"] == "assistant"]
        documents = [
            from_messages(document.messages[:end], document.domain, given)._replace(split=document.split)
            for given, end in enumerate(ends)
            if document.spans[2 * given + 1].trained
        ]
    if template.is_nexas:
        return documents
    return [one._replace(templated=_masked_alike(template.spans(one.messages), one.spans)) for one in documents]


def _masked_alike(spans: list[Span], own: tuple[Span, ...]) -> tuple[Span, ...]:
    return tuple(span._replace(trained=model.trained) for span, model in zip(spans, own, strict=True))


def _check_for_pointers(values: list[dict[str, Any]], fields: Fields, source: Source, notify: Any) -> None:
    """Refuse a file whose first records all give a path or a link as their text, unless the user chose the field."""
    example = ""
    for value in values:
        try:
            text = fields.document(value, "", False).text
        except ValueError:
            continue
        if text.strip() and not (len(text) < 2000 and _POINTER.fullmatch(text)):
            return
        example = example or text.strip()[:60]
    if example and fields.text:
        notify(
            f"Warning: in {source.path}, {fields.text[0]} holds paths or links, such as {example!r}, not their content."
        )
    elif example:
        problem = f"its text field holds only paths or links, such as {example!r}, which Nexa does not follow"
        raise Unclear(f"{source.path}: {unclear_field(values[0], problem, '--text-field')}.")


def _check(document: Document, source: Source, line: int) -> None:
    text = document.text
    if len(text) > MAX_RECORD_CHARS:
        raise too_large(source.path, line)
    if (
        stray := None
        if text.isascii() and document.domain.isascii()
        else re.search("[\ud800-\udfff]", text + document.domain)
    ):
        where = line + text.count("\n", 0, stray.start()) if source.format == "text" and not source.reader else line
        place = "it" if source.format in PAPERS else f"line {where}"
        raise ValueError(f"{place} is not valid UTF-8; if the file has another encoding, pass --encoding")
