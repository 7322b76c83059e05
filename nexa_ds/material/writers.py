"""The model that writes a study's questions and rewrites: one on this machine, or one behind an OpenAI-style server."""

import os
import re
from collections.abc import Generator as Stream
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from nexa_ds.arguments import split_url
from nexa_ds.errors import InputError, NexaError, did_you_mean, require
from nexa_ds.keys import key64
from nexa_ds.privacy import without_credentials
from nexa_ds.terminal import say
from nexa_ds.tokenizer.chat import without_reasoning

if TYPE_CHECKING:
    from nexa_ds.inference.generator import Generator

_TOP_K = 40
_BATCH = 64  # prompts. A kill loses at most one batch
_REQUESTS_AT_ONCE, _RETRIES, _TIMEOUT_SECONDS = 8, 6, 300
_THINKING_TOKENS = 2048
_KEY = "OPENAI_API_KEY"
_REFUSED_TEXT = ("content_filter", "content_policy_violation")  # codes of errors that concern one request alone
_REFUSED_OPTION = ("unsupported_parameter", "unsupported_value")


class Prompt(NamedTuple):
    """The user's and the assistant's turns, in alternation. Another `number` gives another reply."""

    turns: tuple[str, ...]
    max_tokens: int
    number: int
    temperature: float = 0.7

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(self.turns)]

    @property
    def key(self) -> int:
        return key64(*self.turns, self.max_tokens, self.number)


class Written(NamedTuple):
    text: str
    is_cut: bool  # by the limit on tokens


class Writer(Protocol):
    name: str

    def write(self, prompts: Sequence[Prompt]) -> Stream[dict[Prompt, Written], None, None]:
        """Yield the replies as they are finished, in any order."""


def open_writer(given: str, model: str | None) -> Writer:
    if split_url(given)[1]:
        return _Server(given, model)
    if re.match(r"[\w.-]+:\d+(/|$)", given):
        raise InputError(f"--writer {given} looks like a server. Write its whole address, as http://{given}.")
    if model:
        raise InputError("--writer-model names a model on a server. Give --writer that server's URL, or leave it out.")
    return _Local(Path(given).expanduser())


def _without_thinking(text: str, is_cut: bool) -> Written:
    whole = text.encode(errors="ignore").decode()  # a reply may end in half a character
    return Written(without_reasoning(whole).partition("<think>")[0].strip(), is_cut)


class _Local:
    def __init__(self, path: Path) -> None:
        from nexa_ds.hf.hub import is_hub_name

        self._path, self.name = path, str(path) if is_hub_name(path) else path.resolve().name

    @cached_property
    def _generator(self) -> "Generator":
        from nexa_ds.inference.generator import Generator

        return Generator(self._path)

    def write(self, prompts: Sequence[Prompt]) -> Stream[dict[Prompt, Written], None, None]:
        from nexa_ds.inference.generator import Completion
        from nexa_ds.inference.sampling import Sampling

        kinds: dict[tuple[Sampling, tuple[str, ...]], list[Prompt]] = {}  # a batch reads a shared opening once
        for prompt in prompts:
            sampling = Sampling(prompt.max_tokens, prompt.temperature, _TOP_K)
            kinds.setdefault((sampling, prompt.turns[:-1]), []).append(prompt)
        for (sampling, _), own in kinds.items():
            for batch in (own[first : first + _BATCH] for first in range(0, len(own), _BATCH)):
                encoded = [self._generator.chat_ids(prompt.messages, thinks=False) for prompt in batch]
                if (longest := max(map(len, encoded)) + sampling.max_new_tokens) > self._generator.context:
                    raise InputError(
                        f"{self.name} reads too few tokens for a request of {longest}. Use another writer."
                    )
                results, keys = [Completion("") for _ in batch], [prompt.key for prompt in batch]
                self._generator.complete(encoded, results, keys, sampling, chat=True)
                written = (_without_thinking(one.completion, one.finish_reason == "length") for one in results)
                yield dict(zip(batch, written, strict=True))


