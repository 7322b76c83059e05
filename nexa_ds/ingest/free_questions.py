"""Questions without choices, which a model answers in its own words."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from nexa_ds.errors import InputError
from nexa_ds.ingest.choices import as_list
from nexa_ds.ingest.records import FieldRecord, as_words
from nexa_ds.ingest.words import words_of


class FreeQuestion(NamedTuple):
    """A question and its accepted answers. Where they come from is shown to the user, and never to the model."""

    line: int
    text: str
    answers: tuple[str, ...]
    paper: str = ""
    quotation: str = ""


def free_question(line: int, record: FieldRecord, text: str, answer_field: str) -> FreeQuestion:
    """The answer is a text, a number, a list of those, or SQuAD's object with such a list."""
    value = as_list(record.take(answer_field))
    listed = value.get("text", value) if isinstance(value, dict) else value
    answers = [
        as_words(answer_field, one.get("text", one) if isinstance(one, dict) else one).strip()
        for one in (listed if isinstance(listed, list) else [listed])
        if not (isinstance(one, float) and math.isnan(one))  # how pandas writes an empty cell
    ]
    paper, quotation = (record.text(name) if record.filled([name]) else "" for name in ("paper", "quotation"))
    return FreeQuestion(line, text, tuple(dict.fromkeys(filter(words_of, answers))), paper, quotation)


def answerable(questions: Sequence[FreeQuestion], path: Path, notify: Callable[[str], None]) -> list[FreeQuestion]:
    """Those that have an answer. Raises if the answers only point at choices, which then were not found."""
    kept = [question for question in questions if question.answers]
    if not kept:
        raise InputError(f"The benchmark {path} holds no question with an answer. Check the file.")
    if all(re.fullmatch(r"[A-Ha-h0-4]", answer) for question in kept for answer in question.answers):
        raise InputError(
            f"{path}:{kept[0].line}: the answers are letters or indices, such as {kept[0].answers[0]}, but there are "
            "fewer than two choices. Name their fields with --choices-field, or write the answers out."
        )
    if others := [question.line for question in questions if not question.answers]:
        notify(f"{path.name}: left out {len(others):,} question(s) with no answer. The first is on line {others[0]}.")
    if joined := [question.line for question in kept if re.search("[;|]", question.answers[0])]:
        notify(
            f"{path.name}: {len(joined):,} answer(s) hold ; or |, first on line {joined[0]}. A reply needs all their "
            'words. If either part is right, write a list: ["one", "other"].'
        )
    return kept
