"""Read a benchmark, which is a file of questions with or without choices, and keep it out of training."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from nexa_ds.corpus.sketches import MOST_TRAINED, Overlap, Sketches, id_of
from nexa_ds.corpus.trained import read_trained
from nexa_ds.errors import InputError
from nexa_ds.ingest.answers import Answer, AnswerKey, read_answer
from nexa_ds.ingest.choices import QUESTION_FIELDS, USUAL_FIELDS, Choice, QuestionFields, find_question, unlettered
from nexa_ds.ingest.free_questions import FreeQuestion, answerable, free_question
from nexa_ds.ingest.readers.formats import read_records
from nexa_ds.ingest.records import FieldRecord, field_key, lookup
from nexa_ds.ingest.source import COMPRESSIONS, SPLIT_NAMES, Source, format_of
from nexa_ds.ingest.streams import Broken, open_bytes

_FORMATS = ("json", "table", "parquet", "arrow", "workbook")
_MAX_QUESTION_CHARS = 2**20
_MAX_BENCHMARK_BYTES = 2**26
_RECORDS_JUDGED = 200
_NOT_ONE_ANSWER = re.compile(r"|-1|[A-H]([ ,;]*[A-H])+\W*|\d(, \d)+")  # -1 stands for an answer that is withheld
_REMEDY = (
    "A record needs `question` and `answer`. With `choices`, as a list or as columns A, B and so on, the answer is an "
    "index, a letter or the choice's text. Name other fields with --question-field, --choices-field, --answer-field or "
    "--distractor-field."
)


class Question(NamedTuple):
    """A question in the form that the model reads, its choices, and the index of the right one."""

    prompt: str
    choices: tuple[str, ...]
    answer: int


class _Draft(NamedTuple):
    """A question whose answer may have several readings, or none if it has not exactly one right choice."""

    line: int
    prompt: str
    choices: list[Choice]
    answer: Answer


class Benchmarks(NamedTuple):
    """Each file's questions, under its name without the suffix."""

    with_choices: dict[str, list[Question]]
    free: dict[str, list[FreeQuestion]]


def read_benchmarks(
    files: Sequence[str], notify: Callable[[str], None], named: QuestionFields = USUAL_FIELDS
) -> Benchmarks:
    benchmarks = Benchmarks({}, {})
    for path in dict.fromkeys(map(Path, files)):
        name = (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).stem
        if name in benchmarks.with_choices or name in benchmarks.free:
            raise InputError(f"Two benchmarks are called {name}, and scores go by that name. Rename {path}.")
        if not path.is_file() or format_of(path, {})[0] not in _FORMATS:
            problem = "is not a file of records" if path.exists() else "does not exist"
            raise InputError(f"The benchmark {path} {problem}. Give a JSON Lines, CSV or Parquet file of questions.")
        source = Source(path, format_of(path, {})[0], "")
        read = list(_drafts(source, named, notify))
        drafts, free = (
            [one for one in read if isinstance(one, _Draft)],
            [one for one in read if isinstance(one, FreeQuestion)],
        )
        if drafts and free:
            raise InputError(
                f"{path}:{free[0].line}: there are fewer than two choices, where line {drafts[0].line} has some. "
                "Repair it, or put the questions without choices into a file of their own."
            )
        if free:
            benchmarks.free[name] = answerable(free, path, notify)
        else:
            benchmarks.with_choices[name] = _settled(drafts, source, named, notify)
    return benchmarks


def is_benchmark(source: Source) -> bool:
    """Whether a file's first records are all multiple-choice questions, and none says that it is for training."""
    if source.format not in _FORMATS:
        return False
    count = 0
    try:
        with open_bytes(source.path) as (stream, raw):
            if source.format == "parquet" and stream is raw and not _has_question_column(stream):
                return False  # without reading a row group, of which there may be thousands
            for row in islice(read_records(source, stream, QUESTION_FIELDS, None, lambda text: None), _RECORDS_JUDGED):
                if isinstance(row, Broken) or not isinstance(row.value, dict):
                    return False
                if isinstance(_draft(row.line, FieldRecord(row.value), USUAL_FIELDS), FreeQuestion):
                    return False  # as much data for fine-tuning is
                if SPLIT_NAMES.get(str(lookup(row.value, "split")).strip().lower()) == "train":
                    return False
                count += 1
    except (InputError, ValueError, TypeError):  # a fault is reported when the file is read as data
        return False
    return count > 0


def question_ids(file: Path, named: QuestionFields = USUAL_FIELDS) -> set[int]:
    """An id for each question of a file that could be a benchmark. Any other file has none."""
    ids = set()
    source = Source(file, format_of(file, {})[0], "")
    if source.format in _FORMATS and file.is_file() and file.stat().st_size <= _MAX_BENCHMARK_BYTES:
        with suppress(InputError):
            for draft in _drafts(source, named, lambda text: None):
                if isinstance(draft, FreeQuestion):
                    words = draft.text.split()
                else:
                    words = [*draft.prompt.split(), *sorted(choice.text for choice in draft.choices)]
                ids.add(id_of("\n".join(words).encode("utf-8", "replace")))
    return ids


