"""The interface that a task implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any


@dataclass(frozen=True)
class Example:
    """A prompt and its target response.

    Examples with the same `group`, such as a protein chain, stay on one side of the train/test split. `facts` holds
    extra data for the scorer.
    """

    prompt: str
    response: str
    reasoning: str = ""
    group: str = ""
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Score:
    """Each metric for the model and for a naive baseline. `curves` are plotted: {title: {label: values}}."""

    model: dict[str, float]
    baseline: dict[str, float]
    baseline_name: str
    curves: dict[str, dict[str, list[float]]] = field(default_factory=dict)


class Task(ABC):
    """A benchmark that generates its own examples and scores a model's answers. Subclass it to add one."""

    max_new_tokens = 64
    default_count: int | None = 20_000

    @abstractmethod
    def examples(self, random: Random, source: Path | None) -> Iterator[Example]:
        """Yield examples, possibly without end. `source` is the user's file, for a task that needs one."""

    @abstractmethod
    def score(self, test: Sequence[Example], answers: Sequence[str], train: Sequence[Example]) -> Score:
        """Score `answers`, the model's responses to `test` without their reasoning. `train` is for the baseline."""
