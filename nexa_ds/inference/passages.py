"""Give each model under evaluation the same text, cut in the same places, in that model's own tokens.

A document that all models encode alike is cut as in training. Any other is cut as text, into pieces that fit every
model. A piece is scored from the first place at which all their tokens end, so that all predict the same bytes.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from itertools import pairwise

import numpy as np

from nexa_ds.corpus.chunks import IGNORED, Chunk, chunks_of, make_chunk, next_cut
from nexa_ds.corpus.manifest import encoding_difference, read_corpus_manifest
from nexa_ds.corpus.store import Shard, Split
from nexa_ds.corpus.trained import ids_of
from nexa_ds.dispatch.order import validation_chunks
from nexa_ds.errors import InputError
from nexa_ds.inference.eval_text import SPLITS, EvalText, shards_by_domain
from nexa_ds.inference.models import EvaluatedModel
from nexa_ds.terminal import say
from nexa_ds.tokenizer.chat import Span
from nexa_ds.tokenizer.encoding import UNTRAINED, Document, Encoded, Encoder

_SPELLED = re.compile(r"[A-Z*.-]+")
_Key = tuple[int, int]  # a document's id, and how many before it have the same


class _Reader:
    """How one model encodes the text."""

    def __init__(self, model: EvaluatedModel, text: EvalText) -> None:
        self.model, self._text = model, text
        self.is_alike = not any(
            encoding_difference(path, read_corpus_manifest(path), model.tokenizer) for path in text.corpus.paths
        )

    def reads_as_stored(self, is_spelled: bool) -> bool:
        """Nexa spells a sequence out by residue, which a model that it has not trained does not expect."""
        return self.is_alike and (self.model.is_nexas or not is_spelled)

    def document(self, text: str, is_spelled: bool) -> Encoded:
        residues = is_spelled and self.model.is_nexas
        return self._encoder.encode([Document((Span(text, True),), "", residues=residues)])[0]

    def piece(self, text: str, is_spelled: bool) -> tuple[np.ndarray, np.ndarray]:
        """A text's ids, and the character at which each ends. That is -1 for one that ends within a character."""
        if is_spelled and self.model.is_nexas:
            return self._encoder.spell(text), np.arange(1, len(text) + 1)
        encoding = self.model.tokenizer.backend.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        return np.array(encoding.ids, np.int64), np.where(np.append(starts[1:], ends[-1:]) < ends, -1, ends)

    def conversation(self, key: _Key) -> Encoded | None:
        """None if its chat template could not format it."""
        shard, index = self._conversations.get(key, (None, 0))
        return shard.document(index) if shard else None

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.model.tokenizer)

    @cached_property
    def _conversations(self) -> dict[_Key, tuple[Shard, int]]:
        by_domain = shards_by_domain(self._text.encoded_for(self.model), SPLITS["all"])
        shards = [shard for own in by_domain.values() for shard in own if shard.has_conversations]
        return {key: (shard, index) for shard in shards for index, key in enumerate(_keys_of(shard))}


