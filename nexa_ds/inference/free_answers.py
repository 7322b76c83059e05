"""Score questions without choices: a short greedy reply is right if it holds an accepted answer."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nexa_ds.inference.generator import Generator
from nexa_ds.inference.sampling import Sampling
from nexa_ds.inference.sources import Sources, with_passages
from nexa_ds.ingest.excerpts import Passage
from nexa_ds.ingest.free_questions import FreeQuestion
from nexa_ds.ingest.words import holds
from nexa_ds.tokenizer.chat import without_reasoning

_REPLY = Sampling(max_new_tokens=40)
_SIGNIFICANCE = 0.05


class Reply(NamedTuple):
    """A model's reply to a question, and the passages that it was shown."""

    question: FreeQuestion
    text: str
    passages: list[Passage]

    @property
    def is_right(self) -> bool:
        return any(holds(self.text, answer) for answer in self.question.answers)


class Column(NamedTuple):
    """One model's replies to one benchmark."""

    benchmark: str
    model: str
    has_sources: bool
    replies: list[Reply]

    @property
    def label(self) -> str:
        return f"{self.model} with sources" if self.has_sources else self.model

    def score(self) -> dict[str, Any]:
        """Its fields in `nexa eval --json`."""
        count, suffix = len(self.replies), "_with_sources" if self.has_sources else ""
        accuracy = sum(reply.is_right for reply in self.replies) / count
        error = math.sqrt(accuracy * (1 - accuracy) / (count - 1)) if count > 1 else None
        return {f"accuracy{suffix}": accuracy, "examples": count, f"stderr{suffix}": error}


def ask(generator: Generator, questions: Sequence[FreeQuestion], sources: Sources | None) -> list[Reply]:
    found = [sources.search(question.text) if sources else [] for question in questions]
    prompts = [with_passages(question.text, own) for question, own in zip(questions, found, strict=True)]
    completions = generator.generate(prompts, _REPLY, chat=True, thinks=False)
    texts = (without_reasoning(one.completion).strip() for one in completions)
    return list(map(Reply, questions, texts, found))


def can_be_told_apart(first: Column, second: Column) -> bool:
    """By McNemar's exact test, which looks at the questions that only one of the two gets right."""
    pairs = zip(first.replies, second.replies, strict=True)
    wins = [one.is_right for one, other in pairs if one.is_right != other.is_right]
    fewer = min(wins.count(True), wins.count(False))
    return 2 * sum(math.comb(len(wins), count) for count in range(fewer + 1)) / 2 ** len(wins) < _SIGNIFICANCE