class _Server:
    """The client retries a timeout, a rate limit or a server's error, and waits as long as Retry-After says."""

    def __init__(self, url: str, model: str | None) -> None:
        self._openai, self._shown = require("openai", "server"), without_credentials(url)
        try:
            parts = urlsplit(url)
            is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_usable = False
        if not is_usable or self._shown != url:
            raise InputError(
                f"--writer {self._shown} is not a server's plain address. Write it as http://HOST:PORT, and put any "
                f"key into {_KEY}."
            )
        base = parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1").geturl()
        key = os.environ.get(_KEY, "").strip() or "none"  # the client needs one, also where the server does not
        self._client = self._openai.OpenAI(base_url=base, api_key=key, max_retries=_RETRIES, timeout=_TIMEOUT_SECONDS)
        self._model, self._room_to_think, self._refused = model or self._only_model(), 0, set[str]()
        self.name = Path(self._model).name if os.path.isabs(self._model) else self._model

    def _only_model(self) -> str:
        try:
            names = [model.id for model in self._client.with_options(max_retries=2).models.list()]
        except (self._openai.OpenAIError, AttributeError, TypeError, ValueError) as error:
            raise self._explained(error) from None
        if len(names) != 1:
            raise InputError(
                f"{self._shown} serves {len(names)} models. Pass --writer-model. {did_you_mean('', names[:20])}"
            )
        return names[0]

    def write(self, prompts: Sequence[Prompt]) -> Stream[dict[Prompt, Written], None, None]:
        pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            pending = {pool.submit(self._reply, prompt): prompt for prompt in prompts}
            for done in as_completed(pending):
                yield {pending.pop(done): done.result()}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            self._client.close()

    def _reply(self, prompt: Prompt) -> Written:
        """A model that reasons first can use up its tokens on that. It is then asked again, with room for both."""
        room = self._room_to_think
        options = self._options(prompt, room)
        try:
            completion = self._client.chat.completions.create(model=self._model, messages=prompt.messages, **options)
            choice = completion.choices[0]
            written = _without_thinking(choice.message.content or "", choice.finish_reason == "length")
        except (self._openai.OpenAIError, AttributeError, TypeError, IndexError, ValueError) as error:
            if getattr(error, "code", None) in _REFUSED_TEXT:
                return Written("", False)
            if getattr(error, "code", None) in _REFUSED_OPTION and (name := getattr(error, "param", "")) in options:
                self._refused.add(name)
                return self._reply(prompt)
            raise self._explained(error) from None
        if written.is_cut and not written.text and not room:
            if not self._room_to_think:
                self._room_to_think = _THINKING_TOKENS
                say(f"{self.name} seems to reason before it replies, so it gets {_THINKING_TOKENS:,} more tokens.")
            return self._reply(prompt)
        return written

    def _options(self, prompt: Prompt, room: int) -> dict[str, Any]:
        """OpenAI's reasoning models refuse a temperature, and the name for the limit that every other server knows."""
        refused = set(self._refused)  # which other threads add to
        limit = "max_completion_tokens" if "max_tokens" in refused else "max_tokens"
        options = {limit: prompt.max_tokens + room, "temperature": prompt.temperature, "seed": prompt.key % 2**31}
        return {name: value for name, value in options.items() if name not in refused}

    def _explained(self, error: Any) -> NexaError:
        cause = str(error).replace(os.environ.get(_KEY, "").strip() or "\0", "…")[:300].rstrip(".")
        status = getattr(error, "status_code", None)
        if status in (401, 403):
            return InputError(f"{self._shown} refuses the key ({cause}). Set {_KEY} to one that it accepts.")
        if isinstance(error, self._openai.APIConnectionError) or status in (408, 429) or (status or 0) >= 500:
            return NexaError(f"{self._shown} does not answer ({cause}). Once it does, the same command goes on.")
        return InputError(
            f"{self._shown} does not complete a chat as OpenAI's API does ({cause}). Check --writer-model, and the "
            "address, which most servers end with /v1."
        )
