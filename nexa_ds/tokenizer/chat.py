"""Format conversations, and find the assistant's part of the text.

A model's own Jinja template comes first. For a model without one, Nexa's format has plain text as markers, so that it
works with any tokenizer.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
}
REASONING_KEYS = ("reasoning", "rationale", "chain_of_thought", "reasoning_content", "thinking", "thought", "thoughts")
_TEXT_KEYS = ("content", "value", "text", "parts")
_TEXT_TYPES = ("text", "input_text", "output_text")
Message = dict[str, str]

_LAST_ENDS = "{% if loop.last and message.role == 'assistant' %}{{ eos_token }}{% else %}{{ '\\n' }}{% endif %}"
_EACH_ENDS = (
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% if not loop.last or message.role != 'assistant' or add_generation_prompt %}{{ '\\n' }}{% endif %}"
)

# The Jinja equivalent of `render`, plus an end token after each reply.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '\\n' }}"
    "{% set reasoning = message.reasoning or message.reasoning_content %}"
    "{% if reasoning %}{{ '<think>\\n' + reasoning + '\\n</think>\\n' }}{% endif %}"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}"
    f"{_EACH_ENDS}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
# Corpora and models that were made with this one keep it. Only the last reply ends.
FIRST_TEMPLATE = CHAT_TEMPLATE.replace(_EACH_ENDS, _LAST_ENDS)
_PLACEHOLDER = "\ue000text\ue001"  # private-use characters, which no text has
EXCHANGE = [{"role": role, "content": "a"} for role in ("user", "assistant")]


def response_template(end_token: str) -> dict[str, Any]:
    """Tell a server how to parse replies. Otherwise `transformers serve` assumes Qwen's markers and echoes prompts."""
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "content": {"close": end_token, "content": "text"},
    }
    return {"defaults": {"role": "assistant"}, "start_anchor": "Assistant:\n", "fields": fields}


class Span(NamedTuple):
    """A piece of a document's text, and whether its tokens count in the loss."""

    text: str
    trained: bool


def render(messages: Sequence[Any]) -> list[Span]:
    """Format a conversation as alternating masked context and responses. Turns after the last response are dropped."""
    spans, context = [], ""
    for message in checked_conversation(messages):
        context += f"{message['role'].capitalize()}:\n"
        if message["role"] == "assistant":
            spans += [Span(context, False), Span(_thinking(message) + message["content"], True)]
            context = "\n"
        else:
            context += message["content"] + "\n"
    return spans


def checked_conversation(messages: Sequence[Any]) -> list[Message]:
    """Check the messages up to the last response, and put them in the form that chat templates take."""
    turns = list(map(checked_message, messages))
    while turns and turns[-1]["role"] != "assistant":
        turns.pop()
    if not turns:
        raise ValueError("the conversation has no assistant message")
    return turns


def checked_message(message: Any) -> Message:
    return split_message(message)[0]


def split_message(message: Any) -> tuple[Message, list[tuple[str, Any]]]:
    """A message in the form that chat templates take; and the other keys of it and of its parts, with their values."""
    if not isinstance(message, dict):
        raise ValueError("a message is not an object with a role and a content")
    if len(message) == 2 and message.get("role") in ("user", "assistant") and isinstance(message.get("content"), str):
        return dict(message), []  # most are this plain, and a corpus has millions
    rest = {key: value for key, value in message.items() if value is not None}
    role = str(rest.pop("role", None) or rest.pop("from", None)).strip().lower()
    for key in ("tool_calls", "function_call"):
        if rest.get(key):
            raise ValueError(f"a message has {key}, which Nexa does not format")
    if role not in _ROLES:
        raise ValueError(f"a message needs text and a role of system, user or assistant, not {role!r}")
    role, content = _ROLES[role], _pop_first(rest, _TEXT_KEYS)
    keys = [key for key in REASONING_KEYS if role == "assistant" and isinstance(rest.get(key), str)]
    texts, thoughts, others = list[str](), [rest.pop(key) for key in keys], list[tuple[str, Any]]()
    for part in content if isinstance(content, list) else [content]:
        own = dict(part) if isinstance(part, dict) else {"text": part}
        kind = own.pop("type", None) or "text"
        is_thought = role == "assistant" and kind in REASONING_KEYS
        if not is_thought and kind not in _TEXT_TYPES:
            raise ValueError(f"a message of the {role} has a part of the type {kind!r:.40}, which is more than text")
        if not isinstance(text := _pop_first(own, (kind, *_TEXT_KEYS)), str):
            raise ValueError(f"a message of the {role} has no text as its content, or more than text")
        (thoughts if is_thought else texts).append(text)
        others += own.items()
    checked = {"role": role, "content": "".join(texts)}
    if reasoning := "\n\n".join(filter(None, dict.fromkeys(thoughts))):
        checked["reasoning_content"] = reasoning
    return checked, [*rest.items(), *others]


