"""A corpus's draft: shards that documents are appended to, resumably, and read back from."""

import hashlib
import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from nexa_ds.corpus.blocks import concatenated_ranges
from nexa_ds.corpus.sketches import Sketches
from nexa_ds.corpus.store import SPLITS
from nexa_ds.errors import InputError
from nexa_ds.ingest.filters import NearDuplicates
from nexa_ds.ingest.report import Ledger
from nexa_ds.storage.files import sync
from nexa_ds.tokenizer.encoding import UNTRAINED, Encoded

# A document's id, its number of grams and of words, where it came from, and whether its data set chose its split.
ROW = np.dtype([("id", "<u8"), ("grams", "<i8"), ("words", "<i8"), ("file", "<i8"), ("line", "<i8"), ("given", "?")])
SUFFIXES = (".tokens", ".marks", ".ends", ".rows", ".grams")
_BLOCK_TOKENS = 2**23
MAX_DOMAINS = 1000
_DRAFT_SPLITS = (*SPLITS, "test")
DROPS = ("empty", "duplicate", "broken")


class Documents(NamedTuple):
    """Several documents, with their tokens, marks and grams each end to end."""

    tokens: np.ndarray
    marks: np.ndarray
    lengths: np.ndarray
    rows: np.ndarray
    grams: np.ndarray

    @classmethod
    def of(cls, encoded: Sequence[Encoded], rows: np.ndarray, grams: np.ndarray) -> "Documents":
        tokens, marks = zip(*encoded, strict=True)
        return cls(np.concatenate(tokens), np.concatenate(marks), np.array(list(map(len, tokens))), rows, grams)

    def append_to(self, entry: dict[str, Any]) -> dict[str, np.ndarray]:
        """Count them in a shard's entry of the manifest. Returns what to append to each of its files, by suffix."""
        ends = (entry["tokens"] + self.lengths.cumsum()).astype("<i8")
        if self.marks[self.lengths.cumsum() - self.lengths].max() >= UNTRAINED:
            entry["conversations"] = True
        if self.marks.max() >= UNTRAINED:
            entry["masked"] = True
        entry.update(documents=entry["documents"] + len(ends), tokens=int(ends[-1]))
        return dict(zip(SUFFIXES, (self.tokens, self.marks, ends, self.rows, self.grams), strict=True))


