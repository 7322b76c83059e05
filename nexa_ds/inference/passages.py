"""Stream a corpus's text to a model under evaluation, in that model's own tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from nexa_ds.corpus.chat import Span
from nexa_ds.corpus.chunks import IGNORED, Chunk, _chunks_of
from nexa_ds.corpus.encoding import Encoded, Encoder
from nexa_ds.corpus.fields import Document
from nexa_ds.corpus.locate import _check_tokenizer
from nexa_ds.corpus.matching import _difference
from nexa_ds.corpus.store import Corpus, Split, _read_manifest
from nexa_ds.corpus.tokenizer import Tokenizer
from nexa_ds.dispatch.order import _sampled_chunks


def _passages(
    corpus: Corpus,
    splits: Sequence[str],
    tokenizer: Tokenizer,
    owner: object,
    seq_len: int,
    sample: tuple[int, int] | None,
) -> Iterator[tuple[int, Chunk]]:
    """Yield chunks of up to `seq_len`, each with the number of its passage: a document, or a sampled part of one.

    `sample` is the tokens to take of each domain, and the length of a part, both in the corpus's own tokens. So models
    with different tokenizers get the same text.
    """
    by_split = zip(*(corpus._shards[name] for name in splits), strict=True)
    shards = [[shard for own in both for shard in own] for both in by_split]
    is_alike = not any(_difference(path, _read_manifest(path), tokenizer) for path in corpus.paths)
    if not is_alike and any(shard._has_conversations for own in shards for shard in own):
        _check_tokenizer(corpus.paths, tokenizer, owner)  # a conversation's roles cannot be read back from its tokens
    convert = None if is_alike else _encoding_again(corpus.tokenizer, tokenizer)

    def cut(domain: int, tokens: np.ndarray, marks: np.ndarray, keeps_prompts: bool) -> Iterator[Chunk]:
        tokens, marks = convert(tokens) if convert else (tokens, marks)
        return _chunks_of(domain, tokens, marks, seq_len, keeps_prompts)

    def cut_again(part: Chunk) -> Iterator[Chunk]:
        last = part.labels[-1:][part.labels[-1:] != IGNORED]
        return cut(part.domain, np.append(part.tokens, last), np.append(part.marks, np.zeros_like(last, "u1")), False)

    passages: Iterator[Iterable[Chunk]]
    if sample:
        parts = _sampled_chunks(Split(shards, sample[1]), sample[0])
        passages = ([part] if is_alike and len(part.tokens) <= seq_len else cut_again(part) for part in parts)
    else:
        passages = (
            cut(domain, tokens, marks, shard._keeps_prompts)
            for domain, own in enumerate(shards)
            for shard in own
            for tokens, marks in shard._documents()
        )
    return ((number, chunk) for number, chunks in enumerate(passages) for chunk in chunks)


def _encoding_again(source: Tokenizer, target: Tokenizer) -> Callable[[np.ndarray], Encoded]:
    encoder = Encoder(target)

    def convert(tokens: np.ndarray) -> Encoded:
        ((ids, marks),) = encoder.encode([Document((Span(source.decode(tokens.tolist()), True),), "")])
        return (ids, marks) if tokens[-1] == source.end_id else (ids[:-1], marks[:-1])

    return convert
