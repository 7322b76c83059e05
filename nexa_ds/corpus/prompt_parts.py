"""What a record holds for its prompt besides the question: a system prompt, a history and choices."""

import json
import re
from ast import literal_eval
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from nexa_ds.corpus.chat import _message
from nexa_ds.corpus.record_fields import _NOTHING, _as_words, _Record

_SYSTEM = ("system", "system_prompt")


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


def _choices(record: _Record, strips_letters: bool = True) -> list[tuple[str, str]]:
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
    choices = [(str(letter), _as_words("a choice", text)) for letter, text in pairs if text not in _NOTHING]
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


def _is_messages(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and bool({"role", "from"} & set(value[0]))
    )
