"""Find which fields of a record hold its text and its domain."""

import json
import re
from ast import literal_eval
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from string import ascii_lowercase
from typing import Any, NamedTuple

from nexa_ds.config.nexa_section import UNLABELLED
from nexa_ds.corpus.chat import Span, _conversation, _Message, _message, render
from nexa_ds.corpus.labels import _SPLITS, _label

_TEXT = ("text", "content", "abstract", "body", "document", "article", "raw_content", "full_text")
_SEQUENCE = ("sequence", "seq")
_MESSAGES = ("messages", "conversations")
_PROMPT = ("prompt", "question", "instruction", "problem")
_RESPONSE = ("response", "answer", "completion", "output", "solution")
_REASONING = ("reasoning", "rationale", "chain_of_thought")
_DOMAIN = ("subject", "category", "categories", "meta.pile_set_name", "meta.redpajama_set_name")
_OTHER_TEXT = ("contents", "conversation", "smiles", "canonical_smiles")  # if none of the above is there
_OTHER_RESPONSE = ("long_answer", "answers", "answerkey", "answer_key")
_PASSAGE = ("context", "contexts", "passage", "passages")
_SYSTEM = ("system", "system_prompt")
_NOTHING: tuple[Any, ...] = (None, "", [], {})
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
    split: str = ""  # train, validation or test, if its data set says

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
    prompt: str | Sequence[str] | None = None
    response: str | None = None
    reasoning: str | None = None

    @property
    def _prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else list(self.prompt or ())

    def wanted(self) -> set[str]:
        """Return the column names that identify a table's header row."""
        chosen = [name for name in (*self.text, *self._prompts, self.response) if name]
        return set(map(field_key, chosen or (*_TEXT, *_OTHER_TEXT, *_SEQUENCE, *_PROMPT, *_RESPONSE)))

    def document(self, record: Any, file_domain: str, residues: bool) -> Document:
        """Convert a record to a document. Raises ValueError, with the reason, if it cannot be used."""
        return self._read(record, file_domain, residues)[0]

    def _read(self, record: Any, file_domain: str, residues: bool) -> tuple[Document, list[str]]:
        """As `document`, and the names of the fields that hold something and are not used."""
        if isinstance(record, str):
            return Document((Span(record, True),), _label(self.domain or file_domain), residues), []
        if not isinstance(record, dict):
            raise ValueError(f"a record must be an object or a string, not {type(record).__name__}")
        if record.get(HELD_OUT):
            raise UnclearFields("this is a task's test example, which is never trained on. Name train.jsonl alone")
        fields = _Record(record)
        document = self._content(fields, self._domain(fields) or file_domain)
        if fields.present(["split"]) and (split := _SPLITS.get(str(_lookup(record, "split")).strip().lower())):
            document = document._replace(split=split)
            fields.used.add("split")
        return document, fields.unused()

    def _content(self, record: "_Record", domain: str) -> Document:
        names = [] if self.prompt or self.response else list(self.text) or _find_text(record)
        if not names:
            prompt, reply = self._exchange(record)
            given = sum(_message(turn)["role"] == "assistant" for turn in prompt)
            earlier = _earlier_turns(record, prompt)
            return _from_messages(
                [*earlier, *prompt, *reply],
                domain,
                given and given + sum(_message(turn)["role"] == "assistant" for turn in earlier),
            )
        values = [record.take(name, "--text-field") for name in names]
        if _is_messages(values[0]) or (field_key(names[0]) in _MESSAGES and isinstance(values[0], list)):
            return _from_messages([*_earlier_turns(record, values[0]), *values[0]], domain)
        text = "\n\n".join(filter(None, map(_as_text, names, values)))
        if all(field_key(name) in _SEQUENCE for name in names) and RESIDUES.fullmatch(chain := "".join(text.split())):
            return Document((Span(chain.upper(), True),), domain, residues=True)
        return Document((Span(text, True),), domain)

    def _exchange(self, record: "_Record") -> tuple[list[Any], list[Any]]:
        """The messages of the prompt, and those of the response."""
        prompts = self._prompts or [record.one_of(_PROMPT, (), "prompt")]
        response = self.response or record.one_of(_RESPONSE, _OTHER_RESPONSE, "response")
        asked, answer = (
            [record.take(name, "--prompt-field") for name in prompts],
            record.take(response, "--response-field"),
        )
        if not _is_messages(asked[0]):
            before, after = record.unread(_PASSAGE), record.unread(["input"])  # Alpaca's layout has the latter
            parts = [record.text(name) for name in before] + list(map(_as_words, prompts, asked))
            question = "\n\n".join(filter(None, parts + [record.text(name) for name in after]))
            choices = _choices(record)
            answer = _chosen(answer, choices)
            asked[0] = [
                {
                    "role": "user",
                    "content": "\n".join(
                        [question, *(f"{letter}. {text}" if letter else text for letter, text in choices)]
                    ),
                }
            ]
        elif len(asked) > 1:
            raise _unclear(record.fields, f"{prompts[0]} holds messages, which nothing can join", "one --prompt-field")
        if _is_messages(answer):
            return asked[0], answer
        names = [self.reasoning] if self.reasoning else record.present(_REASONING)
        reasoning = _as_text(names[0], record.take(names[0], "--reasoning-field")) if names else ""
        if isinstance(answer, dict) and isinstance(answer.get("text"), list):  # SQuAD's answers, all equally right
            answer = answer["text"][0] if answer["text"] else ""
        return asked[0], [{"role": "assistant", "content": _as_words(response, answer), "reasoning": reasoning}]

    def _domain(self, record: "_Record") -> str:
        if self.domain:
            return _label(self.domain)
        names = [self.domain_field] if self.domain_field else record.present(["domain"]) or record.present(_DOMAIN)
        if not names:
            return ""
        if len(names) > 1:
            raise _unclear(record.fields, f"the domain could be {' or '.join(names)}", "--domain-field or --domain")
        label = record.take(names[0], "--domain-field")
        if isinstance(label, list):
            label = label[0] if label else None
        if isinstance(label, dict):
            raise _unclear(record.fields, f"{names[0]} holds an object, not a label", "a dotted --domain-field")
        name = _label("" if label is None else str(label)) or UNLABELLED
        # arXiv lists a paper's categories in one string, the primary one first.
        return name.split(" ")[0] if field_key(names[0]).endswith("categories") else name


