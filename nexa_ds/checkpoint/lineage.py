"""A model's lineage: the stages of training that led to it, oldest first, over all the runs of a project.

A stage begins with a run, a branch or an accepted change. It holds names and no paths, since exports carry it.
"""

import ast
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Required

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

_CHANGE = re.compile(r"([^:]+): was (.*), is (.*)", re.DOTALL)


class Stage(TypedDict, total=False):
    """It is stored as JSON, also in an export's config.json. A model that Nexa did not train has no figures."""

    kind: Required[str]  # open, unrecorded, pretrain, init, branch, change or merge
    run: Required[str]
    on_hub: bool
    first_step: int
    last_step: int
    tokens_before: int
    tokens: int
    data: list[str]
    corpus_fingerprint: str
    mixtures: list[tuple[int, dict[str, float]]]  # each one's first step, and its shares by domain
    optimizer: str
    lr: float
    changes: list[str]  # each as `Change` prints it
    rollbacks: int
    lowered_lr: float | None
    parent_weights: str


class Change(NamedTuple):
    """A setting that takes the value `new`, from `first_step` if that is known. A key without a value has "unset"."""

    key: str
    old: Any
    new: Any
    first_step: int = 0

    def __str__(self) -> str:
        return f"{self.key}: changed" if self.old == self.new else f"{self.key}: was {self.old}, is {self.new}"


def outside_run(name: str) -> Stage:
    return Stage(kind="unrecorded", run=name)


def last_stages(lineage: Sequence[Stage], kinds: Sequence[str]) -> list[Stage]:
    """The stages at the end of `lineage` that are all of these kinds, oldest first."""
    first = len(lineage)
    while first and lineage[first - 1]["kind"] in kinds:
        first -= 1
    return list(lineage[first:])


def changes_in(stages: Iterable[Stage]) -> list[Change]:
    """The settings that these stages changed, in order."""
    return [
        Change(found[1], _value(found[2]), _value(found[3]), stage["first_step"])
        for stage in stages
        for text in stage.get("changes", ())
        if (found := _CHANGE.fullmatch(text))
    ]


def _value(text: str) -> Any:
    """A lineage holds values as Python prints them, and so text without quotes."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
