"""Find a record's question, choices and answer, in the layouts that are published or by the names that the user gives.

`nexa prepare`, `nexa eval` and `--decontaminate` all read questions with `find_question`.
"""

import json
import re
import unicodedata
from ast import literal_eval
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from nexa_ds.arguments import as_names, check_number
from nexa_ds.errors import InputError
from nexa_ds.ingest.conversations import is_messages
from nexa_ds.ingest.records import NOTHING, PASSAGE_FIELDS, FieldRecord, as_words, field_key, lookup
from nexa_ds.keys import key64

QUESTION_FIELDS = ("question.stem", "question", "question_stem", "prompt", "query")
_ANSWER = (
    *("answer", "answer_index", "answer_idx", "answer_key", "answerkey", "correct_answer", "correct_option"),
    *("cop", "label", "gold", "target"),
)
_CHOICES = ("choices", "options", "question.choices")
# A quoted text, and any space before the next. NumPy writes no commas, and Python would join the two.
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?""")
_CHOICE_COLUMN = re.compile(r"(?:(?:choice|option)_?|op(?=[a-h]$))([a-z]|[01]?\d)")
_DISTRACTOR = re.compile(r"(distractor|incorrect_answer)(s|_?\d)")
_TOO_MANY = "the choices must be a list of up to 26 texts, or an object by letter"


@dataclass(frozen=True)
class QuestionFields:
    """The names that the user chose for a question's fields. Those left unset are detected in each record."""

    question: str | None = None
    choices: tuple[str, ...] = ()  # one field with all of them, or one for each
    answer: str | None = None
    distractors: tuple[str, ...] = ()
    answers_from: int | None = None  # the number that means the first choice

    @property
    def names(self) -> list[str]:
        return [name for name in (self.question, *self.choices, self.answer, *self.distractors) if name]

    def for_file(self, path: Path, first_records: Sequence[Any], notify: Callable[[str], None]) -> "QuestionFields":
        """The names hold for a file that has any of them, since one command may read files of several layouts."""
        records = [FieldRecord(record) for record in first_records if isinstance(record, dict)]
        keys = list(map(field_key, self.names))
        if not keys or any(record.present(keys) for record in records):
            return self
        if any(record.present(QUESTION_FIELDS) for record in records):
            notify(f"{path} has no field {' or '.join(self.names)}, so it is read by the usual names.")
        return QuestionFields(answers_from=self.answers_from)


USUAL_FIELDS = QuestionFields()


def question_fields(
    question: str | None,
    choices: str | Sequence[str] | None,
    answer: str | None,
    distractors: str | Sequence[str] | None,
    answers_from: int | None,
) -> QuestionFields:
    """Check the flags that name a question's fields."""
    if choices and distractors:
        raise InputError("--choices-field and --distractor-field exclude each other. Pass one.")
    check_number("answers_from", answers_from, 0, 1)
    return QuestionFields(question, as_names(choices), answer, as_names(distractors), answers_from)


class Choice(NamedTuple):
    place: int  # from 0. An empty choice is left out, and keeps its place
    label: str
    text: str


class Layout(NamedTuple):
    """The names of a record's question, passage and answer, each "" if there is none; and its choices, if any."""

    question: str
    passage: str
    answer: str
    choices: list[Choice]
    is_shuffled: bool = False  # the choices were made from the answer's text and distractors
    usual_first: int | None = 0  # the number that means the first choice in this layout; None if both 0 and 1 are usual


def find_question(record: FieldRecord, named: QuestionFields) -> Layout:
    """Find the fields, and read the choices. Raises ValueError if those are malformed."""
    question = named.question or _first(record.present(QUESTION_FIELDS))
    passage = _first(record.present((*PASSAGE_FIELDS, "support")))
    answer = named.answer or _first(record.filled(_ANSWER) or record.present(_ANSWER))
    layout = Layout(question, passage, answer, [], usual_first=1 if field_key(answer) == "cop" else 0)
    if is_messages(lookup(record.fields, question)):
        return layout
    if not named.distractors and (choices := _listed_choices(record, named.choices)):
        return layout._replace(choices=choices)
    if not named.distractors and len(columns := _matching(record, _CHOICE_COLUMN)) > 1:
        first = 0 if "0" in columns.values() else 1
        places = {name: int(end) - first if end.isdecimal() else ord(end) - ord("a") for name, end in columns.items()}
        texts = {place: record.take(name) for name, place in places.items()}
        layout = layout._replace(choices=_lettered([texts.get(place) for place in range(max(texts) + 1)]))
        return layout._replace(usual_first=None) if first and "1" in columns.values() else layout
    if question and answer and (distractors := named.distractors or list(_matching(record, _DISTRACTOR))):
        return layout._replace(choices=_shuffled(record, question, answer, distractors), is_shuffled=True)
    return layout


