"""Batched text generation and chat, with a preallocated KV cache so that memory use stays constant."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from nexa_ds.arguments import check_number
from nexa_ds.cluster.environment import release_freed_pages
from nexa_ds.errors import InputError
from nexa_ds.hf.stored import StoredModel, open_model
from nexa_ds.inference.kv_cache import KeyValuePool
from nexa_ds.inference.loading import check_dtype, load_on_device
from nexa_ds.inference.sampling import Sampling, cut_at_stop, forcing, pick, settled
from nexa_ds.keys import key64
from nexa_ds.model.families import is_tested
from nexa_ds.model.loss import Head
from nexa_ds.terminal import say
from nexa_ds.tokenizer.tokenizer import check_prompt

_PASS_TOKENS = 1024  # chunked prefill: this many tokens per forward pass, which bounds activations
_MAX_ROWS, _MAX_CACHE_TOKENS = 128, 2**26
_ALLOCATED_TOKENS = 32_768  # by default; a longer context gets its cache when a request needs it
_MATMUL_SHAPES = 96
_GREEDY = Sampling()


@dataclass
class Completion:
    """The result for one prompt. `token_ids` are the new tokens, including the end token if it was generated."""

    prompt: str
    completion: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str = ""  # "end", "stop" or "length"


def batch_by_length(lengths: Sequence[int], new_tokens: int, cache_tokens: int) -> list[list[int]]:
    """Group prompt indices, longest first, into batches that fit the KV cache when padded to their longest."""
    order, batches = sorted(range(len(lengths)), key=lambda index: -lengths[index]), []
    while order:
        rows = min(_MAX_ROWS, cache_tokens // (lengths[order[0]] + new_tokens))
        batches.append(order[:rows])
        order = order[rows:]
    return batches


class Generator:
    """Generates text from a run, a checkpoint or a Hugging Face model. It serves one call at a time.

    `dtype` is auto, float32, bfloat16 or int8. `cache_tokens` is the KV cache's size, shared by a batch's prompts and
    completions.
    """

    def __init__(self, path: str | Path | StoredModel, dtype: str = "auto", cache_tokens: int | None = None) -> None:
        check_number("--cache-tokens", cache_tokens or None, 1, _MAX_CACHE_TOKENS)
        # The CPU's matmul library keeps code for each shape that it has met, 300 MB of it by default. It reads
        # these limits at the process's first matmul.
        for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(variable, str(_MATMUL_SHAPES))
        check_dtype(dtype)
        stored = path if isinstance(path, StoredModel) else open_model(Path(path), say)
        self.model = load_on_device(stored, dtype)
        self.tokenizer, self.context = stored.tokenizer, stored.model.longest_chunk
        self._cache_tokens, self._uses_pool = cache_tokens or max(16_384, self.context), is_tested(stored.model)
        if self._uses_pool:
            self.model.config._attn_implementation = "nexa_cached"
            self._pool = KeyValuePool(self.model, cache_tokens or min(self._cache_tokens, _ALLOCATED_TOKENS))
            self._warm_up()

    def generate(
        self, prompts: Sequence[str], sampling: Sampling = _GREEDY, chat: bool = False, thinks: bool = True
    ) -> list[Completion]:
        """Complete the prompts, in the order given. `chat` formats each as a user turn, for a fine-tuned model.

        Without `thinks`, a model whose chat template allows it replies with no reasoning first.
        """
        prompts = [prompts] if isinstance(prompts, str) else prompts
        encoded = [self._encode(prompt, index, sampling, chat, thinks) for index, prompt in enumerate(prompts)]
        return self.complete(encoded, list(map(Completion, prompts)), range(len(prompts)), sampling, chat)

    def complete(
        self,
        encoded: list[list[int]],
        results: list[Completion],
        numbers: Sequence[int],
        sampling: Sampling,
        chat: bool,
    ) -> list[Completion]:
        """Fill in the `results` of encoded prompts. Each prompt's number keys its random draws."""
        for batch in batch_by_length(list(map(len, encoded)), sampling.max_new_tokens, self._cache_tokens):
            own, keys = [results[index] for index in batch], [numbers[index] for index in batch]
            for _ in self._decode([encoded[index] for index in batch], own, keys, sampling, chat):
                pass
        release_freed_pages()  # gaps in the heap would otherwise add up over requests
        return results

    def stream(self, prompt: str, sampling: Sampling = _GREEDY, chat: bool = False) -> Iterator[str]:
        """Yield one prompt's completion in pieces, which add up to what `generate` returns."""
        yield from self.stream_reply(self._encode(prompt, 0, sampling, chat), Completion(prompt), 0, sampling, chat)

    def stream_reply(
        self, ids: list[int], result: Completion, number: int, sampling: Sampling, chat: bool
    ) -> Iterator[str]:
        sent = 0
        for _ in self._decode([ids], [result], [number], sampling, chat):
            text = result.completion if result.finish_reason else settled(self._text(result, chat), sampling.stop)
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)
        release_freed_pages()

    def _warm_up(self) -> None:
        """Run prompts of several lengths, to fill the libraries' caches before the first request."""
        for length in (256, 96, 40, 1):
            if length + 2 <= min(self.context, self._cache_tokens):
                ids = [key64(place) % self.tokenizer.size for place in range(length)]
                list(self._decode([ids], [Completion("")], [0], Sampling(max_new_tokens=2)))

    def chat_ids(self, messages: list[dict[str, str]], thinks: bool = True) -> list[int]:
        for message in messages:
            check_prompt(message["content"])
        try:
            return self.tokenizer.chat_ids(messages, thinks)
        except ValueError as error:
            raise InputError(f"Cannot ask: {error}. If it has no system role, leave out --system.") from None

    def _text(self, result: Completion, chat: bool) -> str:
        """A reply is a text of its own, and any other completion goes on from its prompt."""
        ids = [token for token in result.token_ids if token not in self.tokenizer.stop_ids]
        return self.tokenizer.decode_after_text(ids) if result.prompt and not chat else self.tokenizer.decode(ids)

    def _encode(self, prompt: str, index: int, sampling: Sampling, chat: bool, thinks: bool = True) -> list[int]:
        check_prompt(prompt)
        ids = (
            self.chat_ids([{"role": "user", "content": prompt}], thinks) if chat else self.tokenizer.prompt_ids(prompt)
        )
        for limit, what in ((self.context, "the model's context"), (self._cache_tokens, "the cache (--cache-tokens)")):
            if len(ids) + sampling.max_new_tokens > limit:
                raise InputError(
                    f"Prompt {index + 1} is too long: {len(ids):,} tokens and {sampling.max_new_tokens:,} new "
                    "ones exceed "
                    f"{what} of {limit:,}. Shorten it, or lower --max-new-tokens."
                )
        return ids

    @torch.no_grad()
    def _decode(
        self,
        prompts: list[list[int]],
        results: list[Completion],
        numbers: list[int],
        sampling: Sampling,
        chat: bool = False,
    ) -> Iterator[None]:
        """Prefill the left-padded prompts, then decode, yielding after each token until all have finished."""
        if not self._uses_pool:
            for ids, result, number in zip(prompts, results, numbers, strict=True):
                self._decode_in_stock(ids, result, number, sampling, chat)
            yield
            return
        device, width, head = self.model.device, len(prompts[0]), Head.of(self.model.config)
        firsts = torch.tensor([width - len(ids) for ids in prompts], device=device)
        tokens = torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts], device=device)
        memory = self._pool.lend(len(prompts), width + sampling.max_new_tokens)
        last = self._prefill(prompts, tokens, firsts, memory)
        for count in range(sampling.max_new_tokens):
            chosen = self._pick(head.logits(self.model.lm_head, last), numbers, count, sampling)
            for result, token in zip(results, chosen.tolist(), strict=True):
                if not result.finish_reason:
                    self._extend(result, token, sampling, chat)
            yield
            if all(result.finish_reason for result in results):
                return
            last = self._forward(chosen[:, None], width + count, firsts, memory)

    def _prefill(
        self, prompts: list[list[int]], tokens: torch.Tensor, firsts: torch.Tensor, memory: torch.Tensor
    ) -> torch.Tensor:
        """Fill the cache, and return each prompt's last hidden state. An opening that all share is read once."""
        width = len(prompts[0])

        def read(rows: slice, first: int) -> torch.Tensor:
            for start in range(first, width, _PASS_TOKENS):
                last = self._forward(
                    tokens[rows, start : start + _PASS_TOKENS], start, firsts[rows], memory[:, :, rows]
                )
            return last

        shared = len(os.path.commonprefix([ids[:-1] for ids in prompts]))  # type: ignore[type-var]
        hidden, row = [read(slice(0, 1), 0)], 1
        for other, ids in enumerate(prompts[1:], 1):
            memory[:, :, other].narrow(-2, width - len(ids), shared).copy_(memory[:, :, 0, :, :shared])
        while row < len(prompts):
            # Rows are sorted by length, so prefilling a few at a time wastes little on padding.
            rows = slice(row, row + max(1, _PASS_TOKENS // (len(prompts[row]) - shared)))
            hidden.append(read(rows, width - len(prompts[row]) + shared))
            row = rows.stop
        return torch.cat(hidden)

    def _decode_in_stock(self, ids: list[int], result: Completion, number: int, sampling: Sampling, chat: bool) -> None:
        """For a family that Nexa has not tested: the model's own cache and loop, with Nexa's choice of each token."""

        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            chosen = self._pick(logits, [number], len(result.token_ids), sampling)
            if not result.finish_reason:
                self._extend(result, int(chosen), sampling, chat)
            return forcing(logits, chosen)

        tokens = torch.tensor([ids], device=self.model.device)
        self.model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=sampling.max_new_tokens,
            eos_token_id=self.tokenizer.stop_ids,
            pad_token_id=self.tokenizer.end_id,
            logits_processor=[choose],
            stopping_criteria=[lambda *_, **__: bool(result.finish_reason)],
        )

    def _pick(self, logits: torch.Tensor, numbers: list[int], count: int, sampling: Sampling) -> torch.Tensor:
        draws = torch.tensor([key64(sampling.seed, number, count) / 2**64 for number in numbers])
        return pick(logits[:, : self.tokenizer.size], sampling, draws)

    def _forward(self, tokens: torch.Tensor, start: int, firsts: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
        columns = torch.arange(start + tokens.shape[1], device=tokens.device)
        new = columns[start:, None]
        visible = ((columns >= firsts[:, None, None, None]) & (columns <= new)) | (columns == new)
        positions = (columns[start:] - firsts[:, None]).clamp(min=0)
        outputs = self.model.model(
            tokens, position_ids=positions, use_cache=False, memory=memory, start=start, visible=visible
        )
        return outputs.last_hidden_state[:, -1].clone()

    def _extend(self, result: Completion, token: int, sampling: Sampling, chat: bool) -> None:
        result.token_ids.append(token)
        is_full = len(result.token_ids) == sampling.max_new_tokens
        reason = "end" if token in self.tokenizer.stop_ids else ("length" if is_full else "")
        if reason or sampling.stop:
            result.completion, stopped = cut_at_stop(self._text(result, chat), sampling.stop)
            result.finish_reason = "stop" if stopped else reason


class Conversation:
    """Keeps the turns so far. `notify` is told when some are dropped, or a reply is cut short."""

    def __init__(
        self, generator: Generator, sampling: Sampling, system: str | None, notify: Callable[[str], None]
    ) -> None:
        self._generator, self._sampling, self._notify = generator, sampling, notify
        self._system = [{"role": "system", "content": system}] if system else []
        self._count = 0
        self.turns: list[dict[str, str]] = []

    def reply(self, text: str, in_full: str = "") -> Iterator[str]:
        """Yield the reply in pieces. If the caller stops early, the part so far is what the model has said.

        The model reads `in_full` in place of the text, if that is given, but for this reply alone.
        """
        room, wanted = self._generator.context, self._sampling.max_new_tokens
        turns = [*self.turns, {"role": "user", "content": in_full or text}]
        while len(ids := self._generator.chat_ids(self._system + turns)) > room - min(wanted, room // 2) and turns[1:]:
            turns = turns[2:]
        if len(ids) >= room:
            raise InputError(f"The message takes {len(ids):,} tokens, and the model's context is {room:,}. Shorten it.")
        if dropped := (len(self.turns) + 1 - len(turns)) // 2:
            self._notify(f"The context is full, so the model forgets the oldest {dropped} exchange(s).")
        sampling = replace(self._sampling, max_new_tokens=min(wanted, room - len(ids)))
        result, answer = Completion(text), {"role": "assistant", "content": ""}
        self.turns, self._count = [*turns[:-1], {"role": "user", "content": text}, answer], self._count + 1
        for piece in self._generator.stream_reply(ids, result, self._count - 1, sampling, chat=True):
            answer["content"] += piece
            yield piece
        yield "\n"
        if result.finish_reason == "length":
            limit = "--max-new-tokens" if sampling.max_new_tokens == wanted else "the end of the context"
            self._notify(f"The reply was cut short by {limit}.")