class _Record:
    """A record's fields, and which of them have been used."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields, self._keys, self.used = fields, set(map(field_key, fields)), set[str]()

    def present(self, names: Sequence[str]) -> list[str]:
        return [
            name for name in names if name in self._keys or ("." in name and _lookup(self.fields, name) is not _MISSING)
        ]

    def unread(self, names: Sequence[str]) -> list[str]:
        return [name for name in self.present(names) if name not in self.used]

    def one_of(self, usual: Sequence[str], otherwise: Sequence[str], role: str) -> str:
        names = self.present(usual) or self.present(otherwise)[:1]
        if not names:
            flags = "--text-field, or --prompt-field and --response-field"
            raise _unclear(self.fields, "no field is known to hold text", flags)
        if len(names) > 1:
            raise _unclear(self.fields, f"the {role} could be {' or '.join(names)}", f"--{role}-field")
        return names[0]

    def take(self, name: str, flag: str = "") -> Any:
        if (value := _lookup(self.fields, name)) is _MISSING:
            raise _unclear(self.fields, f"there is no field {name!r}", flag)
        self.used.update((field_key(name), field_key(name.partition(".")[0])))
        return value

    def text(self, name: str) -> str:
        """A passage's text, which may be a list, or stand within an object as PubMedQA's does."""
        value = _lookup(self.fields, name)
        if isinstance(value, dict) and (inner := _Record(value).present((*_PASSAGE, "text"))):
            value = _lookup(value, inner[0])
        if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
            value = [part["text"] for part in value]
        self.used.add(name)
        return _as_words(name, value)

    def unused(self) -> list[str]:
        return [
            name for name, value in self.fields.items() if field_key(name) not in self.used and value not in _NOTHING
        ]


def _earlier_turns(record: _Record, messages: Sequence[Any]) -> list[Any]:
    """A system prompt and a history that stand beside the conversation. A history may be pairs of texts."""
    turns: list[Any] = []
    if not messages or _message(messages[0])["role"] != "system":
        texts = [record.text(name) for name in record.unread(_SYSTEM)[:1]]
        turns += [{"role": "system", "content": text} for text in texts if text.strip()]
    for turn in (record.take("history") or ()) if record.unread(["history"]) else ():
        if isinstance(turn, list) and len(turn) == 2:
            turns += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
        elif _is_messages([turn]):
            turns.append(turn)
        else:
            raise ValueError("history must be a list of messages, or of [prompt, response] pairs")
    return turns


def _choices(record: _Record) -> list[tuple[str, str]]:
    """A question's choices with their letters: a list, an object by letter, ARC's layout, or columns A, B and so on."""
    if names := record.unread(("choices", "options")):
        value = record.take(names[0]) or []
    else:
        letters = list(takewhile(lambda letter: record.unread([letter]), ascii_lowercase))
        value = [record.take(letter) for letter in letters] if len(letters) > 1 else []
    if isinstance(value, str) and value.lstrip().startswith("["):  # a list, as a table's cell holds one
        with suppress(ValueError, SyntaxError):
            value = json.loads(value) if value.lstrip("[ ").startswith('"') else literal_eval(value.strip())
    if isinstance(value, str):
        return [("", value)]
    if isinstance(value, dict):
        pairs = zip(value["label"], value["text"], strict=True) if {"label", "text"} <= set(value) else value.items()
    elif isinstance(value, list) and len(value) <= len(ascii_lowercase):
        pairs = zip(ascii_lowercase.upper(), value, strict=False)
    else:
        raise ValueError("the choices must be a list of up to 26 texts, or an object by letter")
    return [(str(letter), _as_words("a choice", text)) for letter, text in pairs if text not in _NOTHING]


def _chosen(answer: Any, choices: list[tuple[str, str]]) -> Any:
    """An answer that is a choice's index becomes its letter and text, since the prompt shows no indices."""
    is_index = type(answer) is int or (
        isinstance(answer, str) and answer.isdecimal() and all(answer not in choice for choice in choices)
    )
    if not is_index or len(choices) < 2:
        return answer
    if not 0 <= int(answer) < len(choices):
        raise ValueError(f"the answer {answer} is no index from 0 into {len(choices)} choices; give its letter")
    return ". ".join(choices[int(answer)])


