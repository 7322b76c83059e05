"""Nexa's chat format, for a model without one. Its markers are plain text, so it works with any tokenizer."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
_Message = dict[str, str]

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
# That of release abcf490, which its corpora and models keep. Only the last reply ends.
_FIRST_TEMPLATE = CHAT_TEMPLATE.replace(_EACH_ENDS, _LAST_ENDS)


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
    for message in _conversation(messages):
        context += f"{message['role'].capitalize()}:\n"
        if message["role"] == "assistant":
            spans += [Span(context, False), Span(_thinking(message) + message["content"], True)]
            context = "\n"
        else:
            context += message["content"] + "\n"
    return spans


def _conversation(messages: Sequence[Any]) -> list[_Message]:
    """Check the messages up to the last response, and put them in the form that chat templates take."""
    turns = list(map(_message, messages))
    while turns and turns[-1]["role"] != "assistant":
        turns.pop()
    if not turns:
        raise ValueError("the conversation has no assistant message")
    return turns


def _message(message: Any) -> _Message:
    if not isinstance(message, dict):
        raise ValueError("a message is not an object with a role and a content")
    role = str(message.get("role") or message.get("from")).strip().lower()
    content = message.get("content", message.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    for key in ("tool_calls", "function_call"):
        if message.get(key):
            raise ValueError(f"a message has {key}, which Nexa does not format")
    if role not in _ROLES:
        raise ValueError(f"a message needs text and a role of system, user or assistant, not {role!r}")
    if not isinstance(content, str):
        raise ValueError(f"a message of the {_ROLES[role]} has no text as its content, or more than text")
    reasoning = _ROLES[role] == "assistant" and (message.get("reasoning") or message.get("reasoning_content"))
    return {"role": _ROLES[role], "content": content} | ({"reasoning_content": str(reasoning)} if reasoning else {})


def _thinking(message: _Message) -> str:
    return f"<think>\n{message['reasoning_content']}\n</think>\n" if "reasoning_content" in message else ""


def without_reasoning(response: str) -> str:
    """Strip everything up to the last </think>."""
    return re.sub(r"(?s)^.*</think>\s*", "", response)
