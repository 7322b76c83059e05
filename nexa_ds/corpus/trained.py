"""Find the documents of a corpus that a model has been trained on, under whatever name or in whatever form.

A record of trained text is a file of hashes, or a corpus without sketches, whose text is then decoded.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from nexa_ds.corpus.boundaries import UNTRAINED
from nexa_ds.corpus.chat import Span
from nexa_ds.corpus.encoding import Document
from nexa_ds.corpus.hash_files import TRAINED, read_all, read_sketches, read_trained
from nexa_ds.corpus.manifest import _read_manifest
from nexa_ds.corpus.sketches import Hashes, Overlap, Sketches, sketch
from nexa_ds.corpus.store import Shard
from nexa_ds.corpus.tokenizer import Tokenizer, load_tokenizer

MOST_DECODED_TOKENS = 2**28  # a few minutes' work, which the other ranks can wait for
_DECODED_AT_ONCE = 256


def record_of(part: Path) -> Path | None:
    """The record of a corpus's training split. One without sketches has none if it is too large to decode."""
    manifest = _read_manifest(part)
    if manifest.get("sketches"):
        return part / TRAINED
    return part if manifest["tokens"] <= MOST_DECODED_TOKENS else None


def read_record(record: Path) -> Iterator[Hashes]:
    if not record.is_dir():
        yield from read_trained(record)
        return
    manifest, tokenizer = _read_manifest(record), load_tokenizer(record)
    for entry in manifest["domains"].values():
        if entry["train"]["tokens"]:
            shard = Shard(record, entry["train"], manifest["dtype"])
            yield from (sketches.hashes() for sketches in _decoded_sketches(shard, tokenizer))


def find_trained(shards: Sequence[Shard], tokenizer: Tokenizer, records: Iterable[Path]) -> list[np.ndarray]:
    """For each shard, which of its documents were trained on, or share too much text with one that was."""
    sketches = [_sketches_of(shard, tokenizer) for shard in shards]
    overlap = Overlap(Sketches.joined(sketches))
    for record in records:
        overlap.add(read_record(record))
    return np.split(overlap.trained(), np.cumsum([len(own.ids) for own in sketches]))[:-1]


def ids_of(shard: Shard) -> np.ndarray | None:
    """Each document's id, if the corpus stores them."""
    return read_all(shard.stem.with_suffix(".ids")) if shard.is_sketched else None


def _sketches_of(shard: Shard, tokenizer: Tokenizer) -> Sketches:
    if shard.is_sketched and not shard.stem.name.endswith("train"):
        return read_sketches(shard.stem)
    decoded, ids = Sketches.joined(list(_decoded_sketches(shard, tokenizer))), ids_of(shard)
    return decoded if ids is None else decoded._replace(ids=ids)


def _decoded_sketches(shard: Shard, tokenizer: Tokenizer) -> Iterator[Sketches]:
    def decoded(tokens: np.ndarray, marks: np.ndarray) -> Document:
        text = tokenizer.decode(tokens.tolist())
        if marks.max() < UNTRAINED:
            return Document((Span(text, True),), "")
        replies = Span(tokenizer.decode(tokens[marks < UNTRAINED].tolist()), True)
        return Document((replies,), "", messages=({"role": "user", "content": text},))

    documents = shard._documents()
    while some := [decoded(*one) for one in islice(documents, _DECODED_AT_ONCE)]:
        yield sketch(some)[0]
