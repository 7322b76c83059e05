"""Format conversations with a model's own chat template, and find the assistant's part of the result."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix

from nexa_ds.corpus.chat import CHAT_TEMPLATE, Span, _Message, _thinking, render

_PLACEHOLDER = "\ue000reply\ue001"  # private-use characters, which no text has


@dataclass(frozen=True)
class _Template:
    """A Jinja chat template, the tokens that it may name (such as bos_token), and all special tokens."""

    text: str
    named: dict[str, str]
    special: tuple[str, ...]

    @property
    def is_nexas(self) -> bool:
        """Whether `corpus/chat.py` gives the same text, which spares the import of `transformers`."""
        return self.text == CHAT_TEMPLATE

    def render(self, messages: Sequence[_Message], asks: bool = False) -> str:
        """Return the conversation's text. With `asks`, it ends where a reply begins. Raises ValueError if refused."""
        if self.is_nexas and asks:
            return "".join(span.text for span in render([*messages, {"role": "assistant", "content": ""}]))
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
        """Split the conversation's text into context and replies. A reply includes the token that ends its turn.

        Templates trim and rewrite what they are given, so a reply is whatever changes when a placeholder takes its
        place. The text stops after the last reply.
        """
        whole, spans, done = self.render(messages), list[Span](), 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            before, after = self._around(messages, index)
            start = len(commonprefix([whole, before]))
            end = len(whole) - len(commonprefix([whole[start:][::-1], after[::-1]]))
            end += len(commonprefix([whole[end:], self._closing(after)]))
            if whole.startswith(asked := self.render(messages[:index], asks=True) if index else whole):
                start = min(start, len(asked))  # what the template puts before a reply, such as <think>, is learned
            spans += [Span(whole[done:start], False), Span(whole[max(start, done) : end], True)]
            done = end
        return spans

    def turn_end(self) -> str:
        """The special token after a reply, or ""."""
        with suppress(ValueError):
            if not self.is_nexas:
                exchange = [{"role": role, "content": "a"} for role in ("user", "assistant")]
                return self._closing(self._around(exchange, 1)[1]).strip()
        return ""

    def _around(self, messages: Sequence[_Message], index: int) -> tuple[str, str]:
        marked = [*messages[:index], {"role": "assistant", "content": _PLACEHOLDER}, *messages[index + 1 :]]
        before, found, after = self.render(marked).partition(_PLACEHOLDER)
        if not found:
            raise ValueError("the model's chat template leaves out a reply of the conversation")
        return before, after

    def _closing(self, after: str) -> str:
        """The start of `after`, up to the end of the special token that it begins with."""
        rest = after.lstrip()
        token = max(
            (token for token in (*self.special, self.named["eos_token"]) if rest.startswith(token)), key=len, default=""
        )
        return token and after[: len(after) - len(rest)] + token
