"""What readers yield and raise."""

from typing import Any, NamedTuple

from nexa_ds.errors import InputError


class Record(NamedTuple):
    """A JSON value, a table's row or a whole text, with the line or row where it starts."""

    line: int
    value: Any


class Broken(NamedTuple):
    """A record that could not be parsed: where it starts, and why."""

    line: int
    reason: str


class _Unusable(InputError):
    """A whole file that holds nothing to learn from, such as a scan. The message is the reason, without its name."""


class _Unclear(InputError):
    """A fault of the options, such as the choice of fields, which `--skip-broken` does not pass over."""
