"""General text that a model writes itself, so that none is asked of the user or downloaded.

A router learns from it what belongs to no domain. And a rise in the loss on it measures forgetting: it estimates how
far the trained model has moved from its parent, as a KL divergence.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from nexa_ds.inference.sampling import Sampling, forcing, pick
from nexa_ds.keys import key64
from nexa_ds.storage.files import read_checked, write_checked
from nexa_ds.storage.scratch import cache_directory
from nexa_ds.tokenizer.tokenizer import Tokenizer

_COMMON_TOKENS = 20_000  # a text begins with one of the first so many, which spreads the texts over many subjects
_SAMPLING = Sampling(temperature=1.0, top_k=1000)
EVERYDAY = """Hello! How are you today?
Write a short poem about the sea.
What should I cook for dinner tonight?
Give me three tips for a job interview.
Who wrote Pride and Prejudice?
Translate "good morning" into French and German.
Write a Python function that reverses a string.
What is the capital of Australia?
Plan a weekend in Rome for a family with two children.
Rewrite this more politely: send me the report now.
Tell me a joke.
When did the Second World War end, and why?
Write an email to my landlord about a broken heater.
What are the rules of football?
Summarise the story of Romeo and Juliet.
How do I get a stain out of a shirt?
Which is the longest river in Africa?
Tell me a story about a dog who gets lost.
How does a parliament pass a law?
Recommend a film for a rainy evening.
What can you help me with?
Who was the first emperor of China?
How can I save money each month?
List five musical instruments.""".splitlines()


class Writer:
    """A loaded model that writes. With the `digest` of its weights, what it writes is kept in Nexa's cache."""

    def __init__(
        self, model: Any, tokenizer: Tokenizer, progress: Callable[[int, int], None], digest: str = ""
    ) -> None:
        self.model, self._tokenizer, self._progress, self._digest = model, tokenizer, progress, digest
        self._control = sorted({*tokenizer.served.get_added_tokens_decoder(), tokenizer.end_id})

    def documents(self, numbers: range, length: int) -> list[list[int]]:
        """One text of `length` tokens for each number."""
        firsts = sorted(set(range(min(self._tokenizer.size, _COMMON_TOKENS))) - set(self._control))
        prompts = [[*self._tokenizer.start_ids, firsts[key64("general", number) % len(firsts)]] for number in numbers]
        return self._continued(prompts, numbers, length - len(prompts[0]))

    def conversations(self, length: int) -> list[list[int]]:
        """Everyday requests in the chat template, each with `length` tokens of the model's reply."""
        prompts = [self._tokenizer.chat_ids([{"role": "user", "content": request}]) for request in EVERYDAY]
        return self._continued(prompts, range(-len(prompts), 0), length)

    def _continued(self, prompts: list[list[int]], numbers: range, length: int) -> list[list[int]]:
        key = key64(self._digest, self.model.config.to_json_string(), self.model.dtype, prompts, numbers, length)
        file = cache_directory() / "general-text" / f"{key:016x}.json"
        if kept := self._digest and read_checked(file):
            return kept["texts"]
        texts = self._sampled(prompts, numbers, length)
        if self._digest:
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                write_checked(file, {"texts": texts})
        return texts

    @torch.no_grad()
    def _sampled(self, prompts: list[list[int]], numbers: range, length: int) -> list[list[int]]:
        """Stock `generate`, which every family has, with keyed draws. No text ends early."""
        width, device = max(map(len, prompts)), self.model.device

        def choose(so_far: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            self._progress(count := so_far.shape[1] - width, length)
            logits[:, self._control] = -torch.inf
            draws = torch.tensor([key64("general", number, count) / 2**64 for number in numbers])
            chosen = pick(logits[:, : self._tokenizer.size].nan_to_num(), _SAMPLING, draws)
            return forcing(logits, chosen)

        tokens = torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts], device=device)
        visible = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device)
        endless = {"max_new_tokens": length, "eos_token_id": None, "pad_token_id": 0}
        out = self.model.generate(tokens, attention_mask=visible, logits_processor=[choose], **endless)
        return [ids + new for ids, new in zip(prompts, out[:, width:].tolist(), strict=True)]
