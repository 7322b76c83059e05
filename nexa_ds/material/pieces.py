"""Arrange facts, questions and rewrites as the records that a run trains on."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from nexa_ds.config.nexa_section import UNLABELLED
from nexa_ds.inference.sources import Sources, with_closest, with_passages
from nexa_ds.ingest.excerpts import Passage
from nexa_ds.ingest.words import words_of
from nexa_ds.keys import key64
from nexa_ds.material.facts import Fact, cue_for, facts_of
from nexa_ds.material.prompts import Asked

Record = dict[str, Any]
_CUES, _QUESTION_COPIES = 11, 2  # for each fact, and of each written question
_TURNS = 3  # they share the template's opening, which costs as much as a turn
_TURNS_WITH_SOURCES = 2
_GENERAL_TURNS, _GENERAL_WORDS = 2, 10  # what matters there is how a reply begins
_EXAM, _CHECKS = (3, 1000), (4, 200)  # one question in so many is held out, up to so many


class Questions(NamedTuple):
    exam: list[Asked]
    checks: list[Asked]
    trained: list[Asked]


class _Turn(NamedTuple):
    fact: Fact
    prompt: str
    reply: str


def hold_out(first: Sequence[Asked], later: Sequence[Asked], unanswered: Sequence[Asked]) -> Questions:
    """Only the `first` round's questions are held out, so that more material leaves the exam as it is.

    Two questions with one source and one answer are the same question, and stay on one side. An `unanswered` one
    could be any question on its fact, so it is trained on only if none of those is held out.
    """

    def point(asked: Asked) -> int:
        return key64(asked.fact.text, words_of(asked.answer))

    def wording(asked: Asked) -> int:
        return key64(words_of(asked.question))

    def apart(questions: Sequence[Asked], held: Sequence[Asked]) -> list[Asked]:
        taken = {key(asked) for asked in held for key in (point, wording)}
        return list({wording(one): one for one in questions if not {point(one), wording(one)} & taken}.values())

    held: list[list[Asked]] = []
    for share, most in (_EXAM, _CHECKS):
        left = sorted({point(one): one for one in apart(first, sum(held, []))}.values(), key=point)
        held.append(left[: min(most, -(-len(left) // share))])
    trained, examined = apart([*first, *later], sum(held, [])), {one.fact.text for one in sum(held, [])}
    known = {wording(one) for one in sum(held, trained)}
    others = {wording(one): one for one in unanswered if one.fact.text not in examined and wording(one) not in known}
    return Questions(held[0], held[1], [*trained, *others.values()])


def material(
    facts: Sequence[Fact], questions: Sequence[Asked], rewrites: Sequence[tuple[Passage, str]], times: int
) -> list[Record]:
    """In an order that mixes them, since a run reads neighbours together."""
    asked = [_Turn(one.fact, one.question, one.fact.reply) for one in questions]
    cues = [_Turn(fact, cue_for(fact, number), fact.reply) for fact in facts for number in range(_CUES * times)]
    records = [
        *_conversations("questions", [*cues, *asked * _QUESTION_COPIES], _TURNS),
        *_with_sources(facts, questions, times),
        *(_record("rewrite", [passage], text=text) for passage, text in rewrites),
    ]
    return sorted(records, key=key64)


def _with_sources(facts: Sequence[Fact], questions: Sequence[Asked], times: int) -> Iterator[Record]:
    """Prompts as under --sources, so that the model also learns to read. The reply is a whole sentence.

    Each sentence is asked for once. Passages are long, so a few prompts show them, and the rest one sentence.
    """
    prompts = {fact.sentence: (fact, cue_for(fact, -1)) for fact in facts}
    prompts |= {one.fact.sentence: (one.fact, one.question) for one in questions}
    turns: dict[Passage, list[_Turn]] = {}
    for sentence, (fact, prompt) in sorted(prompts.items(), key=lambda item: key64(item[0])):
        turns.setdefault(fact.passage, []).append(_Turn(fact, prompt, sentence))
    index, short = Sources(list(turns)), []
    for passage, own in turns.items():
        for first in own[:times]:
            found = index.search(first.prompt)
            prompt = with_passages(first.prompt, found if passage in found else [*found[:1], passage])
            yield _conversation("reading", [first._replace(prompt=prompt)])
        short += [turn._replace(prompt=with_closest(turn.prompt, passage)) for turn in own[times:]]
    yield from _conversations("reading", short, _TURNS_WITH_SOURCES)


def general_text(paragraphs: Sequence[str], chats: Mapping[str, str]) -> list[Record]:
    """Text on other subjects, in the same forms as the material. On it, experts learn to change nothing."""
    passages = [Passage("", "", "", UNLABELLED, text) for text in paragraphs]
    facts = [fact for passage in passages for fact in sorted(facts_of(passage), key=key64)[:_GENERAL_TURNS]]
    cues = [_Turn(fact, cue_for(fact, 0), " ".join(fact.text.split()[:_GENERAL_WORDS])) for fact in facts]
    nothing = Fact(Passage("", "", "", UNLABELLED, ""), "", "", "")
    records = [
        *(_record("text", [passage], text=passage.text) for passage in passages),
        *_conversations("questions", cues, _GENERAL_TURNS),
        *(_conversation("chat", [_Turn(nothing, *chat)]) for chat in chats.items()),
    ]
    return sorted(records, key=key64)


def _conversations(kind: str, turns: Sequence[_Turn], length: int) -> Iterator[Record]:
    """The turns of one conversation are on unrelated facts of one domain, so that none gives another away."""
    mixed = sorted(enumerate(turns), key=lambda one: (one[1].fact.passage.domain, key64(one[0], one[1].prompt)))
    for _, group in groupby((turn for _, turn in mixed), lambda turn: turn.fact.passage.domain):
        own = list(group)
        yield from (_conversation(kind, own[first : first + length]) for first in range(0, len(own), length))


def _conversation(kind: str, turns: Sequence[_Turn]) -> Record:
    messages = [
        {"role": role, "content": text}
        for turn in turns
        for role, text in (("user", turn.prompt), ("assistant", turn.reply))
    ]
    return _record(kind, [turn.fact.passage for turn in turns], messages=messages)


def _record(kind: str, passages: Sequence[Passage], **content: Any) -> Record:
    """With a split, no part of it is held out for validation."""
    sources = [passage.id for passage in passages if passage.id]
    return {**content, "kind": kind, "sources": sources, "domain": passages[0].domain, "split": "train"}