def _is_messages(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and bool({"role", "from"} & set(value[0]))
    )


def _from_messages(messages: Sequence[Any], domain: str, given: int = 0) -> Document:
    """The first `given` replies are part of the prompt, and are not trained on."""
    spans = (span._replace(trained=False) if index < 2 * given else span for index, span in enumerate(render(messages)))
    return Document(tuple(spans), domain, messages=tuple(_conversation(messages)))


def _find_text(record: _Record) -> list[str]:
    """Return the name of the text field in a list, which is empty for a prompt-response record."""
    if record.present(["role"]) and record.present(["content"]):
        raise _unclear(
            record.fields, 'this is one message; wrap each conversation as {"messages": [...]}', "--text-field"
        )
    names, prompts = record.present((*_TEXT, *_MESSAGES)), record.present(_PROMPT)
    exchange = bool(prompts and (record.present(_RESPONSE) or (not names and record.present(_OTHER_RESPONSE))))
    if names == ["document"]:  # which often names a file
        names += record.present(["contents"])
    if len(names) + exchange > 1:
        flags = "--text-field (repeat it to join)" + ", or --prompt-field" * exchange
        raise _unclear(record.fields, f"the text could be {' or '.join(names + prompts[:exchange])}", flags)
    return names or ([] if exchange else record.present((*_SEQUENCE, *_OTHER_TEXT))[:1])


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


def _as_text(name: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        return "\n\n".join(value)
    raise ValueError(f"{name} holds {type(value).__name__}, not text")


def _as_words(name: str, value: Any) -> str:
    return str(value) if isinstance(value, int | float) else _as_text(name, value)


def _paths(record: dict[str, Any]) -> list[str]:
    return [
        path
        for name, value in record.items()
        for path in ([f"{name}.{inner}" for inner in _paths(value)] if isinstance(value, dict) else [name])
    ]


def _unclear(record: dict[str, Any], problem: str, flag: str) -> UnclearFields:
    listed = ", ".join(path[:40] for path in _paths(record)[:40])
    return UnclearFields(f"{problem}. The fields are: {listed}. Choose with {flag}")