def _has_question_column(stream: IO[bytes]) -> bool:
    import pyarrow.parquet

    return any(field_key(name) in QUESTION_FIELDS for name in pyarrow.parquet.read_schema(stream).names)


def _drafts(source: Source, named: QuestionFields, notify: Callable[[str], None]) -> Iterator[_Draft | FreeQuestion]:
    unused: dict[str, None] = {}
    path, wanted = source.path, {*QUESTION_FIELDS, "answer", "answers", *map(field_key, named.names)}
    with open_bytes(path) as (stream, _):
        rows = read_records(
            source, stream, wanted, None, lambda text: notify(text.replace("pass --encoding", "save it as UTF-8"))
        )
        first = list(islice(rows, 1))
        named = named.for_file(path, [row.value for row in first if not isinstance(row, Broken)], notify)
        for row in chain(first, rows):
            try:
                if isinstance(row, Broken):
                    raise ValueError(row.reason)
                record = FieldRecord(row.value if isinstance(row.value, dict) else {})
                yield _draft(row.line, record, named)
            except (ValueError, TypeError) as error:
                raise InputError(f"{path}:{row.line}: {error}. {_REMEDY}") from None
            unused |= dict.fromkeys(record.unused())
    if unused:
        notify(f"{path.name}: fields that are not used: {', '.join(unused)[:200]}.")


def _draft(line: int, record: FieldRecord, named: QuestionFields) -> _Draft | FreeQuestion:
    layout = find_question(record, named)
    if not (layout.choices or layout.answer) and record.present(["answers"]):
        layout = layout._replace(answer="answers")
    for role, name in (("question", layout.question), ("answer", layout.answer)):
        if not name:
            raise ValueError(f"there is no {role} among the fields ({', '.join(record.fields)[:200]})")
        record.take(name, f"--{role}-field")
    if not (question := record.text(layout.question).strip()):
        raise ValueError("the question is empty")
    if len(layout.choices) == 1:
        fields = ", ".join(record.fields)[:200]
        raise ValueError(f"there are fewer than two choices in the fields {fields} (a list in a cell needs its commas)")
    passage = record.text(layout.passage).strip() if layout.passage not in ("", layout.question) else ""
    prompt = (f"{passage}\n" if passage else "") + f"Question: {question}\nAnswer:"
    if len((prompt + "".join(choice.text for choice in layout.choices)).encode()) > _MAX_QUESTION_CHARS:
        raise ValueError(f"the record exceeds the limit of {_MAX_QUESTION_CHARS:,} bytes")
    if not layout.choices:
        return free_question(line, record, f"{passage}\n\n{question}".lstrip(), layout.answer)
    answer = read_answer(record, layout, layout.answer)
    if not answer.readings and not _NOT_ONE_ANSWER.fullmatch(answer.text):
        raise ValueError(f"the answer {answer.text[:60]!r} is none of the {len(layout.choices)} choices")
    return _Draft(line, prompt, layout.choices, answer)


def _settled(
    drafts: list[_Draft], source: Source, named: QuestionFields, notify: Callable[[str], None]
) -> list[Question]:
    """The questions that have one right choice, under the reading of the answers that fits the whole file."""
    if not (scored := [draft for draft in drafts if draft.answer.readings]):
        problem = "no question with one right answer, as in a test split without its key" if drafts else "no question"
        raise InputError(f"The benchmark {source.path} holds {problem}. Check the file.")
    if others := [draft.line for draft in drafts if not draft.answer.readings]:
        notify(
            f"{source.path.name}: left out {len(others):,} of {len(drafts):,} questions, which have several right "
            f"answers or none. The first is on line {others[0]}."
        )
    key = AnswerKey(source, named.answers_from, lambda: ((draft.line, draft.answer) for draft in scored), notify)
    questions = []
    for draft in scored:
        try:
            questions.append(Question(draft.prompt, tuple(unlettered(draft.choices)), key.meant(draft.answer)[0]))
        except ValueError as error:
            raise InputError(f"{source.path}:{draft.line}: {error}. Repair it, or check --answers-from.") from None
    return questions


def check_unseen(
    files: Sequence[str], records: Sequence[Path], model: str, named: QuestionFields = USUAL_FIELDS
) -> None:
    """Raise if too many of a benchmark's questions were trained on, from a file of any name or format."""
    for file in files:
        ids = np.array(sorted(question_ids(Path(file), named)), np.uint64)
        overlap = Overlap(Sketches(ids, np.zeros(len(ids), np.int64), np.zeros(0, np.uint64)))
        for record in filter(Path.is_file, records):
            overlap.add(read_trained(record))
        if overlap.trained().sum() > MOST_TRAINED * len(ids):
            raise InputError(
                f"{model} was trained on the benchmark {file}, so its score would mean nothing. Use questions that "
                "are not among the --data of a run or its parent."
            )
