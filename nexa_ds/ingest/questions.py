"""Read a benchmark, which is a file of multiple-choice questions, and keep it out of training."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np

from nexa_ds.corpus.sketches import MOST_TRAINED, Overlap, Sketches, id_of
from nexa_ds.corpus.trained import read_trained
from nexa_ds.errors import InputError
from nexa_ds.ingest.fields import choices_of
from nexa_ds.ingest.readers.formats import read_records
from nexa_ds.ingest.records import PASSAGE_FIELDS, FieldRecord, as_words, field_key, lookup
from nexa_ds.ingest.source import COMPRESSIONS, SPLIT_NAMES, Source, format_of
from nexa_ds.ingest.streams import Broken, open_bytes

_QUESTION = ("question", "question_stem", "prompt", "query")
_ANSWER = ("answer", "answer_index", "answer_key", "answerkey", "correct_answer", "label", "gold", "target")
_NUMBERED_CHOICE = re.compile(r"(choice|option)_?([a-z]|\d\d?)")
_FORMATS = ("json", "table", "parquet", "arrow", "workbook")
_MAX_QUESTION_CHARS = 2**20
_MAX_BENCHMARK_BYTES = 2**26
_RECORDS_JUDGED = 200


class Question(NamedTuple):
    """A question in the form that the model reads, its choices, and the index of the right one."""

    prompt: str
    choices: tuple[str, ...]
    answer: int


class _Draft(NamedTuple):
    """A question whose answer may have several readings: as an index, a letter or a choice's text."""

    line: int
    prompt: str
    choices: tuple[str, ...]
    readings: dict[str, int]
    is_an_index: bool  # by the file's own types, which a CSV file lacks: a number, among choices that are text


def read_benchmarks(files: Sequence[str], notify: Callable[[str], None]) -> dict[str, list[Question]]:
    """Each file's questions, under its name without the suffix."""
    benchmarks: dict[str, list[Question]] = {}
    for path in dict.fromkeys(map(Path, files)):
        name = (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).stem
        if name in benchmarks:
            raise InputError(f"Two benchmarks are called {name}, and scores go by that name. Rename {path}.")
        if not path.is_file() or format_of(path, {})[0] not in _FORMATS:
            problem = "is not a file of records" if path.exists() else "does not exist"
            raise InputError(f"The benchmark {path} {problem}. Give a JSON Lines, CSV or Parquet file of questions.")
        if not (drafts := list(_drafts(path, notify))):
            raise InputError(f"The benchmark {path} holds no question. Check the file.")
        benchmarks[name] = _settled(drafts, path)
    return benchmarks


def is_benchmark(source: Source) -> bool:
    """Whether a file's first records are all questions of a benchmark, and none says that it is for training."""
    if source.format not in _FORMATS:
        return False
    count = 0
    try:
        with open_bytes(source.path) as (stream, raw):
            if source.format == "parquet" and stream is raw and not _has_question_column(source.path):
                return False  # without reading a row group, of which there may be thousands
            for row in islice(read_records(source, stream, _QUESTION, None, lambda text: None), _RECORDS_JUDGED):
                if isinstance(row, Broken) or not isinstance(row.value, dict):
                    return False
                _draft(row.line, FieldRecord(row.value))
                if SPLIT_NAMES.get(str(lookup(row.value, "split")).strip().lower()) == "train":
                    return False
                count += 1
    except (InputError, ValueError, TypeError):  # a fault is reported when the file is read as data
        return False
    return count > 0


def question_ids(file: Path) -> set[int]:
    """An id for each question of a file that could be a benchmark. Any other file has none."""
    ids = set()
    if format_of(file, {})[0] in _FORMATS and file.is_file() and file.stat().st_size <= _MAX_BENCHMARK_BYTES:
        with suppress(InputError):
            for draft in _drafts(file, lambda text: None):
                ids.add(id_of("\n".join([*draft.prompt.split(), *sorted(draft.choices)]).encode("utf-8", "replace")))
    return ids


def _has_question_column(path: Path) -> bool:
    import pyarrow.parquet

    return any(field_key(name) in _QUESTION for name in pyarrow.parquet.read_schema(path).names)


def _drafts(path: Path, notify: Callable[[str], None]) -> Iterator[_Draft]:
    unused: dict[str, None] = {}
    source = Source(path, format_of(path, {})[0], "")
    with open_bytes(source.path) as (stream, _):
        for row in read_records(
            source, stream, _QUESTION, None, lambda text: notify(text.replace("pass --encoding", "save it as UTF-8"))
        ):
            try:
                if isinstance(row, Broken):
                    raise ValueError(row.reason)
                record = FieldRecord(row.value if isinstance(row.value, dict) else {})
                yield _draft(row.line, record)
            except (ValueError, TypeError) as error:
                raise InputError(
                    f"{path}:{row.line}: {error}. A record needs `question`, `choices` as a list or as columns A, B "
                    "and so on, and `answer`: an index from 0, a letter or the choice's text."
                ) from None
            unused |= dict.fromkeys(record.unused())
    if unused:
        notify(f"{path.name}: fields that are not used: {', '.join(unused)[:200]}.")


