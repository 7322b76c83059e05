"""Files of 64-bit numbers that end with their own checksum: documents' ids, their grams, and what was trained on."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64

from nexa_ds.corpus.blocks import _DamagedCorpus
from nexa_ds.corpus.sketches import Hashes, Sketches
from nexa_ds.files import _replacing

TRAINED = "trained.grams"
_AT_ONCE = 2**21


def write_numbers(path: Path, blocks: Iterable[np.ndarray]) -> None:
    checksum = xxh3_64()
    with _replacing(path) as draft, open(draft, "wb") as file:
        for block in blocks:
            data = block.astype("<u8").tobytes()
            checksum.update(data)
            file.write(data)
        file.write(checksum.digest())


def read_numbers(path: Path) -> Iterator[np.ndarray]:
    """Yield a file's numbers in blocks. After the last, it raises if they were not those written."""
    if not path.is_file() or (size := path.stat().st_size) % 8:
        raise _DamagedCorpus.at(path, "is missing or has the wrong size")
    checksum = xxh3_64()
    with open(path, "rb") as file:
        for start in range(0, size - 8, 8 * _AT_ONCE):
            data = file.read(min(8 * _AT_ONCE, size - 8 - start))
            checksum.update(data)
            yield np.frombuffer(data, "<u8")
        if file.read() != checksum.digest():
            raise _DamagedCorpus.at(path, "fails its checksum")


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


def hash_files_of(manifest: dict[str, Any]) -> list[str]:
    """The names of a corpus's files of this kind."""
    if not manifest.get("sketches"):
        return []
    trained = [entry["train"] for entry in manifest["domains"].values()]
    held_out = [*(entry["validation"] for entry in manifest["domains"].values()), *manifest.get("test", {}).values()]
    names = [f"{shard['shard']}.ids" for shard in (*trained, *held_out) if shard["tokens"]]
    return [TRAINED, *names, *(f"{shard['shard']}.grams" for shard in held_out if shard["tokens"])]