class Passages:
    """The text for a comparison of `models`, in chunks of up to `seq_len`. `sample` is in tokens of each domain."""

    def __init__(self, text: EvalText, models: Sequence[EvaluatedModel], seq_len: int, sample: int | None) -> None:
        self.domains, self._shards = list(text.shards), list(text.shards.values())
        self._tokenizer, self._seq_len, self._sample = text.corpus.tokenizer, seq_len, sample
        self._readers = [_Reader(model, text) for model in models]
        self._too_long: Counter[str] = Counter()
        unlike = [reader.model.name for reader in self._readers if not reader.is_alike]
        has_conversations = any(shard.has_conversations for own in self._shards for shard in own)
        if unlike and has_conversations and (sample or not text.is_raw):
            raise InputError(
                f"The conversations were encoded with another chat template or tokenizer than that of {unlike[0]}, "
                "and their roles cannot be read back. "
                + ("Leave out --tokens-per-domain." if text.is_raw else "Give --data the raw files.")
            )

    def of(self, model: int) -> Iterator[tuple[int, Chunk]]:
        """Yield a model's chunks, each with the number of its passage: a document, or a sampled part of one."""
        tokenizer, name = self._readers[model].model.tokenizer, self._readers[model].model.name
        unknown_token = getattr(tokenizer.backend.model, "unk_token", None) or tokenizer.named_tokens.get(
            "unk_token", ""
        )
        unknown_id, unknown = tokenizer.backend.token_to_id(unknown_token), 0
        for number, chunks in enumerate(self._sampled(model) if self._sample else self._whole(model)):
            for chunk in chunks:
                unknown += int((chunk.labels == unknown_id).sum())
                yield number, chunk
        for fate, count in self._too_long.items() if model == 0 else ():
            say(f"{count:,} conversation(s) are over {self._seq_len:,} tokens, and are {fate} for every model.")
        if unknown and unknown_id != tokenizer.end_id:
            say(f"Warning: {name} has no token for {unknown:,} piece(s) of text, and is not scored on them.")

    def _whole(self, model: int) -> Iterator[Iterator[Chunk]]:
        for domain, own in enumerate(self._shards):
            for shard in own:
                keys = [] if all(reader.is_alike for reader in self._readers) else _keys_of(shard)
                for index, (tokens, marks) in enumerate(shard.documents()):
                    if index in shard.skipped:
                        continue
                    if marks.max() < UNTRAINED:
                        yield self._text(model, domain, tokens, marks)
                    elif keys:
                        yield self._conversation(model, domain, (tokens, marks), keys[index])
                    else:
                        if shard.keeps_prompts and len(tokens) > self._seq_len:
                            self._too_long["cut there"] += 1
                        yield chunks_of(domain, tokens, marks, self._seq_len, shard.keeps_prompts)

    def _sampled(self, model: int) -> Iterator[Iterator[Chunk]]:
        for part in validation_chunks(Split(self._shards, self._seq_len), self._sample):
            is_spelled = self._is_spelled(part.tokens)
            if all(reader.reads_as_stored(is_spelled) for reader in self._readers):
                yield iter([part])
            else:
                last = part.labels[-1:][part.labels[-1:] != IGNORED]
                marks = np.append(part.marks, np.zeros_like(last, np.uint8))
                yield self._text(model, part.domain, np.append(part.tokens, last), marks)

    def _conversation(self, model: int, domain: int, stored: Encoded, key: _Key) -> Iterator[Chunk]:
        """Templates would cut a conversation in different places, so it counts only if it fits every model."""
        each = [stored if reader.is_alike else reader.conversation(key) for reader in self._readers]
        if (own := each[model]) and all(one and len(one[0]) <= self._seq_len for one in each):
            yield make_chunk(domain, *own, len(own[0]))
        else:
            self._too_long["left out"] += 1

    def _text(self, model: int, domain: int, tokens: np.ndarray, marks: np.ndarray) -> Iterator[Chunk]:
        is_spelled, has_end = self._is_spelled(tokens), tokens[-1] == self._tokenizer.end_id
        if all(reader.reads_as_stored(is_spelled) for reader in self._readers):
            return chunks_of(domain, tokens, marks, self._seq_len, False)
        text = self._decoded(tokens)
        each = [reader.document(text, is_spelled) for reader in self._readers]
        if not all(np.array_equal(one[0], other[0]) for one, other in pairwise(each)):
            return self._pieces(model, domain, tokens, marks)
        ids, own_marks = each[model]
        length = len(ids) if has_end else len(ids) - 1
        return chunks_of(domain, ids[:length], own_marks[:length], self._seq_len, False)

    def _pieces(self, model: int, domain: int, tokens: np.ndarray, marks: np.ndarray) -> Iterator[Chunk]:
        tokenizer, is_spelled = self._readers[model].model.tokenizer, self._is_spelled(tokens)
        start, length = 0, self._seq_len
        while start < len(tokens):
            stop = next_cut(marks, start, len(tokens), length)
            each = [reader.piece(self._decoded(tokens[start:stop]), is_spelled) for reader in self._readers]
            longest = 1 + max(len(ids) for ids, _ in each)  # with a start token
            if longest > self._seq_len and stop - start > 1:
                length = max(1, (stop - start) * self._seq_len // longest)
                continue
            shared = reduce(np.intersect1d, (ends[ends > 0] for _, ends in each))
            if len(shared) > 1:
                ids, ends = each[model]
                given = len(tokenizer.start_ids) + np.flatnonzero(ends == shared[0])[-1] + 1
                end = [tokenizer.end_id] if tokens[stop - 1] == self._tokenizer.end_id else []
                whole = np.array([*tokenizer.start_ids, *ids, *end])
                yield make_chunk(domain, whole, np.where(np.arange(len(whole)) < given, UNTRAINED, 0), len(whole) - 1)
            start, length = stop, 2 * self._seq_len  # the corpus's own tokens may be shorter than any model's

    def _decoded(self, tokens: np.ndarray) -> str:
        return self._tokenizer.decode(tokens.tolist()).strip("\ufffd")  # a part may begin or end within a character

    def _is_spelled(self, tokens: np.ndarray) -> bool:
        start = self._tokenizer.decode(tokens[:64].tolist())
        return bool(_SPELLED.fullmatch(start) and _SPELLED.fullmatch(self._decoded(tokens)))


def _keys_of(shard: Shard) -> list[_Key]:
    ids, seen, keys = ids_of(shard), Counter[int](), []
    for one in [] if ids is None else ids.tolist():
        keys.append((one, seen[one]))
        seen[one] += 1
    return keys
