"""Read a prepared (tokenized, memory-mapped) corpus. Opening it reads only manifests, whatever its size."""

import hashlib
import json
import resource
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from nexa_ds.corpus.boundaries import UNTRAINED
from nexa_ds.corpus.chunks import Chunk, _chunks_of
from nexa_ds.corpus.matching import _check_alike
from nexa_ds.corpus.tokenizer import Tokenizer, load_tokenizer
from nexa_ds.errors import InputError

FORMAT_VERSION = 1
_SAMPLE_BYTES = 2**15
_ENDS_AT_ONCE = 2**16
_PROBES = 16  # documents of a released shard, whose manifest does not say if it holds conversations
_BLOCK_TOKENS = 64  # many ranges are read as whole blocks, since copying rows is faster than picking elements


def is_corpus(path: Path) -> bool:
    """Whether `path` itself holds a prepared corpus."""
    return (path / "manifest.json").is_file() and (path / "tokenizer.json").is_file()


def corpus_parts(path: Path) -> list[Path]:
    """List the prepared corpus at `path`, or the parts within it. Empty for raw input."""
    if is_corpus(path):
        return [path]
    drafts = [path, path.with_name(path.name + ".partial")] if path.name else [path]
    for draft in (*drafts, *path.glob("part-*.partial")):
        if (draft / "job.json").exists() and draft.name.endswith(".partial"):
            raise InputError(f"{draft} is only half written. Run the same `nexa prepare` again to finish it.")
    return sorted(part for part in path.glob("part-*") if is_corpus(part))


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`np.arange(start, start + length)` for each pair, end to end."""
    values = (starts + lengths - lengths.cumsum()).repeat(lengths)
    values += np.arange(len(values))
    return values


class Shard:
    """The memory-mapped, concatenated documents of one domain and split."""

    def __init__(self, directory: Path, entry: dict[str, Any], dtype: str) -> None:
        self.length: int = entry["tokens"]
        self._keeps_prompts: bool = entry.get("conversations", False)  # a released corpus is cut as it always was
        self._files = [
            (directory / f"{entry['shard']}.{suffix}", np.dtype(kind), entry[count])
            for suffix, kind, count in (
                ("tokens", dtype, "tokens"),
                ("marks", "u1", "tokens"),
                ("ends", "<i8", "documents"),
            )
        ]
        for path, kind, count in self._files:
            if not path.is_file() or path.stat().st_size != count * kind.itemsize:
                raise InputError(f"{path} is missing or has the wrong size. Copy or prepare the corpus again.")

    @cached_property
    def arrays(self) -> list[np.ndarray]:
        """Tokens, marks, and the offset at which each document ends."""
        return [np.asarray(np.memmap(path, kind, "r")) for path, kind, _ in self._files]

    @cached_property
    def _identity(self) -> str:
        """A name for the text, the same in any corpus: a hash of its sizes, and of its first and last tokens."""
        digest = hashlib.sha256(str(self.length).encode())
        for path, _, count in self._files:
            with open(path, "rb") as file:
                digest.update(f"{count}".encode() + file.read(_SAMPLE_BYTES))
                file.seek(max(0, file.seek(0, 2) - _SAMPLE_BYTES))
                digest.update(file.read())
        return digest.hexdigest()[:16]

    def read_slot(self, domain: int, slot: int, seq_len: int) -> list[Chunk]:
        """Read the chunks that start in the `slot`-th window of `seq_len` tokens."""
        tokens, marks, ends = self.arrays
        window = range(slot * seq_len, min((slot + 1) * seq_len, self.length))
        first, last = ends.searchsorted(np.array([window.start, window.stop - 1]), side="right").tolist()
        edges = [0] * (not first) + ends[max(0, first - 1) : last + 1].tolist()
        return [
            chunk
            for document in pairwise(edges)
            for chunk in _chunks_of(domain, tokens, marks, seq_len, self._keeps_prompts, range(*document), window)
        ]

    def _documents(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each document's tokens and marks."""
        (tokens, marks, ends), start = self.arrays, 0
        for first in range(0, len(ends), _ENDS_AT_ONCE):
            for end in ends[first : first + _ENDS_AT_ONCE].tolist():
                yield tokens[start:end], marks[start:end]
                start = end

    @cached_property
    def _has_conversations(self) -> bool:
        if self._keeps_prompts:
            return True
        _, marks, ends = self.arrays
        return any(marks[start] >= UNTRAINED for start in [0, *ends[: min(_PROBES, len(ends) - 1)].tolist()])

    def read_marks(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Read many ranges into one array, with gaps between. Returns where each starts in it, and the marks."""
        blocks, places = _covering_blocks(starts, lengths)
        return places, _read_blocks(self.arrays[1], blocks)

    def read_text(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `read_marks`, with the tokens before the marks."""
        blocks, places = _covering_blocks(starts, lengths)
        return places, _read_blocks(self.arrays[0], blocks), _read_blocks(self.arrays[1], blocks)


class Split:
    """The training or validation data at one `seq_len`.

    A domain's tokens are divided into slots: fixed windows of `seq_len` tokens. A chunk belongs to the slot in which it
    starts. Slots are the unit of shuffling and reading, since their number is known without reading the text.
    """

    def __init__(self, shards: list[list[Shard]], seq_len: int) -> None:
        self._shards, self.seq_len = shards, seq_len
        self._firsts = [[0, *accumulate(-(-shard.length // seq_len) for shard in own)] for own in shards]
        self.slots = [firsts[-1] for firsts in self._firsts]
        self.tokens = [sum(shard.length for shard in own) for own in shards]
        self.shards = [shard for own in shards for shard in own]
        self._first_shards = [0, *accumulate(map(len, shards))]

    @property
    def _identities(self) -> list[dict[str, int]]:
        """For each domain, its shards' lengths by their identity. Copies of one shard are numbered."""
        domains: list[dict[str, int]] = []
        for own in self._shards:
            copies: Counter[str] = Counter()
            domains.append({})
            for shard in own:
                domains[-1][shard._identity + "+" * copies[shard._identity]] = shard.length
                copies[shard._identity] += 1
        return domains

    def find_slots(self, domain: int, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of a domain's slots, its shard's index in `shards`, and its number within that shard."""
        firsts = np.array(self._firsts[domain])
        indices = firsts.searchsorted(slots, side="right") - 1
        return self._first_shards[domain] + indices, slots - firsts[indices]

    def read_slot(self, domain: int, slot: int) -> list[Chunk]:
        """Read the chunks that start in one of a domain's slots."""
        index = bisect_right(self._firsts[domain], slot) - 1
        return self._shards[domain][index].read_slot(domain, slot - self._firsts[domain][index], self.seq_len)


class Corpus:
    """One or more prepared corpora that share a tokenizer, read as one."""

    def __init__(self, paths: Sequence[Path]) -> None:
        for path in paths:
            if not corpus_parts(path):
                raise InputError(f"{path} is not a prepared corpus. Make one with `nexa prepare INPUT --out {path}`.")
        found = {part.resolve(): _read_manifest(part) for path in paths for part in corpus_parts(path)}
        parts = sorted(found.items(), key=lambda item: (item[1]["part"], item[1]["fingerprint"]))
        _check_parts(parts)
        _check_alike(parts)
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each mapped file holds a descriptor
        self.paths = [path for path, _ in parts]
        self.domains: list[str] = sorted({name for _, manifest in parts for name in manifest["domains"]})
        self.tokens: int = sum(manifest["tokens"] for _, manifest in parts)
        self.tokenizer_fingerprint: str = parts[0][1]["tokenizer_fingerprint"]
        self.fingerprint = hashlib.sha256(
            "".join(manifest["fingerprint"] for _, manifest in parts).encode()
        ).hexdigest()
        self._shards = {
            split: [
                [
                    Shard(path, manifest["domains"][name][split], manifest["dtype"])
                    for path, manifest in parts
                    if name in manifest["domains"] and manifest["domains"][name][split]["tokens"]
                ]
                for name in self.domains
            ]
            for split in ("train", "validation")
        }

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.paths[0])
        if tokenizer.fingerprint != self.tokenizer_fingerprint:
            raise InputError(f"{self.paths[0]}/tokenizer.json is not the one the corpus was made with. Restore it.")
        return tokenizer

    def split(self, name: str, seq_len: int) -> Split:
        return Split(self._shards[name], seq_len)

    def documents(self, split: str) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each document's domain and tokens, including the end token."""
        for name, shards in zip(self.domains, self._shards[split], strict=True):
            for shard in shards:
                tokens, _, ends = shard.arrays
                yield from ((name, document) for document in np.split(tokens, ends[:-1]))


def _covering_blocks(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The blocks that hold each range in turn, and where each range starts once they are laid end to end."""
    firsts, within = np.divmod(starts, _BLOCK_TOKENS)
    counts = (within + lengths + (_BLOCK_TOKENS - 1)) // _BLOCK_TOKENS
    return _ranges(firsts, counts), (counts.cumsum() - counts) * _BLOCK_TOKENS + within


def _read_blocks(values: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """`take` releases the GIL, so other threads run while this one waits for storage."""
    whole = len(values) // _BLOCK_TOKENS
    rows = values[: whole * _BLOCK_TOKENS].reshape(whole, _BLOCK_TOKENS)
    found = rows.take(blocks, axis=0, mode="clip") if whole else np.zeros((len(blocks), _BLOCK_TOKENS), values.dtype)
    if (partial := blocks == whole).any():
        found[partial, : len(values) % _BLOCK_TOKENS] = values[whole * _BLOCK_TOKENS :]
    return found.ravel()


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / "manifest.json").read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} has corpus format {manifest['format_version']}. Upgrade Nexa to read it.")
        _ = manifest["domains"], manifest["fingerprint"], manifest["part"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}/manifest.json is not a corpus manifest ({error!r}). Prepare it again.") from None
    return manifest


def _check_parts(parts: list[tuple[Path, dict[str, Any]]]) -> None:
    for path, manifest in parts:
        if manifest["tokenizer_fingerprint"] != parts[0][1]["tokenizer_fingerprint"]:
            raise InputError(
                f"{path} and {parts[0][0]} have different tokenizers. Prepare one again with --tokenizer {parts[0][0]}"
            )
        present = {other["part"] for _, other in parts if other["parts"] == manifest["parts"]}
        if missing := sorted(set(range(manifest["parts"])) - present):
            raise InputError(
                f"{path} is one of {manifest['parts']} parts, and {missing} are missing. "
                "Prepare them, and pass the folder that holds them all."
            )