class DraftShard:
    """What has been written of a shard. Its files are read as needed, so memory holds only a few numbers a document."""

    def __init__(self, folder: Path, entry: dict[str, Any], dtype: str) -> None:
        self.entry, self.stem, self._dtype = entry, folder / entry["shard"], dtype
        self.count = entry["documents"]
        self.rows = self._read(".rows", ROW, 0, self.count)
        self.edges = np.append(0, self._read(".ends", "<i8", 0, self.count))
        self._gram_edges = np.append(0, self.rows["grams"].cumsum())

    def encoded(self, index: int) -> Encoded:
        start, stop = self.edges[index : index + 2]
        return self._read(".tokens", self._dtype, start, stop), self._read(".marks", "u1", start, stop)

    def sketches(self, chosen: np.ndarray) -> Iterator[tuple[np.ndarray, Sketches]]:
        """Yield the indices and sketches of the chosen documents, many at a time."""
        for indices in self._blocks(chosen):
            grams = self._gathered(".grams", "<u8", self._gram_edges, indices)
            yield indices, Sketches(self.rows["id"][indices], self.rows["grams"][indices], grams)

    def documents(self, chosen: np.ndarray) -> Iterator[Documents]:
        for indices, sketches in self.sketches(chosen):
            tokens = self._gathered(".tokens", self._dtype, self.edges, indices)
            marks = self._gathered(".marks", "u1", self.edges, indices)
            lengths = self.edges[indices + 1] - self.edges[indices]
            yield Documents(tokens, marks, lengths, self.rows[indices], sketches.grams)

    def _blocks(self, chosen: np.ndarray) -> list[np.ndarray]:
        indices = np.flatnonzero(chosen)
        blocks = np.split(indices, np.flatnonzero(np.diff(self.edges[indices] // _BLOCK_TOKENS)) + 1)
        return blocks if len(indices) else []

    def _gathered(self, suffix: str, dtype: str, edges: np.ndarray, indices: np.ndarray) -> np.ndarray:
        first, stop = indices[0], indices[-1] + 1
        values = self._read(suffix, dtype, edges[first], edges[stop])
        if len(indices) == stop - first:
            return values
        return values[concatenated_ranges(edges[indices] - edges[first], edges[indices + 1] - edges[indices])]

    def _read(self, suffix: str, dtype: Any, start: int, stop: int) -> np.ndarray:
        if start == stop:
            return np.zeros(0, dtype)
        return np.fromfile(self.stem.with_suffix(suffix), dtype, stop - start, offset=start * np.dtype(dtype).itemsize)


class Kept(NamedTuple):
    """A document to store. `row` has the fields of `ROW`."""

    domain: str
    split: str
    encoded: Encoded
    row: tuple[int, ...]
    grams: np.ndarray


def is_intact(directory: Path) -> bool:
    """Whether an interrupted writer's files still hold all that it committed."""
    try:
        with closing(sqlite3.connect(directory / "progress.sqlite")) as database:
            if database.execute("PRAGMA quick_check").fetchone() != ("ok",):
                return False
            sums = [json.loads(state)["sums"] for (state,) in database.execute("SELECT state FROM progress")]
    except (sqlite3.DatabaseError, ValueError, KeyError):
        return False
    return all(_sum_of_start(directory / name, own[0]) == own for saved in sums for name, own in saved.items())


def _sum_of_start(path: Path, size: int) -> list[int]:
    """The length and CRC of a file's first `size` bytes, or of as many as it has."""
    done = crc = 0
    if path.exists():
        with open(path, "rb") as file:
            while part := file.read(min(2**23, size - done)):
                done, crc = done + len(part), crc32(part, crc)
    return [done, crc]


class ShardWriter:
    """Deduplicates documents and appends them to shards, so that an interrupted `nexa prepare` can resume.

    One SQLite transaction covers the hashes seen, the account, the shards' lengths and the position in the inputs.
    """

    def __init__(self, directory: Path, dtype: str) -> None:
        self._directory, self._dtype = directory, dtype
        self._database = sqlite3.connect(directory / "progress.sqlite")
        self._database.executescript(
            "PRAGMA locking_mode=EXCLUSIVE; PRAGMA cache_size=-16000;"
            "CREATE TABLE IF NOT EXISTS seen (digest BLOB PRIMARY KEY) WITHOUT ROWID;"
            "CREATE TABLE IF NOT EXISTS progress (state TEXT);"
            "CREATE TABLE IF NOT EXISTS files (name TEXT);"
        )
        saved = self._database.execute("SELECT state FROM progress").fetchone()
        state: Any = json.loads(saved[0]) if saved else {"domains": {}, "place": [0, 0], "fingerprint": ""}
        self.domains: dict[str, dict[str, Any]] = state["domains"]
        self.place: tuple[int, int] = tuple(state["place"])  # the next file, and the next record in it
        self.fingerprint: str = state["fingerprint"]
        self.has_dialogues: bool = state.get("dialogues", False)  # a conversation has several replies
        self._file: tuple[str | None, int] = None, 0
        self._sums: dict[str, list[int]] = state.get("sums", {})  # each file's size and CRC, for `is_intact`
        self.ledger, self.near_duplicates = Ledger(self._database), NearDuplicates(self._database)
        self._unsynced: set[Path] = set()
        self._cut_back()

    def count_drop(self, domain: str, reason: str) -> None:
        dropped = self.entry(domain)["dropped"]
        dropped[reason] = dropped.get(reason, 0) + 1

    def take_back(self, domain: str, row: np.void, original: np.void, reason: str) -> None:
        """Account for a stored document that is dropped after all, as a copy of `original`."""
        self.count_drop(domain, reason)
        place = f"{self.file_name(original['file'])}:{original['line']}"
        self.ledger.take_back(self.file_name(row["file"]), reason, place, domain, int(row["line"]))

    def file_number(self, name: str) -> int:
        if name != self._file[0]:
            self._file = name, self._database.execute("INSERT INTO files VALUES (?)", [json.dumps(name)]).lastrowid or 0
        return self._file[1]

    def file_name(self, number: int) -> str:
        return json.loads(self._database.execute("SELECT name FROM files WHERE rowid = ?", [int(number)]).fetchone()[0])

    def draft_shards(self) -> Iterator[tuple[str, str, DraftShard]]:
        """Yield each domain's training, validation and test shard, with its domain and split."""
        for name, entry in sorted(self.domains.items()):
            for split in _DRAFT_SPLITS:
                yield name, split, DraftShard(self._directory, entry[split], self._dtype)

    def is_new(self, digest: bytes) -> bool:
        return bool(self._database.execute("INSERT OR IGNORE INTO seen VALUES (?)", (digest,)).rowcount)

    def store(self, documents: list[Kept]) -> None:
        by_shard = defaultdict(list)
        for one in documents:
            by_shard[one.domain, one.split].append(one)
            if one.split != "test":
                link = f"{self.fingerprint}{one.domain}{one.split}".encode() + one.encoded[0].tobytes()
                self.fingerprint = hashlib.sha256(link + one.encoded[1].tobytes()).hexdigest()
        for (domain, split), members in by_shard.items():
            rows, grams = np.array([one.row for one in members], ROW), np.concatenate([one.grams for one in members])
            self._write(self.entry(domain)[split], Documents.of([one.encoded for one in members], rows, grams))

    def commit(self, place: tuple[int, int]) -> None:
        """Sync the shards, and record `place` as the position to resume from."""
        while self._unsynced:
            sync(self._unsynced.pop())
        self.place = place
        state: dict[str, Any] = {"domains": self.domains, "place": place, "fingerprint": self.fingerprint}
        state |= {"dialogues": self.has_dialogues, "sums": self._sums}
        self._database.execute("DELETE FROM progress")
        self._database.execute("INSERT INTO progress VALUES (?)", (json.dumps(state),))
        self._database.commit()

    def close(self) -> None:
        self._database.close()

    def entry(self, domain: str) -> dict[str, Any]:
        if domain not in self.domains:
            if len(self.domains) == MAX_DOMAINS:
                raise InputError(
                    f"The inputs have over {MAX_DOMAINS} domains, the latest {domain[:60]!r}. "
                    "Choose a coarser --domain-field, or one --domain."
                )
            index = len(self.domains)
            shards = {split: {"shard": f"{index:04d}-{split}", "documents": 0, "tokens": 0} for split in _DRAFT_SPLITS}
            self.domains[domain] = {**shards, "dropped": dict.fromkeys(DROPS, 0)}
        return self.domains[domain]

    def _write(self, shard: dict[str, Any], documents: Documents) -> None:
        for suffix, values in documents.append_to(shard).items():
            path, data = self._directory / f"{shard['shard']}{suffix}", values.tobytes()
            with open(path, "ab") as file:
                file.write(data)
            self._unsynced.add(path)
            size, crc = self._sums.get(path.name, (0, 0))
            self._sums[path.name] = [size + len(data), crc32(data, crc)]

    def _cut_back(self) -> None:
        """Drop whatever was written after the last commit."""
        for path in self._directory.iterdir():
            if path.name in self._sums:
                os.truncate(path, self._sums[path.name][0])
            elif path.suffix in SUFFIXES:
                path.unlink()
