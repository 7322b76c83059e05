"""Describe a user's reader, so that a corpus made with an earlier version of it is not taken for the same one."""

import inspect
import re
from functools import partial
from pathlib import PurePath
from types import CodeType
from typing import Any

_DEPTH = 6


def _describe_code(thing: Any, depth: int = _DEPTH) -> str:
    """Describe a function by its code, with the values and the helpers from its own module that it refers to."""

    def all_of(parts: Any) -> list[str]:
        return [_describe_code(part, depth - 1) for part in parts] if depth else []

    if thing is None or isinstance(thing, str | bytes | int | float | PurePath | re.Pattern):
        return repr(thing)
    if isinstance(thing, list | tuple | dict | set | frozenset):
        parts = all_of(thing.items() if isinstance(thing, dict) else thing)
        return str(sorted(parts) if isinstance(thing, set | frozenset) else parts)
    if isinstance(thing, CodeType):
        return str([thing.co_code.hex(), thing.co_names, all_of(thing.co_consts)])
    if isinstance(thing, partial):
        return str(all_of([thing.func, thing.args, thing.keywords]))
    if inspect.ismethod(thing):
        return str(all_of([thing.__func__, getattr(thing.__self__, "__dict__", None)]))
    if inspect.isfunction(thing):
        found = inspect.getclosurevars(thing)
        own = [one for one in found.globals.values() if getattr(one, "__module__", None) in (None, thing.__module__)]
        return str(all_of([thing.__code__, thing.__defaults__, thing.__kwdefaults__, found.nonlocals, own]))
    if callable(thing) and inspect.ismethod(thing.__call__):
        return _describe_code(thing.__call__, depth)
    return type(thing).__name__
