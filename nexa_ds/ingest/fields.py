"""Find which fields of a record hold its text, its prompt and its domain."""

import json
import re
from ast import literal_eval
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from nexa_ds.config.nexa_section import UNLABELLED
from nexa_ds.ingest.records import (
    NOTHING,
    PASSAGE_FIELDS,
    FieldRecord,
    UnclearFields,
    as_text,
    as_words,
    field_key,
    lookup,
    unclear_field,
)
from nexa_ds.ingest.source import SPLIT_NAMES, domain_label
from nexa_ds.tokenizer.chat import Span, checked_conversation, checked_message, render
from nexa_ds.tokenizer.encoding import Document

TEXT_FIELDS = ("text", "content", "abstract", "body", "document", "article", "raw_content", "full_text")
SEQUENCE_FIELDS = ("sequence", "seq")
MESSAGE_FIELDS = ("messages", "conversations")
PROMPT_FIELDS = ("prompt", "question", "instruction", "problem")
_RESPONSE = ("response", "answer", "completion", "output", "solution")
_REASONING = ("reasoning", "rationale", "chain_of_thought")
_DOMAIN = ("subject", "category", "categories", "meta.pile_set_name", "meta.redpajama_set_name")
OTHER_TEXT_FIELDS = ("contents", "conversation", "smiles", "canonical_smiles")  # if none of the above is there
_OTHER_RESPONSE = ("long_answer", "answers", "answerkey", "answer_key")
RESIDUES = re.compile(r"[A-Za-z*.\-]*")
HELD_OUT = "nexa_test_example"
_SYSTEM = ("system", "system_prompt")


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
        return set(
            map(field_key, chosen or (*TEXT_FIELDS, *OTHER_TEXT_FIELDS, *SEQUENCE_FIELDS, *PROMPT_FIELDS, *_RESPONSE))
        )

    def document(self, record: Any, file_domain: str, residues: bool) -> Document:
        """Convert a record to a document. Raises ValueError, with the reason, if it cannot be used."""
        return self.read(record, file_domain, residues)[0]

    def read(self, record: Any, file_domain: str, residues: bool) -> tuple[Document, list[str]]:
        """As `document`, and the names of the fields that hold something and are not used."""
        if isinstance(record, str):
            return Document((Span(record, True),), domain_label(self.domain or file_domain), residues), []
        if not isinstance(record, dict):
            raise ValueError(f"a record must be an object or a string, not {type(record).__name__}")
        if record.get(HELD_OUT):
            raise UnclearFields("this is a task's test example, which is never trained on. Name train.jsonl alone")
        fields = FieldRecord(record)
        document = self._content(fields, self._domain(fields) or file_domain)
        if fields.present(["split"]) and (split := SPLIT_NAMES.get(str(lookup(record, "split")).strip().lower())):
            document = document._replace(split=split)
            fields.used.add("split")
        return document, fields.unused()

    def _content(self, record: FieldRecord, domain: str) -> Document:
        names = [] if self.prompt or self.response else list(self.text) or _find_text(record)
        if not names:
            prompt, reply = self._exchange(record)
            given = sum(checked_message(turn)["role"] == "assistant" for turn in prompt)
            earlier = _earlier_turns(record, prompt)
            return from_messages(
                [*earlier, *prompt, *reply],
                domain,
                given and given + sum(checked_message(turn)["role"] == "assistant" for turn in earlier),
            )
        values = [record.take(name, "--text-field") for name in names]
        if is_messages(values[0]) or (field_key(names[0]) in MESSAGE_FIELDS and isinstance(values[0], list)):
            return from_messages([*_earlier_turns(record, values[0]), *values[0]], domain)
        text = "\n\n".join(filter(None, map(as_text, names, values)))
        if all(field_key(name) in SEQUENCE_FIELDS for name in names) and RESIDUES.fullmatch(
            chain := "".join(text.split())
        ):
            return Document((Span(chain.upper(), True),), domain, residues=True)
        return Document((Span(text, True),), domain)

    def _exchange(self, record: FieldRecord) -> tuple[list[Any], list[Any]]:
        """The messages of the prompt, and those of the response."""
        prompts = self._prompts or [record.one_of(PROMPT_FIELDS, (), "prompt")]
        response = self.response or record.one_of(_RESPONSE, _OTHER_RESPONSE, "response")
        asked, answer = (
            [record.take(name, "--prompt-field") for name in prompts],
            record.take(response, "--response-field"),
        )
        if not is_messages(asked[0]):
            before, after = record.unread(PASSAGE_FIELDS), record.unread(["input"])  # Alpaca's layout has the latter
            parts = [record.text(name) for name in before] + list(map(as_words, prompts, asked))
            question = "\n\n".join(filter(None, parts + [record.text(name) for name in after]))
            choices = choices_of(record)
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
            raise unclear_field(
                record.fields, f"{prompts[0]} holds messages, which nothing can join", "one --prompt-field"
            )
        if is_messages(answer):
            return asked[0], answer
        names = [self.reasoning] if self.reasoning else record.present(_REASONING)
        reasoning = as_text(names[0], record.take(names[0], "--reasoning-field")) if names else ""
        if isinstance(answer, dict) and isinstance(answer.get("text"), list):  # SQuAD's answers, all equally right
            answer = answer["text"][0] if answer["text"] else ""
        return asked[0], [{"role": "assistant", "content": as_words(response, answer), "reasoning": reasoning}]

    def _domain(self, record: FieldRecord) -> str:
        if self.domain:
            return domain_label(self.domain)
        names = [self.domain_field] if self.domain_field else record.present(["domain"]) or record.present(_DOMAIN)
        if not names:
            return ""
        if len(names) > 1:
            raise unclear_field(
                record.fields, f"the domain could be {' or '.join(names)}", "--domain-field or --domain"
            )
        label = record.take(names[0], "--domain-field")
        if isinstance(label, list):
            label = label[0] if label else None
        if isinstance(label, dict):
            raise unclear_field(record.fields, f"{names[0]} holds an object, not a label", "a dotted --domain-field")
        name = domain_label("" if label is None else str(label)) or UNLABELLED
        # arXiv lists a paper's categories in one string, the primary one first.
        return name.split(" ")[0] if field_key(names[0]).endswith("categories") else name