def unlettered(choices: Sequence[Choice], marks: str = ")") -> list[str]:
    """The texts, without the letters that most of them begin with, as in (A) or A). `marks` may follow a letter.

    A full stop is no such mark by default, since A. thaliana and B. subtilis are names.
    """
    texts = [_lettering(label, marks).sub("", text) for _, label, text in choices]
    written = [choice.text for choice in choices]
    lettered = sum(text != own for text, own in zip(texts, written, strict=True))
    return texts if lettered > len(choices) / 2 else written


@lru_cache(maxsize=256)
def _lettering(label: str, marks: str) -> re.Pattern[str]:
    return re.compile(rf"(?i)^(\({re.escape(label)}\)|{re.escape(label)}[{marks}] )\s*(?=\S)")


def as_list(value: Any) -> Any:
    """A list, or an object with one, that is written out in a table's cell becomes that. Any other value stays."""
    if isinstance(value, str) and re.match(r"\s*(\[|\{\s*['\"]text\b)", value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return literal_eval(_STRING.sub(lambda one: one[1] + "," * bool(one[2]), value.strip()))
    return value


def _first(names: Sequence[str]) -> str:
    return names[0] if names else ""


def _matching(record: FieldRecord, pattern: re.Pattern[str]) -> dict[str, str]:
    """The unread fields whose names fit, each with the pattern's first group."""
    matches = (pattern.fullmatch(field_key(name)) for name in record.fields)
    return {match[0]: match[1] for match in matches if match and match[0] not in record.used}


def _listed_choices(record: FieldRecord, named: Sequence[str]) -> list[Choice]:
    """A list, an object by letter, either layout of ARC, or the columns A, B and so on."""
    names = named or record.unread(_CHOICES)[:1]
    if not names:
        letters = list(takewhile(lambda letter: record.unread([letter]), ascii_lowercase))
        names = letters if len(letters) > 1 else []
    values = [record.take(name, "--choices-field") for name in names]
    value = as_list(values[0] or []) if len(values) == 1 else values
    if isinstance(value, str):
        return [Choice(0, "", value)]
    if isinstance(value, list) and value and all(isinstance(one, dict) and "text" in one for one in value):
        labels = [one.get("label") or letter for one, letter in zip(value, ascii_uppercase, strict=False)]
        value = {"label": labels, "text": [one["text"] for one in value]}
    if isinstance(value, dict) and {"label", "text"} <= set(value):
        return _lettered(value["text"], value["label"])
    if isinstance(value, dict):
        return _lettered(list(value.values()), list(value))
    return _lettered(value)


def _lettered(texts: Any, labels: Any = ascii_uppercase) -> list[Choice]:
    if not isinstance(texts, list) or not isinstance(labels, list | str) or len(texts) > len(labels):
        raise ValueError(_TOO_MANY)
    choices = (
        Choice(place, str(labels[place]), as_words("a choice", text).strip()) for place, text in enumerate(texts)
    )
    return [choice for choice in choices if choice.text]


def _shuffled(record: FieldRecord, question: str, answer: str, distractors: Sequence[str]) -> list[Choice]:
    """The order follows from the texts alone, so it is the same in every file and command."""
    values = [record.take(answer, "--answer-field")]
    for name in distractors:
        value = record.take(name, "--distractor-field")
        listed = as_list(value) if len(distractors) == 1 else value
        values += listed if isinstance(listed, list) else [value]
    asked = as_words(question, record.take(question, "--question-field"))
    texts = [as_words("a choice", value).strip() for value in values if value not in NOTHING]
    return _lettered(sorted(filter(None, texts), key=lambda text: key64("choice", _plain(asked), _plain(text))))


def _plain(text: str) -> str:
    """Without what differs between two savings of a file: spaces, line ends and the form of accents."""
    return ascii(unicodedata.normalize("NFC", text).split())
