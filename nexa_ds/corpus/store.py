"""Read a prepared (tokenized) corpus. Opening it reads only manifests, whatever its size."""

import hashlib
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from nexa_ds.corpus.blocks import Budget, DamagedCorpus, StoredArray, concatenated_ranges
from nexa_ds.corpus.checksums import ChecksumPart, files_of
from nexa_ds.corpus.chunks import Chunk, chunks_of
from nexa_ds.corpus.manifest import (
    CHECKSUMS,
    ShardEntry,
    check_alike,
    check_parts,
    check_tokenizer_files,
    read_corpus_manifest,
)
from nexa_ds.errors import InputError
from nexa_ds.storage.files import mend_publication
from nexa_ds.tokenizer.encoding import UNTRAINED
from nexa_ds.tokenizer.tokenizer import Tokenizer, load_tokenizer

_SAMPLE_BYTES = 2**15
_ENDS_AT_ONCE = 2**16
_PROBES = 16  # documents of a shard whose manifest does not say if it holds conversations
_ROW_TOKENS = 64  # many ranges are copied as whole rows, which is faster than picking elements
SPLITS = ("train", "validation")


def is_corpus(path: Path) -> bool:
    """Whether `path` itself holds a prepared corpus."""
    return (path / "manifest.json").is_file() and (path / "tokenizer.json").is_file()


def corpus_parts(path: Path) -> list[Path]:
    """List the prepared corpus at `path`, or the parts within it. Empty for raw input."""
    mend_publication(path)
    if is_corpus(path):
        return [path]
    for replaced in path.glob(".part-*.replaced"):
        mend_publication(path / replaced.stem[1:])
    drafts = [path, path.with_name(path.name + ".partial")] if path.name else [path]
    for draft in (*drafts, *path.glob("part-*.partial")):
        is_replacing = draft != path and is_corpus(draft.with_suffix(""))
        if (draft / "job.json").exists() and draft.name.endswith(".partial") and not is_replacing:
            raise InputError(f"{draft} is only half written. Run the same `nexa prepare` again to finish it.")
    for name in ("manifest.json", "tokenizer.json") if (path / CHECKSUMS).exists() else ():
        if not (path / name).exists():
            raise DamagedCorpus.at(path / name, "is missing")
    return sorted(part for part in path.glob("part-*") if is_corpus(part) and part.suffix != ".partial")


def check_size(directory: Path, name: str, dtype: str, length: int) -> None:
    try:
        size = os.stat(f"{directory}/{name}").st_size
    except FileNotFoundError:
        size = -1
    if size != length * np.dtype(dtype).itemsize or not length:
        raise DamagedCorpus.at(directory / name, "is missing or has the wrong size")


