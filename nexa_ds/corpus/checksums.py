"""A corpus's checksums: one for each block of each file, in the manifest's order, after a header."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nexa_ds.corpus.blocks import _BLOCK_BYTES, _block_sums, _Budget, _DamagedCorpus, _stamp, _StoredArray
from nexa_ds.corpus.manifest import _CHECKSUMS, _HEADER, _MARK, _manifest_sum, _read_manifest, _tokenizer_sums
from nexa_ds.keys import key64
from nexa_ds.storage.files import _Descriptor, _replacing
from nexa_ds.tokenizer.encoding import SECTION, UNTRAINED

_BLOCKS_AT_ONCE = 2048
_File = tuple[str, str, int]  # its name, dtype and length


def _files_of(entry: dict[str, Any], dtype: str) -> list[_File]:
    """A shard's tokens, marks and ends."""
    stem, tokens = entry["shard"], entry["tokens"]
    return [
        (f"{stem}.tokens", dtype, tokens),
        (f"{stem}.marks", "u1", tokens),
        (f"{stem}.ends", "<i8", entry["documents"]),
    ]


class _Part:
    """One prepared folder. It opens its files as arrays that check what they read."""

    def __init__(self, path: Path, manifest: dict[str, Any], budget: _Budget) -> None:
        self.path, self.has_checksums, self._budget = path, manifest["checksums"], budget
        self._fingerprint, self._vocab_size = manifest["fingerprint"], manifest["vocab_size"]
        shards = [entry[split] for _, entry in sorted(manifest["domains"].items()) for split in ("train", "validation")]
        shards += [shard for _, shard in sorted(manifest.get("test", {}).items())]
        self.is_sketched = manifest.get("sketches", False)
        self.files = [file for shard in shards if shard["tokens"] for file in _files_of(shard, manifest["dtype"])]
        self._firsts, count = {}, _HEADER.size // 8
        for name, dtype, length in self.files:
            self._firsts[name] = count
            count += -(-length * np.dtype(dtype).itemsize // _BLOCK_BYTES)
        self._sums = _StoredArray(path / _CHECKSUMS, "<u8", count, budget)
        self._stamps: dict[str, tuple[int, int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Another node may have its own copy of the files, with other times."""
        sums = _StoredArray(self._sums.path, "<u8", len(self._sums), self._budget)
        return vars(self) | {"_sums": sums, "_stamps": {}}

    def array(self, name: str, dtype: str, length: int) -> _StoredArray:
        check = (
            partial(self._check_sums, name, self.seed(name))
            if self.has_checksums
            else partial(self._check_form, name, dtype)
        )
        return _StoredArray(self.path / name, dtype, length, self._budget, check)

    def seed(self, name: str) -> int:
        """It ties a file to its corpus, so that another's fails even with its own checksums beside it."""
        return key64(self._fingerprint, name)

    def _check_sums(self, name: str, seed: int, blocks: np.ndarray, data: memoryview, _: _Descriptor) -> None:
        if (wrong := blocks[_block_sums(data, seed) != self._sums.take(self._firsts[name] + blocks)]).size:
            raise _DamagedCorpus.at(
                self.path / name, f"does not match {_CHECKSUMS} at byte {wrong[0] * _BLOCK_BYTES:,}"
            )

    def _check_form(self, name: str, dtype: str, _: np.ndarray, data: memoryview, file: _Descriptor) -> None:
        """Without checksums, refuse a file that changes while it is in use, and values that `prepare` never writes."""
        manifest, stamp = self.path / "manifest.json", _stamp(file.number)
        if name not in self._stamps and self._stamps.get("") != (seen := _stamp(manifest)):
            if _read_manifest(self.path)["fingerprint"] != self._fingerprint:
                raise _DamagedCorpus.at(manifest, "has changed while in use")
            self._stamps[""] = seen
        if self._stamps.setdefault(name, stamp) != stamp:
            raise _DamagedCorpus.at(self.path / name, "has changed while in use")
        values = np.frombuffer(data, dtype)
        if name.endswith(".tokens"):
            whole = np.frombuffer(data, "u8", len(data) // _BLOCK_BYTES * (_BLOCK_BYTES // 8))
            is_sound = values.max() < self._vocab_size and whole.reshape(-1, _BLOCK_BYTES // 8).any(1).all()
        elif name.endswith(".marks"):
            is_sound = (values % UNTRAINED).max() <= SECTION
        else:
            is_sound = (np.diff(values, prepend=0) > 0).all()
        if not is_sound:
            raise _DamagedCorpus.at(self.path / name, "holds values that no corpus has")


def _whole_file(array: _StoredArray) -> Iterator[memoryview]:
    for first in range(0, array.blocks, _BLOCKS_AT_ONCE):
        values = array.read(np.arange(first, min(first + _BLOCKS_AT_ONCE, array.blocks)))
        yield values[: len(array) - first * _BLOCK_BYTES // values.itemsize].data.cast("B")


def _write_checksums(path: Path) -> None:
    """Write checksums.bin for the files as they are. Nothing else changes, so the corpus keeps its fingerprint."""
    manifest, budget = json.loads((path / "manifest.json").read_bytes()), _Budget()
    part = _Part(path, manifest | {"checksums": False}, budget)
    with _replacing(path / _CHECKSUMS) as draft, open(draft, "wb") as file:
        file.write(_HEADER.pack(_MARK, _manifest_sum(manifest), *_tokenizer_sums(path)))
        for name, dtype, length in part.files:
            for data in _whole_file(_StoredArray(path / name, dtype, length, budget)):
                file.write(_block_sums(data, part.seed(name)).data)
