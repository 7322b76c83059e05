"""Look up a record's fields, whatever their case and spacing."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

PASSAGE_FIELDS = ("context", "contexts", "passage", "passages")
NOTHING: tuple[Any, ...] = (None, "", [], {})
_MISSING = object()
_TRUE = ("true", "1", "1.0", "yes", "good", "correct", "desirable")
_FALSE = ("false", "0", "0.0", "no", "bad", "incorrect", "wrong", "undesirable")


class UnclearFields(ValueError):
    """The record does not say where its text or label is."""


@lru_cache(maxsize=4096)
def field_key(name: str) -> str:
    """Normalise a field name, so that case and separators do not matter."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


class FieldRecord:
    """A record's fields, and which of them have been used."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields, self._keys, self.used = fields, set(map(field_key, fields)), set[str]()

    def present(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self._keys or ("." in name and self._has_path(name))]

    def _has_path(self, path: str) -> bool:
        return path.partition(".")[0] in self._keys and lookup(self.fields, path) is not _MISSING

    def filled(self, names: Sequence[str]) -> list[str]:
        return [name for name in self.present(names) if lookup(self.fields, name) not in NOTHING]

    def unread(self, names: Sequence[str]) -> list[str]:
        return [name for name in self.present(names) if name not in self.used]

    def one_of(self, usual: Sequence[str], otherwise: Sequence[str], role: str) -> str:
        names = self.present(usual) or self.present(otherwise)[:1]
        if not names:
            flags = "--text-field, or --prompt-field and --response-field"
            raise unclear_field(self.fields, "no field is known to hold text", flags)
        if len(names) > 1:
            raise unclear_field(self.fields, f"the {role} could be {' or '.join(names)}", f"--{role}-field")
        return names[0]

    def take(self, name: str, flag: str = "") -> Any:
        if (value := lookup(self.fields, name)) is _MISSING:
            raise unclear_field(self.fields, f"there is no field {name!r}", flag)
        self.used.update((field_key(name), field_key(name.partition(".")[0])))
        return value

    def text(self, name: str) -> str:
        """A passage's text, which may be a list, or stand within an object as PubMedQA's does."""
        value = lookup(self.fields, name)
        if isinstance(value, dict) and (inner := FieldRecord(value).present((*PASSAGE_FIELDS, "text"))):
            value = lookup(value, inner[0])
        if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
            value = [part["text"] for part in value]
        self.used.add(name)
        return as_words(name, value)

    def unused(self) -> list[str]:
        return [
            name for name, value in self.fields.items() if field_key(name) not in self.used and value not in NOTHING
        ]


def lookup(value: Any, path: str) -> Any:
    if isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, dict):
        return _MISSING
    if path in value:
        return value[path]
    head, _, rest = path.partition(".")
    for name, inner in value.items():
        if field_key(name) == field_key(path):
            return inner
        if rest and field_key(name) == field_key(head):
            return lookup(inner, rest)
    return _MISSING


def as_text(name: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        return "\n\n".join(value)
    raise ValueError(f"{name} holds {type(value).__name__}, not text")


def as_words(name: str, value: Any) -> str:
    return str(value) if isinstance(value, int | float) else as_text(name, value)


def as_truth(value: Any) -> bool | None:
    """True or false, however a file spells it, or None for any other value."""
    word = str(value).strip().lower()
    return word in _TRUE if word in (*_TRUE, *_FALSE) else None


def _paths(record: dict[str, Any]) -> list[str]:
    return [
        path
        for name, value in record.items()
        for path in ([f"{name}.{inner}" for inner in _paths(value)] if isinstance(value, dict) else [name])
    ]


def unclear_field(record: dict[str, Any], problem: str, flag: str) -> UnclearFields:
    listed = ", ".join(path[:40] for path in _paths(record)[:40])
    return UnclearFields(f"{problem}. The fields are: {listed}. Choose with {flag}")
