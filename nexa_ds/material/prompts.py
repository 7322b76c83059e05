"""What the writer is asked, and which of its replies the papers support."""

import re
from typing import NamedTuple

from nexa_ds.ingest.excerpts import Passage, sentences_of
from nexa_ds.ingest.words import holds, numbers_in, words_of
from nexa_ds.material.facts import Fact
from nexa_ds.material.writers import Prompt, Written

_QUESTION_TOKENS, _REWRITE_TOKENS = 44, 160
_LONGEST_ANSWER = 8  # words
_LEAST_SHARED = 0.6  # of the longer words in a rewrite's sentence, with its passage
_ASKING = (
    "Write one question that the text answers, without saying 'the text'. The question names its subject. "
    "The answer is a few words copied from the text."
)
# A small writer follows an example more than an instruction, and each example brings out other questions.
_EXAMPLES = (
    (
        "Title: Lake Vostok\nText: It lies under 4 km of ice and was first mapped by radar.",
        "Q: How much ice covers Lake Vostok?\nA: 4 km",
    ),
    (
        "Title: Insulin\nText: The hormone is made by beta cells, which release it when blood sugar rises.",
        "Q: Which cells make insulin?\nA: beta cells",
    ),
)
QUESTIONS_A_FACT = len(_EXAMPLES)
_STYLES = ("in plain words", "as short sentences that each name their subject", "for a textbook", "in another order")
_QUESTION = r"^[\W\d]*Q(?:uestion)?\W*: *(.+\?)"
_POINTS_AT_THE_TEXT = re.compile(r"(?i)\b(the|this|given) (text|passage|sentence|paragraph|title)\b")


class Dropped(Exception):
    """A piece of writing is not used, for this reason."""


class Asked(NamedTuple):
    """A written question, and its short answer, which the fact holds, or else none."""

    fact: Fact
    question: str
    answer: str


def question_prompt(fact: Fact, number: int) -> Prompt:
    given, written = _EXAMPLES[number % len(_EXAMPLES)]
    title = f"Title: {fact.passage.title}\n" if fact.passage.title else ""
    # With no system message, which some templates refuse.
    return Prompt((f"{_ASKING}\n\n{given}", written, f"{title}Text: {fact.text}"), _QUESTION_TOKENS, number)


def checked_question(fact: Fact, written: Written) -> Asked:
    text = written.text.replace("**", "")
    found = re.search(rf"(?im){_QUESTION} *\s*A(?:nswer)?: *(.+)(\n)?", text)
    if written.is_cut and not (found and found[3]):
        raise Dropped("the reply is cut short")
    if not found:
        raise Dropped("the reply is no question with an answer" if text else "the reply is empty")
    question, answer = found[1], found[2].strip().rstrip(".").strip('"“”')
    if not holds(fact.text, answer):
        raise Dropped("the source does not hold the answer")
    if holds(question, answer) or len(answer.split()) > _LONGEST_ANSWER:
        raise Dropped("the answer is long, or stands in the question")
    _check_question(question, fact.passage)
    return Asked(fact, question, answer)


def question_alone(fact: Fact, written: Written) -> Asked:
    """Without the writer's answer, which a run never sees. It learns to reply with the fact."""
    if not (found := re.search(rf"(?im){_QUESTION}", written.text.replace("**", ""))):
        raise Dropped("the reply is no question")
    _check_question(found[1], fact.passage)
    return Asked(fact, found[1], "")


def _check_question(question: str, passage: Passage) -> None:
    _check_numbers(question, passage)
    if _POINTS_AT_THE_TEXT.search(question):
        raise Dropped("the question needs the text in view")


def rewrite_prompt(passage: Passage, number: int) -> Prompt:
    style = _STYLES[number % len(_STYLES)]
    request = f"Rewrite this text {style}. Keep its facts and numbers, and add none.\n\n{passage.text}"
    return Prompt((request,), _REWRITE_TOKENS, number)


def checked_rewrite(passage: Passage, written: Written) -> str:
    """Its whole sentences, without any that are mostly about something else, such as the writer's preamble."""
    known = {word[:5] for word in words_of(f"{passage.title} {passage.text}")}
    kept = []
    for sentence in whole_sentences(written):
        _check_numbers(sentence, passage)
        stems = [word[:5] for word in words_of(sentence) if len(word) > 3]
        if stems and sum(stem in known for stem in stems) >= _LEAST_SHARED * len(stems):
            kept.append(sentence)
    if not kept:
        raise Dropped("the rewrite has little of its source" if written.text else "the reply is empty")
    return " ".join(kept)


def _check_numbers(text: str, passage: Passage) -> None:
    if numbers_in(text) - numbers_in(f"{passage.title} {passage.text}"):
        raise Dropped("the source does not hold a number")


def whole_sentences(written: Written) -> list[str]:
    return sentences_of(written.text)[: -1 if written.is_cut else None]
