"""What readers yield."""

from typing import Any, NamedTuple


class Record(NamedTuple):
    """A JSON value, a table's row or a whole text, with the line or row where it starts."""

    line: int
    value: Any


class Broken(NamedTuple):
    """A record that could not be parsed: where it starts, and why."""

    line: int
    reason: str
