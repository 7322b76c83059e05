"""Tell which choice an answer means. "2" may be an index from 0 or from 1, a label or a text, so the file decides."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from string import ascii_uppercase
from typing import Any, NamedTuple

from nexa_ds.ingest.choices import Layout, as_list, unlettered
from nexa_ds.ingest.records import FieldRecord, as_words, field_key
from nexa_ds.ingest.source import Source
from nexa_ds.ingest.streams import Unclear

INDEX_FROM = ("an index from 0", "an index from 1")
_LETTER, _TEXT = "a letter", "a choice's text"
_COUNTING_FLAG = "pass --answers-from 0 or --answers-from 1"


class Answer(NamedTuple):
    """An answer as written, and the choice that it means under each reading that fits it."""

    text: str
    readings: dict[str, int]
    is_a_number: bool  # by the file's own types, which a CSV file lacks: a number, among choices that are text
    usual_first: int | None

    @property
    def is_index(self) -> bool:
        return any(kind in self.readings for kind in INDEX_FROM)


def read_answer(record: FieldRecord, layout: Layout, name: str) -> Answer:
    """Read the field `name`. A list of one is that one, and several are joined by commas."""
    value = record.take(name, "--answer-field")
    texts = [choice.text for choice in layout.choices]
    if not (isinstance(value, str) and value.strip() in texts):
        value = as_list(value)
    values = value if isinstance(value, list) else [value]
    text = ", ".join(as_words("the answer", one).strip() for one in values)
    readings = _readings(text, layout)
    if layout.is_shuffled and name == layout.answer:
        readings = {_TEXT: texts.index(text)} if text in texts else {}
    others = [one for key, one in record.fields.items() if field_key(key) in record.used - {field_key(name)}]
    is_a_number = _holds_numbers(values) and not any(map(_holds_numbers, others))
    is_numbered = any(choice.label.isdecimal() for choice in layout.choices)
    return Answer(text, readings, is_a_number and not is_numbered, layout.usual_first)


def _holds_numbers(value: Any) -> bool:
    return any(type(one) in (int, float) for one in (value if isinstance(value, list) else [value]))


def _readings(answer: str, layout: Layout) -> dict[str, int]:
    readings, alike = {}, []
    number = re.fullmatch(r"(\d{1,2})(\.0+)?", answer)
    bare_texts = unlettered(layout.choices, ".):")
    for index, ((place, label, text), bare) in enumerate(zip(layout.choices, bare_texts, strict=True)):
        if number and int(number[1]) - place in (0, 1):
            readings[INDEX_FROM[int(number[1]) - place]] = index
        marked = re.match(rf"(?i)\(?{re.escape(label)}([.):]\s*|\s+|$)", answer)
        if marked and answer[marked.end() :].casefold() in ("", text.casefold(), bare.casefold()):
            readings[_LETTER] = index
        elif label.isdecimal() and answer.upper() == ascii_uppercase[place : place + 1]:
            readings.setdefault(_LETTER, index)
        if answer.casefold() in (text.casefold(), bare.casefold()):
            alike.append(index)
    exact = [index for index in alike if layout.choices[index].text == answer]
    if exact or len(alike) == 1:
        readings[_TEXT] = (exact or alike)[0]
    return readings


class AnswerKey:
    """How one file writes its answers. `answers` gives them all with their lines, and is called at most once."""

    def __init__(
        self,
        source: Source,
        answers_from: int | None,
        answers: Callable[[], Iterable[tuple[int, Answer]]],
        notify: Callable[[str], None],
    ) -> None:
        self._source, self._answers_from, self._answers, self._notify = source, answers_from, answers, notify

    def meant(self, answer: Answer) -> tuple[int, bool]:
        """The choice's index, and whether the answer only counts it. Raises ValueError if it means no choice."""
        if self._answers_from is not None and answer.is_index:
            kinds = set(answer.readings) & {INDEX_FROM[self._answers_from]}
        else:
            kinds = set(answer.readings) & self._kinds
        if answer.is_a_number and INDEX_FROM[0] in kinds:
            kinds &= set(INDEX_FROM)
        if not kinds:
            raise ValueError(f"the answer {answer.text[:60]!r} is none of the choices")
        if len(indices := {answer.readings[kind] for kind in kinds}) > 1:
            raise Unclear(
                f"{self._source.path}: the answer {answer.text[:60]!r} could be {' or '.join(sorted(kinds))}, and "
                "those are different choices. Write every answer as a letter in brackets, such as (B)"
                + (f", or {_COUNTING_FLAG}." if answer.is_index else ".")
            )
        return indices.pop(), kinds <= set(INDEX_FROM)

    @cached_property
    def _kinds(self) -> set[str]:
        """The readings that fit the whole file. A file may mix numbers, letters and texts, but not ways to count."""
        first_lines: dict[frozenset[str], int] = {}
        usual_first: int | None = 0
        for line, answer in self._answers():
            if answer.readings and not (answer.is_index and self._answers_from is not None):
                first_lines.setdefault(frozenset(answer.readings), line)
                usual_first = answer.usual_first
        common = {*INDEX_FROM, _LETTER, _TEXT}.intersection(*first_lines)
        numbers = [kinds for kinds in first_lines if kinds <= set(INDEX_FROM)]
        fitting = set(INDEX_FROM).intersection(common or INDEX_FROM, *numbers)
        if numbers and not fitting:
            from_0, from_1 = (first_lines[frozenset([kind])] for kind in INDEX_FROM)
            raise Unclear(
                f"{self._source.path}: the answer on line {from_0} counts the choices from 0, and that on line "
                f"{from_1} from 1. Write every answer as a letter, or {_COUNTING_FLAG}."
            )
        counting = self._counting(fitting, usual_first)
        if numbers and len(counting) == 1 and fitting != {INDEX_FROM[0]}:
            reason = "as is usual for its layout" if len(fitting) > 1 else "since no other reading fits"
            self._notify(
                f"{self._source.path}: a number is read as {min(counting)}, {reason}. If that is wrong, "
                f"{_COUNTING_FLAG}."
            )
        return (common or {_LETTER, _TEXT}) - set(INDEX_FROM) | counting

    def _counting(self, fitting: set[str], usual_first: int | None) -> set[str]:
        if len(fitting) < 2 or usual_first is None:
            return fitting
        # MedMCQA counts from 1, but from 0 on the Hub, which stores columns.
        return {INDEX_FROM[0 if self._source.format in ("parquet", "arrow") else usual_first]}
