"""Format conversations with a model's own chat template, and find the assistant's part of the result."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix

from nexa_ds.corpus.chat import _FIRST_TEMPLATE, CHAT_TEMPLATE, Span, _Message, _thinking

_PLACEHOLDER = "\ue000text\ue001"  # private-use characters, which no text has
_EXCHANGE = [{"role": role, "content": "a"} for role in ("user", "assistant")]


@dataclass(frozen=True)
class _Template:
    """A Jinja chat template, the tokens that it may name (such as bos_token), and all added tokens."""

    text: str
    named: dict[str, str]
    added: tuple[str, ...]

    @property
    def is_nexas(self) -> bool:
        """Whether `corpus/chat.py` gives the same text, which spares the import of `transformers`."""
        return self.text in (CHAT_TEMPLATE, _FIRST_TEMPLATE)

    @property
    def ends_only_the_last(self) -> bool:
        return self.text.endswith(_FIRST_TEMPLATE)

    def mentions(self, token: str) -> bool:
        return token in re.sub(r"(?s)\{#.*?#\}", "", self.text)

    def render(self, messages: Sequence[_Message], asks: bool = False) -> str:
        """Return the conversation's text. With `asks`, it ends where a reply begins. Raises ValueError if refused."""
        from transformers.utils.chat_template_utils import render_jinja_template

        if "reasoning_content" not in self.text:
            messages = [{"role": one["role"], "content": _thinking(one) + one["content"]} for one in messages]
        try:
            return render_jinja_template(
                [list(messages)], chat_template=self.text, add_generation_prompt=asks, **self.named
            )[0][0]
        except Exception as error:  # a template is a program, which runs in Jinja's sandbox and may raise anything
            raise ValueError(f"the model's chat template refuses the conversation ({error})") from None

    def spans(self, messages: Sequence[_Message]) -> list[Span]:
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
            return self.render(_EXCHANGE)
        return ""

    def turn_end(self) -> str:
        """The added token after a reply, or ""."""
        with suppress(ValueError):
            if not self.is_nexas and (marker := self._closing(self._around(_EXCHANGE, 1)[1]).strip()) in self.added:
                return marker
        return ""

    def _around(self, messages: Sequence[_Message], index: int, asks: bool = False) -> tuple[str, str]:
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
    return " " * (before.endswith(" ") and not prompt[-1:].isspace()) + reply
