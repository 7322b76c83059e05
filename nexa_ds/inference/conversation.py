"""A multi-turn conversation with a model, which forgets its oldest turns when the context is full."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from nexa_ds.errors import InputError
from nexa_ds.inference.generator import Completion, Generator
from nexa_ds.inference.sampling import Sampling


class _Conversation:
    """Keeps the turns so far. `notify` is told when some are dropped, or a reply is cut short."""

    def __init__(
        self, generator: Generator, sampling: Sampling, system: str | None, notify: Callable[[str], None]
    ) -> None:
        self._generator, self._sampling, self._notify = generator, sampling, notify
        self._system = [{"role": "system", "content": system}] if system else []
        self._count = 0
        self.turns: list[dict[str, str]] = []

    def reply(self, text: str) -> Iterator[str]:
        """Yield the reply in pieces. If the caller stops early, the part so far is what the model has said."""
        room, wanted = self._generator.context, self._sampling.max_new_tokens
        turns = [*self.turns, {"role": "user", "content": text}]
        while len(ids := self._generator._chat_ids(self._system + turns)) > room - min(wanted, room // 2) and turns[1:]:
            turns = turns[2:]
        if len(ids) >= room:
            raise InputError(f"The message takes {len(ids):,} tokens, and the model's context is {room:,}. Shorten it.")
        if dropped := (len(self.turns) + 1 - len(turns)) // 2:
            self._notify(f"The context is full, so the model forgets the oldest {dropped} exchange(s).")
        sampling = replace(self._sampling, max_new_tokens=min(wanted, room - len(ids)))
        result, answer = Completion(text), {"role": "assistant", "content": ""}
        self.turns, self._count = [*turns, answer], self._count + 1
        for piece in self._generator._stream(ids, result, self._count - 1, sampling, chat=True):
            answer["content"] += piece
            yield piece
        yield "\n"
        if result.finish_reason == "length":
            limit = "--max-new-tokens" if sampling.max_new_tokens == wanted else "the end of the context"
            self._notify(f"The reply was cut short by {limit}.")
