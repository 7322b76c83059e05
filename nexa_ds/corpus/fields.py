"""Find which fields of a record hold its text and its domain."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from nexa_ds.config.nexa_section import UNLABELLED, domain_name
from nexa_ds.corpus.chat import Span, _conversation, _Message, render

_TEXT = ("text", "content", "abstract", "body", "document", "article", "raw_content", "full_text")
_SEQUENCE = ("sequence", "seq")
_MESSAGES = ("messages", "conversations")
_PROMPT = ("prompt", "question", "instruction", "problem")
_RESPONSE = ("response", "answer", "completion", "output", "solution")
_REASONING = ("reasoning", "rationale", "chain_of_thought")
_DOMAIN = ("subject", "category", "categories", "meta.pile_set_name", "meta.redpajama_set_name")
_MISSING = object()
RESIDUES = re.compile(r"[A-Za-z*.\-]*")
HELD_OUT = "nexa_test_example"


class Document(NamedTuple):
    """A record's text and domain. `residues` marks a biological sequence, encoded as one token per letter.

    A conversation has its `messages`, and `spans` in Nexa's chat format. `templated` has them in the model's own.
    """

    spans: tuple[Span, ...]
    domain: str
    residues: bool = False
    messages: tuple[_Message, ...] = ()
    templated: tuple[Span, ...] = ()

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)


class UnclearFields(ValueError):
    """The record does not say where its text or label is."""


@lru_cache(maxsize=4096)
def field_key(name: str) -> str:
    """Normalise a field name, so that case and separators do not matter."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


@dataclass(frozen=True)
class Fields:
    """The field names that the user chose. Those left unset are detected in each record."""

    text: Sequence[str] = ()
    domain_field: str | None = None
    domain: str | None = None
    prompt: str | None = None
    response: str | None = None
    reasoning: str | None = None

    def wanted(self) -> set[str]:
        """Return the column names that identify a table's header row."""
        chosen = [name for name in (*self.text, self.prompt, self.response) if name]
        return set(map(field_key, chosen or (*_TEXT, *_SEQUENCE, *_PROMPT, *_RESPONSE)))

    def document(self, record: Any, file_domain: str, residues: bool) -> Document:
        """Convert a record to a document. Raises ValueError, with the reason, if it cannot be used."""
        if isinstance(record, str):
            return Document((Span(record, True),), domain_name(self.domain or file_domain), residues)
        if not isinstance(record, dict):
            raise ValueError(f"a record must be an object or a string, not {type(record).__name__}")
        domain = self._domain(record) or file_domain
        if record.get(HELD_OUT):
            raise UnclearFields("this is a task's test example, which is never trained on. Name train.jsonl alone")
        names = [] if self.prompt or self.response else list(self.text) or _find_text(record)
        if not names:
            return _from_messages(self._exchange(record), domain)
        values = [_required(record, name, "--text-field") for name in names]
        if field_key(names[0]) in _MESSAGES and isinstance(values[0], list):
            return _from_messages(values[0], domain)
        text = "\n\n".join(filter(None, map(_as_text, names, values)))
        if all(field_key(name) in _SEQUENCE for name in names) and RESIDUES.fullmatch(chain := "".join(text.split())):
            return Document((Span(chain.upper(), True),), domain, residues=True)
        return Document((Span(text, True),), domain)

    def _exchange(self, record: dict[str, Any]) -> list[dict[str, str]]:
        texts = []
        for chosen, usual, role in ((self.prompt, _PROMPT, "prompt"), (self.response, _RESPONSE, "response")):
            names = [chosen] if chosen else _present(record, usual)
            if not names:
                raise _unclear(
                    record, "no field is known to hold text", "--text-field, or --prompt-field and --response-field"
                )
            if len(names) > 1:
                raise _unclear(record, f"the {role} could be {' or '.join(names)}", f"--{role}-field")
            value = _required(record, names[0], f"--{role}-field")
            texts.append(str(value) if isinstance(value, int | float) else _as_text(names[0], value))
            if field_key(names[0]) == "instruction" and _present(record, ["input"]):  # Alpaca's layout
                texts[0] += f"\n\n{extra}" if (extra := _lookup(record, "input")) else ""
        names = [self.reasoning] if self.reasoning else _present(record, _REASONING)
        reasoning = _as_text(names[0], _required(record, names[0], "--reasoning-field")) if names else ""
        return [
            {"role": "user", "content": texts[0]},
            {"role": "assistant", "content": texts[1], "reasoning": reasoning},
        ]

    def _domain(self, record: dict[str, Any]) -> str:
        if self.domain:
            return domain_name(self.domain)
        names = [self.domain_field] if self.domain_field else _present(record, ["domain"]) or _present(record, _DOMAIN)
        if not names:
            return ""
        if len(names) > 1:
            raise _unclear(record, f"the domain could be {' or '.join(names)}", "--domain-field or --domain")
        label = _required(record, names[0], "--domain-field")
        if isinstance(label, list):
            label = label[0] if label else None
        if isinstance(label, dict):
            raise _unclear(record, f"{names[0]} holds an object, not a label", "a dotted --domain-field")
        name = domain_name("" if label is None else str(label)) or UNLABELLED
        # arXiv lists a paper's categories in one string, the primary one first.
        return name.split(" ")[0] if field_key(names[0]).endswith("categories") else name


def _from_messages(messages: Sequence[Any], domain: str) -> Document:
    return Document(tuple(render(messages)), domain, messages=tuple(_conversation(messages)))


def _find_text(record: dict[str, Any]) -> list[str]:
    """Return the name of the text field in a list, which is empty for a prompt-response record."""
    if _present(record, ["role"]) and _present(record, ["content"]):
        raise _unclear(record, 'this is one message; wrap each conversation as {"messages": [...]}', "--text-field")
    names, prompts = _present(record, (*_TEXT, *_MESSAGES)), _present(record, _PROMPT)
    exchange = bool(prompts and _present(record, _RESPONSE))
    if len(names) + exchange > 1:
        flags = "--text-field (repeat it to join)" + ", or --prompt-field" * exchange
        raise _unclear(record, f"the text could be {' or '.join(names + prompts[:exchange])}", flags)
    return names or ([] if exchange else _present(record, _SEQUENCE)[:1])


def _lookup(value: Any, path: str) -> Any:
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
            return _lookup(inner, rest)
    return _MISSING


def _present(record: dict[str, Any], names: Sequence[str]) -> list[str]:
    keys = set(map(field_key, record))
    return [name for name in names if name in keys or ("." in name and _lookup(record, name) is not _MISSING)]


def _required(record: dict[str, Any], name: str, flag: str) -> Any:
    value = _lookup(record, name)
    if value is _MISSING:
        raise _unclear(record, f"there is no field {name!r}", flag)
    return value


def _as_text(name: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        return "\n\n".join(value)
    raise ValueError(f"{name} holds {type(value).__name__}, not text")


def _paths(record: dict[str, Any]) -> list[str]:
    return [
        path
        for name, value in record.items()
        for path in ([f"{name}.{inner}" for inner in _paths(value)] if isinstance(value, dict) else [name])
    ]


def _unclear(record: dict[str, Any], problem: str, flag: str) -> UnclearFields:
    listed = ", ".join(path[:40] for path in _paths(record)[:40])
    return UnclearFields(f"{problem}. The fields are: {listed}. Choose with {flag}")
