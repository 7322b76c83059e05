"""Stream a corpus's text to a model under evaluation, in that model's own tokens."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from nexa_ds.corpus.boundaries import UNTRAINED
from nexa_ds.corpus.chat import Span
from nexa_ds.corpus.chunks import IGNORED, Chunk, _chunks_of
from nexa_ds.corpus.encoding import Encoded, Encoder
from nexa_ds.corpus.fields import Document
from nexa_ds.corpus.manifest import _read_manifest
from nexa_ds.corpus.matching import _difference
from nexa_ds.corpus.store import Corpus, Split
from nexa_ds.dispatch.order import _sampled_chunks
from nexa_ds.errors import InputError
from nexa_ds.inference.judged import _Judged
from nexa_ds.telemetry.terminal import say

_SPELLED = re.compile(r"[A-Z*.-]+")


def _passages(
    corpus: Corpus, splits: Sequence[str], model: _Judged, name: object, seq_len: int, sample: tuple[int, int] | None
) -> Iterator[tuple[int, Chunk]]:
    """Yield chunks of up to `seq_len`, each with the number of its passage: a document, or a sampled part of one.

    `sample` is the tokens to take of each domain, and the length of a part, both in the corpus's own tokens. So models
    with different tokenizers get the same text.
    """
    by_split, tokenizer = zip(*(corpus._shards[split] for split in splits), strict=True), model.tokenizer
    shards = [[shard for own in both for shard in own] for both in by_split]
    is_alike = not any(_difference(path, _read_manifest(path), tokenizer) for path in corpus.paths)
    if not is_alike and any(shard._has_conversations for own in shards for shard in own):
        raise InputError(
            f"The conversations were encoded with another chat template or tokenizer than that of {name}, and their "
            "roles cannot be read back. Give --data the raw files, and leave out --tokens-per-domain."
        )
    encoder, shortened, unknown = cache(lambda: Encoder(tokenizer)), 0, 0
    unknown_id = tokenizer.backend.token_to_id(
        getattr(tokenizer.backend.model, "unk_token", None) or tokenizer._named.get("unk_token", "")
    )

    def encoded_again(tokens: np.ndarray) -> Encoded | None:
        """Nexa spells a sequence out by residue, which a model that it has not trained does not expect."""
        if is_alike and (model.is_nexas or not _SPELLED.fullmatch(tokenizer.decode(tokens[:64]))):
            return None
        text = corpus.tokenizer.decode(tokens.tolist()).strip("\ufffd")  # a part may begin or end within a character
        ((ids, marks),) = encoder().encode([Document((Span(text, True),), "")])
        return (ids, marks) if tokens[-1] == corpus.tokenizer.end_id else (ids[:-1], marks[:-1])

    def whole(domain: int, tokens: np.ndarray, marks: np.ndarray, keeps_prompts: bool) -> Iterator[Chunk]:
        nonlocal shortened
        shortened += bool(keeps_prompts and marks[0] >= UNTRAINED and len(tokens) > seq_len)
        tokens, marks = (marks[0] < UNTRAINED and encoded_again(tokens)) or (tokens, marks)
        return _chunks_of(domain, tokens, marks, seq_len, keeps_prompts)

    def sampled(part: Chunk) -> Iterator[Chunk]:
        last = part.labels[-1:][part.labels[-1:] != IGNORED]
        return whole(part.domain, np.append(part.tokens, last), np.append(part.marks, np.zeros_like(last, "u1")), False)

    if sample:
        parts = _sampled_chunks(Split(shards, sample[1]), sample[0])
        passages: Iterator[Iterable[Chunk]] = (
            [part] if is_alike and len(part.tokens) <= seq_len and not encoded_again(part.tokens) else sampled(part)
            for part in parts
        )
    else:
        passages = (
            whole(domain, tokens, marks, shard._keeps_prompts)
            for domain, own in enumerate(shards)
            for shard in own
            for tokens, marks in shard._documents()
        )
    for number, chunks in enumerate(passages):
        for chunk in chunks:
            unknown += int((chunk.labels == unknown_id).sum()) * (unknown_id != tokenizer.end_id)
            yield number, chunk
    if shortened:
        say(f"Warning: {shortened:,} conversation(s) are over {seq_len:,} tokens for {name}, and are cut there.")
    if unknown:
        say(f"Warning: {name} has no token for {unknown:,} piece(s) of text. They are not scored, which flatters it.")
