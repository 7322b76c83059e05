"""What readers yield."""

from typing import Any, NamedTuple


class Record(NamedTuple):
    """A JSON value, a table's row or a whole text, with the line or row where it starts."""

    line: int
    value: Any


class Broken(NamedTuple):
    line: int
    reason: str
