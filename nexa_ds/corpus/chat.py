"""The chat format. Its markers are plain text, so it works with any tokenizer and base model."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

_ROLES = {"system": "System", "user": "User", "human": "User", "assistant": "Assistant", "gpt": "Assistant"}

# The Jinja equivalent of `render`, plus the end token. Every export includes it.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '\\n' }}"
    "{% set reasoning = message.reasoning or message.reasoning_content %}"
    "{% if reasoning %}{{ '<think>\\n' + reasoning + '\\n</think>\\n' }}{% endif %}"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}"
    "{% if loop.last and message.role == 'assistant' %}{{ eos_token }}{% else %}{{ '\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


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
    for message in messages:
        if not isinstance(message, dict):
            raise ValueError("a message is not an object with a role and a content")
        role = str(message.get("role") or message.get("from")).strip().lower()
        content = message.get("content", message.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(str(part["text"]) for part in content)
        if role not in _ROLES or not isinstance(content, str):
            raise ValueError(f"a message needs text and a role of system, user or assistant, not {role!r}")
        context += f"{_ROLES[role]}:\n"
        if _ROLES[role] == "Assistant":
            reasoning = message.get("reasoning") or message.get("reasoning_content")
            spans += [
                Span(context, False),
                Span((f"<think>\n{reasoning}\n</think>\n" if reasoning else "") + content, True),
            ]
            context = "\n"
        else:
            context += content + "\n"
    if not spans:
        raise ValueError("the conversation has no assistant message")
    return spans


def chat_prompt(question: str) -> str:
    """Format a question as a user turn, for a fine-tuned model to answer."""
    return f"User:\n{question}\nAssistant:\n"


def without_reasoning(response: str) -> str:
    """Strip everything up to the last </think>."""
    return re.sub(r"(?s)^.*</think>\s*", "", response)