class Shard:
    """The concatenated documents of one domain and split. With `part`, what is read is checked."""

    def __init__(self, directory: Path, entry: ShardEntry, dtype: str, part: ChecksumPart | None = None) -> None:
        self.length: int = entry.tokens
        self.keeps_prompts: bool = entry.conversations  # without the flag, they are cut like any text
        self.stem, self.is_sketched = directory / entry.shard, bool(part and part.is_sketched)
        self.passages: int = entry.passages
        self.skipped: frozenset[int] = frozenset()  # documents that evaluations pass over, as they were trained on
        self._directory, self._part, self._files = directory, part, files_of(entry, dtype)
        self.long_conversations: dict[int, tuple[int, ...]] = {}  # counted by `conversations.py`, for each seq_len
        self.may_be_masked: bool = entry.masked or not entry.identity
        if entry.identity:
            vars(self).update(identity=entry.identity, has_conversations=self.keeps_prompts)
        for file in self._files:
            check_size(directory, *file)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "arrays"}

    @cached_property
    def arrays(self) -> list[StoredArray]:
        """Tokens, marks, and the offset at which each document ends."""
        if self._part:
            return [self._part.array(*file) for file in self._files]
        budget = Budget()
        return [StoredArray(self._directory / name, dtype, length, budget) for name, dtype, length in self._files]

    @cached_property
    def identity(self) -> str:
        """A name for the text, the same in any corpus: a hash of its sizes, and of its first and last tokens."""
        digest = hashlib.sha256(str(self.length).encode())
        for array in self.arrays:
            count = _SAMPLE_BYTES // array.dtype.itemsize
            digest.update(f"{len(array)}".encode() + array[:count].tobytes() + array[-count:].tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def has_conversations(self) -> bool:
        if self.keeps_prompts:
            return True
        _, marks, ends = self.arrays
        starts = np.append(0, ends[: min(_PROBES, len(ends) - 1)])
        return bool((marks.take(starts) >= UNTRAINED).any())

    def read_slot(self, domain: int, slot: int, seq_len: int) -> list[Chunk]:
        """Read the chunks that start in the `slot`-th window of `seq_len` tokens."""
        tokens, marks, ends = self.arrays
        window = range(slot * seq_len, min((slot + 1) * seq_len, self.length))
        first, last = ends.count_up_to(np.array([window.start, window.stop - 1])).tolist()
        edges = ([0] if not first else []) + ends[max(0, first - 1) : last + 1].tolist()
        return [
            chunk
            for index, document in enumerate(pairwise(edges), first)
            if index not in self.skipped
            for chunk in chunks_of(domain, tokens, marks, seq_len, self.keeps_prompts, range(*document), window)
        ]

    def read_marks(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Read many ranges into one array, with gaps between. Returns where each starts in it, and the marks."""
        places, firsts, counts = _covering_rows(starts, lengths)
        return places, _read_rows(self.arrays[1], firsts, counts)

    def read_text(
        self, starts: np.ndarray, lengths: np.ndarray, boundaries: bool = True
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `read_marks`, with the tokens before the marks. Without `boundaries`, marks may hold only the mask."""
        places, firsts, counts = _covering_rows(starts, lengths)
        tokens = _read_rows(self.arrays[0], firsts, counts)
        if boundaries or self.may_be_masked:
            return places, tokens, _read_rows(self.arrays[1], firsts, counts)
        return places, tokens, np.zeros(len(tokens), np.uint8)

    def bounds(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the documents' starts and ends, many at a time."""
        ends, start = self.arrays[2], 0
        for first in range(0, len(ends), _ENDS_AT_ONCE):
            own = ends[first : first + _ENDS_AT_ONCE]
            yield np.append(start, own[:-1]), own
            start = own[-1]

    def document(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """One document's tokens and marks."""
        tokens, marks, ends = self.arrays
        own = slice(int(ends[index - 1]) if index else 0, int(ends[index]))
        return tokens[own], marks[own]

    def documents(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each document's tokens and marks."""
        tokens, marks, _ = self.arrays
        bounds = (pair for starts, ends in self.bounds() for pair in zip(starts.tolist(), ends.tolist(), strict=True))
        for start, end in bounds:
            yield tokens[start:end], marks[start:end]


class Split:
    """The training or validation data at one `seq_len`.

    A domain's tokens are divided into slots: fixed windows of `seq_len` tokens. A chunk belongs to the slot in which it
    starts. Slots are the unit of shuffling and reading, since their number is known without reading the text.
    """

    def __init__(self, shards: list[list[Shard]], seq_len: int) -> None:
        self.by_domain, self.seq_len = shards, seq_len
        self._firsts = [[0, *accumulate(-(-shard.length // seq_len) for shard in own)] for own in shards]
        self.slots = [firsts[-1] for firsts in self._firsts]
        self.tokens = [sum(shard.length for shard in own) for own in shards]
        self.shards = [shard for own in shards for shard in own]
        self._first_shards = [0, *accumulate(map(len, shards))]

    @property
    def identities(self) -> list[dict[str, int]]:
        """For each domain, its shards' lengths by their identity. Copies of one shard are numbered."""
        domains: list[dict[str, int]] = []
        for own in self.by_domain:
            copies: Counter[str] = Counter()
            domains.append({})
            for shard in own:
                domains[-1][shard.identity + "+" * copies[shard.identity]] = shard.length
                copies[shard.identity] += 1
        return domains

    def find_slots(self, domain: int, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of a domain's slots, its shard's index in `shards`, and its number within that shard."""
        firsts = np.array(self._firsts[domain])
        indices = firsts.searchsorted(slots, side="right") - 1
        return self._first_shards[domain] + indices, slots - firsts[indices]

    def read_slot(self, domain: int, slot: int) -> list[Chunk]:
        """Read the chunks that start in one of a domain's slots."""
        index = bisect_right(self._firsts[domain], slot) - 1
        return self.by_domain[domain][index].read_slot(domain, slot - self._firsts[domain][index], self.seq_len)


class Corpus:
    """One or more prepared corpora that share a tokenizer, read as one."""

    def __init__(self, paths: Sequence[Path]) -> None:
        for path in paths:
            if not corpus_parts(path):
                raise InputError(f"{path} is not a prepared corpus. Make one with `nexa prepare INPUT --out {path}`.")
        found = {part.resolve(): read_corpus_manifest(part) for path in paths for part in corpus_parts(path)}
        parts = sorted(found.items(), key=lambda item: (item[1].part, item[1].fingerprint))
        check_parts(parts)
        check_alike(parts)
        budget = Budget()
        self.parts = {path: ChecksumPart(path, manifest, budget) for path, manifest in parts}
        self.paths = [path for path, _ in parts]
        self.domains: list[str] = sorted({name for _, manifest in parts for name in manifest.domains})
        self.tokens: int = sum(manifest.tokens for _, manifest in parts)
        self.tokenizer_fingerprint: str = parts[0][1].tokenizer_fingerprint
        self.fingerprint = hashlib.sha256("".join(manifest.fingerprint for _, manifest in parts).encode()).hexdigest()
        self.shards = {
            split: [
                [
                    Shard(path, getattr(manifest.domains[name], split), manifest.dtype, self.parts[path])
                    for path, manifest in parts
                    if name in manifest.domains and getattr(manifest.domains[name], split).tokens
                ]
                for name in self.domains
            ]
            for split in ("train", "validation")
        }
        self.test_shards: dict[str, list[Shard]] = {}  # by domain, which may have no other split
        for path, manifest in parts:
            for name, entry in manifest.test.items():
                self.test_shards.setdefault(name, []).append(Shard(path, entry, manifest.dtype, self.parts[path]))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        check_tokenizer_files(self.paths[0])
        tokenizer = load_tokenizer(self.paths[0])
        if tokenizer.fingerprint != self.tokenizer_fingerprint:
            raise InputError(f"{self.paths[0]}/tokenizer.json is not the one the corpus was made with. Restore it.")
        return tokenizer

    def split(self, name: str, seq_len: int) -> Split:
        return Split(self.shards[name], seq_len)

    def documents(self, split: str) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each document's domain and tokens, including the end token."""
        for name, shards in zip(self.domains, self.shards[split], strict=True):
            for shard in shards:
                yield from ((name, tokens) for tokens, _ in shard.documents())


def _covering_rows(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each range starts once its rows are laid end to end with the others', its first row, and its rows."""
    firsts, within = np.divmod(starts, _ROW_TOKENS)
    counts = (within + lengths + (_ROW_TOKENS - 1)) // _ROW_TOKENS
    return (counts.cumsum() - counts) * _ROW_TOKENS + within, firsts, counts


def _read_rows(array: StoredArray, firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    places, values = array.covering(firsts * _ROW_TOKENS, counts * _ROW_TOKENS)
    return values.reshape(-1, _ROW_TOKENS).take(concatenated_ranges(places // _ROW_TOKENS, counts), axis=0).ravel()