def _draft(line: int, record: FieldRecord) -> _Draft:
    for role, names in (("question", _QUESTION), ("answer", _ANSWER)):
        if not record.present(names):
            raise ValueError(f"there is no {role} among the fields ({', '.join(record.fields)[:200]})")
    if not (question := record.text(record.present(_QUESTION)[0]).strip()):
        raise ValueError("the question is empty")
    passage = "".join(record.text(name).strip() for name in record.present(PASSAGE_FIELDS)[:1])
    choices = [
        (label, text.strip())
        for label, text in choices_of(record, strips_letters=False) or _numbered_choices(record)
        if text.strip()
    ]
    if len(choices) < 2:
        raise ValueError("there are fewer than two choices (a list in a cell needs its commas)")
    prompt, texts = (
        (f"{passage}\n" if passage else "") + f"Question: {question}\nAnswer:",
        tuple(one[1] for one in choices),
    )
    if len((prompt + "".join(texts)).encode()) > _MAX_QUESTION_CHARS:
        raise ValueError(f"the record exceeds the limit of {_MAX_QUESTION_CHARS:,} bytes")
    answer = record.take(record.present(_ANSWER)[0])
    values = [value for name, value in record.fields.items() if field_key(name) in record.used and value is not answer]
    has_numbers = any(
        type(one) in (int, float) for value in values for one in (value if type(value) is list else [value])
    )
    is_an_index = type(answer) in (int, float) and not has_numbers and not choices[0][0].isdecimal()
    return _Draft(line, prompt, texts, _readings(answer, choices), is_an_index)


def _numbered_choices(record: FieldRecord) -> list[tuple[str, str]]:
    """Columns such as choice_a or option1. Their own numbers are their labels."""
    found = [match for name in record.fields if (match := _NUMBERED_CHOICE.fullmatch(field_key(name)))]
    found.sort(key=lambda match: match[2].zfill(2))
    return [(match[2].upper(), as_words(match[0], record.take(match[0]))) for match in found]


def _readings(answer: Any, choices: list[tuple[str, str]]) -> dict[str, int]:
    """The choice that an answer means under each reading that fits it."""
    typed = as_words("the answer", answer).strip()
    labels, texts = [label.upper() for label, _ in choices], [text for _, text in choices]
    readings = {}
    if number := re.fullmatch(r"(\d{1,2})(\.0)?", typed):
        letter = (
            str(int(number[1]) + int(labels[0])) if labels[0].isdecimal() else ascii_uppercase[int(number[1]) :][:1]
        )
        with suppress(ValueError):  # by its letter, since an empty choice keeps its place
            readings["an index"] = labels.index(letter)
    for index, label in enumerate(labels):
        if re.fullmatch(rf"(?i)\(?{re.escape(label)}[.):]?( +{re.escape(texts[index])})?", typed):
            readings["a letter"] = index
        elif label.isdecimal() and typed.upper() == ascii_uppercase[index : index + 1]:
            readings.setdefault("a letter", index)
    alike = [index for index, text in enumerate(texts) if typed.casefold() in _spellings(labels[index], text)]
    if typed in texts or len(alike) == 1:
        readings["a choice's text"] = texts.index(typed) if typed in texts else alike[0]
    if not readings:
        raise ValueError(f"the answer {typed[:60]!r} is none of the {len(choices)} choices")
    return readings


def _spellings(label: str, text: str) -> tuple[str, str]:
    """A choice may begin with its own letter."""
    return text.casefold(), re.sub(rf"(?i)^\(?{re.escape(label)}[.):] +", "", text).casefold()


def _settled(drafts: list[_Draft], path: Path) -> list[Question]:
    """Where an answer has two readings, take the one that fits the whole file."""
    everywhere = set.intersection(*(set(draft.readings) for draft in drafts))
    questions = []
    for draft in drafts:
        kinds = everywhere or set(draft.readings)
        if draft.is_an_index and "an index" in kinds:
            kinds = {"an index"}
        if len(meant := {draft.readings[kind] for kind in kinds}) > 1:
            raise InputError(
                f"{path}:{draft.line}: the answer could be {' or '.join(sorted(kinds))}, and those are different "
                "choices. Write every answer as a letter in brackets, such as (B)."
            )
        questions.append(Question(draft.prompt, draft.choices, meant.pop()))
    return questions


def check_unseen(files: Sequence[str], records: Sequence[Path], model: str) -> None:
    """Raise if too many of a benchmark's questions were trained on, from a file of any name or format."""
    for file in files:
        ids = np.array(sorted(question_ids(Path(file))), np.uint64)
        overlap = Overlap(Sketches(ids, np.zeros(len(ids), np.int64), np.zeros(0, np.uint64)))
        for record in filter(Path.is_file, records):
            overlap.add(read_trained(record))
        if overlap.trained().sum() > MOST_TRAINED * len(ids):
            raise InputError(
                f"{model} was trained on the benchmark {file}, so its score would mean nothing. Use questions that "
                "are not among the --data of a run or its parent."
            )
