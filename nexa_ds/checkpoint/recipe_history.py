"""Read from a lineage which values a run's settings have had, and from which steps."""

import ast
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

_CHANGE = re.compile(r"([^:]+): was (.*), is (.*)", re.DOTALL)


class Change(NamedTuple):
    """A setting that took the value `new` at `first_step`. A key that had no value has "unset"."""

    key: str
    old: Any
    new: Any
    first_step: int


def last_stages(lineage: Sequence[dict[str, Any]], kinds: Sequence[str]) -> list[dict[str, Any]]:
    """The stages at the end of `lineage` that are all of these kinds, oldest first."""
    first = len(lineage)
    while first and lineage[first - 1]["kind"] in kinds:
        first -= 1
    return list(lineage[first:])


def changes_in(stages: Sequence[dict[str, Any]]) -> list[Change]:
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
