"""Write a corpus's shards, resumably."""

import hashlib
import json
import os
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np

from nexa_ds.corpus.account import _Ledger
from nexa_ds.corpus.boundaries import UNTRAINED
from nexa_ds.corpus.encoding import Encoded
from nexa_ds.corpus.filters import _NearDuplicates
from nexa_ds.errors import InputError
from nexa_ds.files import sync

MAX_DOMAINS = 1000
SPLITS = ("train", "validation")
DROPS = ("empty", "duplicate", "broken")


def _is_intact(directory: Path) -> bool:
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
        self._directory, self._dtype = directory, np.dtype(dtype)
        self._database = sqlite3.connect(directory / "progress.sqlite")
        self._database.executescript(
            "PRAGMA locking_mode=EXCLUSIVE; PRAGMA cache_size=-16000;"
            "CREATE TABLE IF NOT EXISTS seen (digest BLOB PRIMARY KEY) WITHOUT ROWID;"
            "CREATE TABLE IF NOT EXISTS progress (state TEXT);"
        )
        saved = self._database.execute("SELECT state FROM progress").fetchone()
        state: Any = json.loads(saved[0]) if saved else {"domains": {}, "place": [0, 0], "fingerprint": ""}
        self.domains: dict[str, dict[str, Any]] = state["domains"]
        self.place: tuple[int, int] = tuple(state["place"])  # the next file, and the next record in it
        self.fingerprint: str = state["fingerprint"]
        # The domains whose validation split was given, and those with a conversation of several replies.
        self._marked: dict[str, list[str]] = state.get("marked", {"validated": [], "dialogues": []})
        self._sums: dict[str, list[int]] = state.get("sums", {})  # each file's size and CRC, for `_is_intact`
        self._ledger, self._alike = _Ledger(self._database), _NearDuplicates(self._database)
        self._unsynced: set[Path] = set()
        self._cut_back()

    def count_drop(self, domain: str, reason: str) -> None:
        dropped = self._entry(domain)["dropped"]
        dropped[reason] = dropped.get(reason, 0) + 1

    def append(self, documents: list[tuple[str, str, bytes, Encoded]]) -> None:
        """Append (domain, split, digest, (tokens, marks)) tuples, keeping only the first of any duplicates."""
        kept = []
        for domain, split, digest, encoded in documents:
            if self._is_new(digest):
                kept.append((domain, split, encoded))
            else:
                self.count_drop(domain, "duplicate")
        self._store(kept)

    def _mark(self, kind: str, domain: str) -> None:
        if domain not in self._marked[kind]:
            self._marked[kind].append(domain)

    def _is_new(self, digest: bytes) -> bool:
        return bool(self._database.execute("INSERT OR IGNORE INTO seen VALUES (?)", (digest,)).rowcount)

    def _store(self, documents: list[tuple[str, str, Encoded]]) -> None:
        by_shard = defaultdict(list)
        for domain, split, encoded in documents:
            by_shard[domain, split].append(encoded)
            shard = self._entry(domain)[split]
            if encoded[1][0] >= UNTRAINED:
                shard["conversations"] = True
            if encoded[1].max() >= UNTRAINED:
                shard["masked"] = True
            link = f"{self.fingerprint}{domain}{split}".encode() + encoded[0].tobytes()
            self.fingerprint = hashlib.sha256(link + encoded[1].tobytes()).hexdigest()
        for (domain, split), members in by_shard.items():
            self._write(self.domains[domain][split], members)

    def commit(self, place: tuple[int, int]) -> None:
        """Sync the shards, and record `place` as the position to resume from."""
        while self._unsynced:
            sync(self._unsynced.pop())
        self.place = place
        state = {"domains": self.domains, "place": place, "fingerprint": self.fingerprint, "marked": self._marked}
        state["sums"] = self._sums
        self._database.execute("DELETE FROM progress")
        self._database.execute("INSERT INTO progress VALUES (?)", (json.dumps(state),))
        self._database.commit()

    def fill_empty_splits(self, validate: bool) -> None:
        """If no document of a domain landed in one split, move the other split's last document there.

        Validation is filled only if `validate`, and never with the only training document.
        """
        for name, entry in self.domains.items():
            train, validation = entry["train"], entry["validation"]
            if validate and not validation["documents"] and train["documents"] > 1:
                self._move_last(train, validation)
            elif not train["documents"] and validation["documents"] and name not in self._marked["validated"]:
                self._move_last(validation, train)
        self.commit(self.place)
        self._cut_back()

    def close(self) -> None:
        self._database.close()

    def _entry(self, domain: str) -> dict[str, Any]:
        if domain not in self.domains:
            if len(self.domains) == MAX_DOMAINS:
                raise InputError(
                    f"The inputs have over {MAX_DOMAINS} domains, the latest {domain[:60]!r}. "
                    "Choose a coarser --domain-field, or one --domain."
                )
            index = len(self.domains)
            shards = {split: {"shard": f"{index:04d}-{split}", "documents": 0, "tokens": 0} for split in SPLITS}
            self.domains[domain] = {**shards, "dropped": dict.fromkeys(DROPS, 0)}
        return self.domains[domain]

    def _write(self, shard: dict[str, Any], members: list[Encoded]) -> None:
        tokens, marks = zip(*members, strict=True)
        ends = (shard["tokens"] + np.cumsum([len(ids) for ids in tokens])).astype("<i8")
        for suffix, values in (("tokens", np.concatenate(tokens)), ("marks", np.concatenate(marks)), ("ends", ends)):
            path = self._directory / f"{shard['shard']}.{suffix}"
            with open(path, "ab") as file:
                file.write(values.tobytes())
            self._unsynced.add(path)
            size, crc = self._sums.get(path.name, (0, 0))
            self._sums[path.name] = [size + values.nbytes, crc32(values.data, crc)]
        shard.update(documents=shard["documents"] + len(members), tokens=int(ends[-1]))

    def _move_last(self, giver: dict[str, Any], taker: dict[str, Any]) -> None:
        stem = self._directory / giver["shard"]
        start = int(np.memmap(f"{stem}.ends", "<i8", "r")[-2]) if giver["documents"] > 1 else 0
        tokens = np.fromfile(f"{stem}.tokens", self._dtype, offset=start * self._dtype.itemsize)
        self._write(taker, [(tokens, np.fromfile(f"{stem}.marks", np.uint8, offset=start))])
        taker.update({key: giver[key] for key in ("conversations", "masked") if key in giver})
        giver.update(documents=giver["documents"] - 1, tokens=start)
        for suffix, size in (
            ("tokens", start * self._dtype.itemsize),
            ("marks", start),
            ("ends", 8 * giver["documents"]),
        ):
            self._sums[f"{stem.name}.{suffix}"] = _sum_of_start(Path(f"{stem}.{suffix}"), size)

    def _cut_back(self) -> None:
        """Drop whatever was written after the last commit."""
        shards = {entry[split]["shard"]: entry[split] for entry in self.domains.values() for split in SPLITS}
        widths = {".tokens": self._dtype.itemsize, ".marks": 1, ".ends": 8}
        for path in self._directory.iterdir():
            if path.suffix in widths:
                count = shards.get(path.stem, {}).get("documents" if path.suffix == ".ends" else "tokens")
                if count:
                    os.truncate(path, count * widths[path.suffix])
                else:
                    path.unlink()
