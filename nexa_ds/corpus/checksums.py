"""A corpus's checksums: one for each block of each file, in the manifest's order, after a header."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nexa_ds.corpus.blocks import BLOCK_BYTES, Budget, DamagedCorpus, StoredArray, block_sums, file_stamp
from nexa_ds.corpus.manifest import (
    CHECKSUM_HEADER,
    CHECKSUM_MARK,
    CHECKSUMS,
    CorpusManifest,
    ShardEntry,
    manifest_sum,
    read_corpus_manifest,
    tokenizer_sums,
)
from nexa_ds.keys import key64
from nexa_ds.storage.files import Descriptor, replacing
from nexa_ds.tokenizer.encoding import SECTION, UNTRAINED

_BLOCKS_AT_ONCE = 2048
_File = tuple[str, str, int]  # its name, dtype and length


def files_of(entry: ShardEntry, dtype: str) -> list[_File]:
    """A shard's tokens, marks and ends."""
    stem, tokens = entry.shard, entry.tokens
    return [
        (f"{stem}.tokens", dtype, tokens),
        (f"{stem}.marks", "u1", tokens),
        (f"{stem}.ends", "<i8", entry.documents),
    ]


class ChecksumPart:
    """One prepared folder. It opens its files as arrays that check what they read."""

    def __init__(self, path: Path, manifest: CorpusManifest, budget: Budget) -> None:
        self.path, self.has_checksums, self._budget = path, manifest.checksums, budget
        self._fingerprint, self._vocab_size = manifest.fingerprint, manifest.vocab_size
        self.is_sketched = manifest.sketches
        self.files = [file for shard in manifest.shards for file in files_of(shard, manifest.dtype)]
        self._firsts, count = {}, CHECKSUM_HEADER.size // 8
        for name, dtype, length in self.files:
            self._firsts[name] = count
            count += -(-length * np.dtype(dtype).itemsize // BLOCK_BYTES)
        self._sums = StoredArray(path / CHECKSUMS, "<u8", count, budget)
        self._stamps: dict[str, tuple[int, int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Another node may have its own copy of the files, with other times."""
        sums = StoredArray(self._sums.path, "<u8", len(self._sums), self._budget)
        return vars(self) | {"_sums": sums, "_stamps": {}}

    def array(self, name: str, dtype: str, length: int) -> StoredArray:
        check = (
            partial(self._check_sums, name, self.seed(name))
            if self.has_checksums
            else partial(self._check_form, name, dtype)
        )
        return StoredArray(self.path / name, dtype, length, self._budget, check)

    def seed(self, name: str) -> int:
        """It ties a file to its corpus, so that another's fails even with its own checksums beside it."""
        return key64(self._fingerprint, name)

    def _check_sums(self, name: str, seed: int, blocks: np.ndarray, data: memoryview, _: Descriptor) -> None:
        if (wrong := blocks[block_sums(data, seed) != self._sums.take(self._firsts[name] + blocks)]).size:
            raise DamagedCorpus.at(self.path / name, f"does not match {CHECKSUMS} at byte {wrong[0] * BLOCK_BYTES:,}")

    def _check_form(self, name: str, dtype: str, _: np.ndarray, data: memoryview, file: Descriptor) -> None:
        """Without checksums, refuse a file that changes while it is in use, and values that `prepare` never writes."""
        manifest, stamp = self.path / "manifest.json", file_stamp(file.number)
        if name not in self._stamps and self._stamps.get("") != (seen := file_stamp(manifest)):
            if read_corpus_manifest(self.path).fingerprint != self._fingerprint:
                raise DamagedCorpus.at(manifest, "has changed while in use")
            self._stamps[""] = seen
        if self._stamps.setdefault(name, stamp) != stamp:
            raise DamagedCorpus.at(self.path / name, "has changed while in use")
        values = np.frombuffer(data, dtype)
        if name.endswith(".tokens"):
            whole = np.frombuffer(data, "u8", len(data) // BLOCK_BYTES * (BLOCK_BYTES // 8))
            is_sound = values.max() < self._vocab_size and whole.reshape(-1, BLOCK_BYTES // 8).any(1).all()
        elif name.endswith(".marks"):
            is_sound = (values % UNTRAINED).max() <= SECTION
        else:
            is_sound = (np.diff(values, prepend=0) > 0).all()
        if not is_sound:
            raise DamagedCorpus.at(self.path / name, "holds values that no corpus has")


def whole_file(array: StoredArray) -> Iterator[memoryview]:
    for first in range(0, array.blocks, _BLOCKS_AT_ONCE):
        values = array.read(np.arange(first, min(first + _BLOCKS_AT_ONCE, array.blocks)))
        yield values[: len(array) - first * BLOCK_BYTES // values.itemsize].data.cast("B")


def write_checksums(path: Path) -> None:
    """Write checksums.bin for the files as they are. Nothing else changes, so the corpus keeps its fingerprint."""
    manifest, budget = json.loads((path / "manifest.json").read_bytes()), Budget()
    part = ChecksumPart(path, CorpusManifest(**manifest | {"checksums": False}), budget)
    with replacing(path / CHECKSUMS) as draft, open(draft, "wb") as file:
        file.write(CHECKSUM_HEADER.pack(CHECKSUM_MARK, manifest_sum(manifest), *tokenizer_sums(path)))
        for name, dtype, length in part.files:
            for data in whole_file(StoredArray(path / name, dtype, length, budget)):
                file.write(block_sums(data, part.seed(name)).data)