def from_messages(messages: Sequence[Any], domain: str, given: int = 0) -> Document:
    """The first `given` replies are part of the prompt. They are not trained on, and nor is one of weight 0."""
    spans = render(messages)
    for index, reply in enumerate(message for message in messages if checked_message(message)["role"] == "assistant"):
        if index < given or reply.get("weight") == 0:
            spans[2 * index + 1] = spans[2 * index + 1]._replace(trained=False)
    return Document(tuple(spans), domain, messages=tuple(checked_conversation(messages)))


def _find_text(record: FieldRecord) -> list[str]:
    """Return the name of the text field in a list, which is empty for a prompt-response record."""
    if record.present(["role"]) and record.present(["content"]):
        raise unclear_field(
            record.fields, 'this is one message; wrap each conversation as {"messages": [...]}', "--text-field"
        )
    names, prompts = record.present((*TEXT_FIELDS, *MESSAGE_FIELDS)), record.present(PROMPT_FIELDS)
    exchange = bool(prompts and (record.present(_RESPONSE) or (not names and record.present(_OTHER_RESPONSE))))
    if names == ["document"]:  # which often names a file
        names += record.present(["contents"])
    if len(names) + exchange > 1:
        flags = "--text-field (repeat it to join)" + (", or --prompt-field" if exchange else "")
        raise unclear_field(record.fields, f"the text could be {' or '.join(names + prompts[:exchange])}", flags)
    return names or ([] if exchange else record.present((*SEQUENCE_FIELDS, *OTHER_TEXT_FIELDS))[:1])


def _earlier_turns(record: FieldRecord, messages: Sequence[Any]) -> list[Any]:
    """A system prompt and a history that stand beside the conversation. A history may be pairs of texts."""
    turns: list[Any] = []
    if not messages or checked_message(messages[0])["role"] != "system":
        texts = [record.text(name) for name in record.unread(_SYSTEM)[:1]]
        turns += [{"role": "system", "content": text} for text in texts if text.strip()]
    for turn in (record.take("history") or ()) if record.unread(["history"]) else ():
        if isinstance(turn, list) and len(turn) == 2:
            turns += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
        elif is_messages([turn]):
            turns.append(turn)
        else:
            raise ValueError("history must be a list of messages, or of [prompt, response] pairs")
    return turns


def choices_of(record: FieldRecord, strips_letters: bool = True) -> list[tuple[str, str]]:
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
    choices = [(str(letter), as_words("a choice", text)) for letter, text in pairs if text not in NOTHING]
    if strips_letters and all(
        re.match(rf"(?i)\(?{re.escape(letter)}[.):] ", text) for letter, text in choices
    ):  # already lettered
        return [(letter, text.partition(" ")[2]) for letter, text in choices]
    return choices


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


def is_messages(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and bool({"role", "from"} & set(value[0]))
    )
