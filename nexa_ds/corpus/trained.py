"""Find the documents that a model has been trained on, under whatever name or in whatever form.

Documents' ids and grams are stored in files of 64-bit numbers, which end with their own checksum. A record of trained
text is such a file, or a corpus without sketches, whose text is then decoded.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
from xxhash import xxh3_64

from nexa_ds.corpus.blocks import DamagedCorpus
from nexa_ds.corpus.manifest import CorpusManifest, read_corpus_manifest
from nexa_ds.corpus.sketches import Hashes, Overlap, Sketches, sketch
from nexa_ds.corpus.store import Shard
from nexa_ds.storage.files import replacing
from nexa_ds.tokenizer.chat import Span
from nexa_ds.tokenizer.encoding import UNTRAINED, Document
from nexa_ds.tokenizer.tokenizer import Tokenizer, load_tokenizer

TRAINED = "trained.grams"
_AT_ONCE = 2**21
MOST_DECODED_TOKENS = 2**28  # a few minutes' work, which the other ranks can wait for
_DECODED_AT_ONCE = 256


def write_numbers(path: Path, blocks: Iterable[np.ndarray]) -> None:
    checksum = xxh3_64()
    with replacing(path) as draft, open(draft, "wb") as file:
        for block in blocks:
            data = block.astype("<u8").tobytes()
            checksum.update(data)
            file.write(data)
        file.write(checksum.digest())


def read_numbers(path: Path) -> Iterator[np.ndarray]:
    """Yield a file's numbers in blocks. After the last, it raises if they were not those written."""
    if not path.is_file() or (size := path.stat().st_size) % 8:
        raise DamagedCorpus.at(path, "is missing or has the wrong size")
    checksum = xxh3_64()
    with open(path, "rb") as file:
        for start in range(0, size - 8, 8 * _AT_ONCE):
            data = file.read(min(8 * _AT_ONCE, size - 8 - start))
            checksum.update(data)
            yield np.frombuffer(data, "<u8")
        if file.read() != checksum.digest():
            raise DamagedCorpus.at(path, "fails its checksum")


def read_all(path: Path) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.uint64), *read_numbers(path)])


def write_trained(path: Path, trained: Iterable[Hashes], limit: int) -> None:
    """Store the hashes up to `limit`, after the limit itself."""
    write_numbers(path, chain([np.array([limit], np.uint64)], (one.values[one.values <= limit] for one in trained)))


def read_trained(path: Path) -> Iterator[Hashes]:
    limit = None
    for block in read_numbers(path):
        if limit is None:
            limit, block = max(1, int(block[0])), block[1:]
        yield Hashes(block, limit)


def write_sketches(stem: Path, sketches: Sketches) -> None:
    write_numbers(stem.with_suffix(".ids"), [sketches.ids])
    write_numbers(stem.with_suffix(".grams"), [sketches.counts, sketches.grams])


def read_sketches(stem: Path) -> Sketches:
    ids, numbers = read_all(stem.with_suffix(".ids")), read_all(stem.with_suffix(".grams"))
    return Sketches(ids, numbers[: len(ids)].astype(np.int64), numbers[len(ids) :])


def hash_files_of(manifest: CorpusManifest) -> list[str]:
    """The names of a corpus's files of this kind."""
    if not manifest.sketches:
        return []
    stems = [entry.shard for entry in manifest.shards]
    return [
        TRAINED,
        *(f"{stem}.ids" for stem in stems),
        *(f"{stem}.grams" for stem in stems if not stem.endswith("train")),
    ]


def record_of(part: Path) -> Path | None:
    """The record of a corpus's training split. One without sketches has none if it is too large to decode."""
    manifest = read_corpus_manifest(part)
    if manifest.sketches:
        if not (part / TRAINED).is_file():
            raise DamagedCorpus.at(part / TRAINED, "is missing")
        return part / TRAINED
    return part if manifest.tokens <= MOST_DECODED_TOKENS else None


def read_record(record: Path) -> Iterator[Hashes]:
    if not record.is_dir():
        yield from read_trained(record)
        return
    manifest, tokenizer = read_corpus_manifest(record), load_tokenizer(record)
    for entry in manifest.domains.values():
        if entry.train.tokens:
            shard = Shard(record, entry.train, manifest.dtype)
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

    documents = shard.documents()
    while some := [decoded(*one) for one in islice(documents, _DECODED_AT_ONCE)]:
        yield sketch(some)[0]
