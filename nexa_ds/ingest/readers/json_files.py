"""JSON Lines, JSON arrays and pretty-printed objects, told apart by content and read as streams.

ijson gives no line numbers, and refuses the NaNs, raw tabs and trailing commas that real files hold.
"""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from nexa_ds.errors import InputError
from nexa_ds.ingest.records import field_key
from nexa_ds.ingest.source import SPLIT_NAMES
from nexa_ds.ingest.streams import MAX_RECORD_CHARS, Broken, Record, too_large

MAX_NESTING = 100
_TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"
_DECODER = json.JSONDecoder(strict=False)
_BETWEEN = re.compile(r"[\s,]*")


def read_json(lines: Iterator[str], path: Path) -> Iterator[Record | Broken]:
    """Yield a file's records, each with its line number."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line and not line.isspace())
    first = next(numbered, None)
    if first is None:
        return
    start = first[1].strip()
    if start.startswith("[") or start.endswith(("{", "[")) or (start.startswith("{") and start.endswith(",")):
        yield from _read_values(chain([first[1]], lines), path, first[0])
        return
    for number, line in chain([first], numbered):
        if len(line) > MAX_RECORD_CHARS:
            raise too_large(path, number)
        try:
            yield _checked(number, _DECODER.decode(line))
        except RecursionError:
            yield Broken(number, _TOO_DEEP)
        except ValueError as error:
            yield Broken(number, f"not valid JSON ({re.sub(r'line . | .char.*', '', str(error))})")


def unwrapped(records: Iterator[Record | Broken], wanted: Collection[str]) -> Iterator[Record | Broken]:
    """Open each object that only holds records: keyed by id, or as the list in {"data": [...]}."""
    heads = {name.partition(".")[0] for name in wanted} | {"messages", "conversations"}
    for record in records:
        inner: list[Any] = []
        if (
            isinstance(record, Record)
            and isinstance(record.value, dict)
            and heads.isdisjoint(map(field_key, record.value))
        ):
            values = list(record.value.values())
            lists = [value for value in values if isinstance(value, list)]
            inner = lists[0] if len(lists) == 1 else values
            if len(lists) > 1 and all(name.lower() in SPLIT_NAMES for name in record.value):
                splits = ((name, one) for name, own in record.value.items() for one in own)
                inner = [
                    one | {"split": name} if isinstance(one, dict) else {"text": one, "split": name}
                    for name, one in splits
                ]
            if not (inner and all(isinstance(value, dict) for value in inner) and inner[0].keys() & inner[-1].keys()):
                inner = []
        yield from (Record(record.line, value) for value in inner) if inner else [record]


def _read_values(lines: Iterator[str], path: Path, line: int) -> Iterator[Record | Broken]:
    """Yield top-level objects, or the items of top-level arrays. A syntax error raises, as no later record is sure."""
    text, at, in_array = "", 0, False

    def read_more() -> bool:
        nonlocal text, at
        parts, wanted = [text[at:]], max(2**16, len(text) - at)
        while wanted > 0 and (more := next(lines, None)) is not None:
            parts.append(more)
            wanted -= len(more)
        if len(parts) > 1:
            text, at = "".join(parts), 0
        return len(parts) > 1

    while True:
        gap = _BETWEEN.match(text, at)
        assert gap
        line, at = line + gap.group().count("\n"), gap.end()
        if at == len(text):
            if read_more():
                continue
            if in_array:
                raise InputError(f"{path}:{line}: the JSON array never closes. The file may be cut off.")
            return
        if text[at] == "[]"[in_array]:
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = _DECODER.raw_decode(text, at)
        except RecursionError:
            raise InputError(f"{path}:{line}: a record is {_TOO_DEEP}. Flatten or remove it.") from None
        except json.JSONDecodeError as error:
            cut_off = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
            if cut_off and len(text) - at > MAX_RECORD_CHARS:
                raise too_large(path, line) from None
            if cut_off and read_more():
                continue
            line += text.count("\n", at, error.pos)
            raise InputError(f"{path}:{line}: not valid JSON ({error.msg}). Repair the file there.") from None
        if end - at > MAX_RECORD_CHARS:
            raise too_large(path, line)
        yield _checked(line, value)
        line, at = line + text.count("\n", at, end), end


def _checked(line: int, value: Any) -> Record | Broken:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        if not containers:
            return Record(line, value)
        level = list(chain.from_iterable(containers))
    return Broken(line, _TOO_DEEP)