def _pop_first(values: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((values.pop(key) for key in keys if values.get(key) is not None), None)


def _thinking(message: Message) -> str:
    return f"<think>\n{message['reasoning_content']}\n</think>\n" if "reasoning_content" in message else ""


def without_reasoning(response: str) -> str:
    """Strip everything up to the last </think>."""
    return re.sub(r"(?s)^.*</think>\s*", "", response)


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja chat template, the tokens that it may name (such as bos_token), and all added tokens."""

    text: str
    named: dict[str, str]
    added: tuple[str, ...]

    @property
    def is_nexas(self) -> bool:
        """Whether this module's `render` gives the same text, which spares the import of `transformers`."""
        return self.text in (CHAT_TEMPLATE, FIRST_TEMPLATE)

    @property
    def ends_only_the_last(self) -> bool:
        return self.text.endswith(FIRST_TEMPLATE)

    def mentions(self, token: str) -> bool:
        return token in re.sub(r"(?s)\{#.*?#\}", "", self.text)

    def render(self, messages: Sequence[Message], asks: bool = False, thinks: bool = True) -> str:
        """Return the conversation's text. With `asks`, it ends where a reply begins. Raises ValueError if refused.

        Without `thinks`, a template that can is told to skip the reasoning before that reply.
        """
        from transformers.utils.chat_template_utils import render_jinja_template

        if "reasoning_content" not in self.text:
            messages = [{"role": one["role"], "content": _thinking(one) + one["content"]} for one in messages]
        named = self.named if thinks else {**self.named, "enable_thinking": False}
        try:
            return render_jinja_template(
                [list(messages)], chat_template=self.text, add_generation_prompt=asks, **named
            )[0][0]
        except Exception as error:  # a template is a program, which runs in Jinja's sandbox and may raise anything
            raise ValueError(f"the model's chat template refuses the conversation ({error})") from None

    def spans(self, messages: Sequence[Message]) -> list[Span]:
        """Split a conversation into context and replies. A reply includes the marker that ends its turn.

        The text is the prompt that a server would send for the last reply, and then that reply. Templates trim and
        rewrite what they are given, so an earlier reply is whatever changes when a placeholder takes its place.
        """
        *history, _ = messages
        if not history:
            raise ValueError("the conversation has nothing before its reply")
        prompt, spans, done = self.render(history, asks=True), list[Span](), 0
        before, after = self._around(messages, len(history))
        closing = self._closing(after)
        for index, message in enumerate(history):
            around = self._around(history, index, asks=True) if message["role"] != "user" else None
            if around and message["role"] == "assistant":
                start, end = _between(prompt, *around, closing)
                spans += [Span(prompt[done:start], False), Span(prompt[max(start, done) : end], True)]
                done = end
        whole = self.render(messages)
        reply = whole[len(prompt) : _between(whole, before, after, closing)[1]]
        written = _thinking(messages[-1]) + messages[-1]["content"]
        if not whole.startswith(prompt) or ("</think>" in written and "</think>" not in reply):
            reply = _as_generated(written, prompt, before) + closing
        return [*spans, Span(prompt[done:], False), Span(reply, True)]

    def sample(self) -> str:
        """The text of a short exchange, or "" if the template refuses it."""
        with suppress(ValueError):
            return self.render(EXCHANGE)
        return ""

    def turn_end(self) -> str:
        """The added token after a reply, or ""."""
        with suppress(ValueError):
            if not self.is_nexas and (marker := self._closing(self._around(EXCHANGE, 1)[1]).strip()) in self.added:
                return marker
        return ""

    def _around(self, messages: Sequence[Message], index: int, asks: bool = False) -> tuple[str, str]:
        role = messages[index]["role"]
        marked = [*messages[:index], {"role": role, "content": _PLACEHOLDER}, *messages[index + 1 :]]
        before, found, after = self.render(marked, asks).partition(_PLACEHOLDER)
        if not found:
            raise ValueError(f"the model's chat template leaves out message {index + 1}, of the {role}")
        return before, after

    def _closing(self, after: str) -> str:
        """The marker that `after`, the text after a last reply, begins with: an added token, or else a line."""
        rest = after.lstrip()
        marker = max(filter(rest.startswith, self.added), key=len, default=rest.partition("\n")[0].rstrip())
        return marker and after[: len(after) - len(rest)] + marker


def _between(text: str, before: str, after: str, closing: str) -> tuple[int, int]:
    """Where `text` departs from `before` and rejoins `after`, with `closing` if that follows."""
    start = len(commonprefix([text, before]))
    end = len(text) - len(commonprefix([text[start:][::-1], after[::-1]]))
    return start, end + len(closing) * text.startswith(closing, end)


def _as_generated(reply: str, prompt: str, before: str) -> str:
    """A reply as the model would write it after `prompt`. In a finished conversation it comes after `before`."""
    if prompt.rstrip().endswith("<think>"):  # the template opens the reasoning for it
        return reply.lstrip().removeprefix("<think>").lstrip() if "</think>" in reply else f"\n</think>\n{reply}"
    return (" " if before.endswith(" ") and not prompt[-1:].isspace() else "") + reply
