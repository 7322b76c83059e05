"""Write a corpus's final shards from its draft, as `holdout.py` has decided."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nexa_ds.corpus.account import WITHHELD
from nexa_ds.corpus.hash_files import TRAINED, write_numbers, write_sketches, write_trained
from nexa_ds.corpus.holdout import Fate, decide, remainder_of
from nexa_ds.corpus.questions import question_ids
from nexa_ds.corpus.shard_files import Documents, DraftShard
from nexa_ds.corpus.sketches import Hashes, Sketches, limit_for
from nexa_ds.corpus.tokenizer import Tokenizer
from nexa_ds.corpus.writer import ShardWriter
from nexa_ds.files import sync
from nexa_ds.links import link_or_copy

_STORED = (".tokens", ".marks", ".ends")
_MOST_HASHES = 2**26  # in trained.grams, which holds a sample beyond some 300 million words
_SHOWN_TOKENS = 24


class NewShard:
    """A shard of the finished corpus, while it is written. `entry` is for the manifest."""

    def __init__(self, folder: Path, name: str) -> None:
        self._stem = folder / name
        self.entry: dict[str, Any] = {"shard": name, "documents": 0, "tokens": 0}
        self.rows: list[np.ndarray] = []

    def take(self, shard: DraftShard, chosen: np.ndarray) -> None:
        if self.rows or not shard.count or not chosen.all():
            for documents in shard.documents(chosen):
                self.add(documents)
            return
        for suffix in _STORED:  # what is then appended, a resumed job cuts off the draft's file again
            link_or_copy(shard.stem.with_suffix(suffix), self._stem.with_suffix(suffix))
        self.entry |= shard.entry | {"shard": self._stem.name}
        self.rows.append(shard.rows)

    def add(self, documents: Documents) -> None:
        additions = documents.append_to(self.entry)
        for suffix in _STORED:
            with open(self._stem.with_suffix(suffix), "ab") as file:
                file.write(additions[suffix].tobytes())
        self.rows.append(documents.rows)

    def finish(self, sketches: Sketches | None = None) -> dict[str, Any]:
        """Only a shard that is held out stores its `sketches`."""
        if self.rows:
            for suffix in _STORED:
                sync(self._stem.with_suffix(suffix))
            if sketches:
                write_sketches(self._stem, sketches)
            else:
                write_numbers(self._stem.with_suffix(".ids"), (rows["id"] for rows in self.rows))
        return self.entry


def settle(writer: ShardWriter, out: Path, tokenizer: Tokenizer, fraction: float, parts: int) -> dict[str, Any]:
    """Write the shards into `out`, and return the manifest's `domains`, `test` and `fingerprint`.

    The draft stays as it was committed, so that an interrupted job does only this again.
    """
    fates = [
        Fate(name, split, shard, np.full(shard.count, split == "validation"))
        for name, split, shard in writer.draft_shards()
    ]
    decide(fates, tokenizer, fraction, parts)
    fingerprint, domains, tests, withheld = hashlib.sha256(writer.fingerprint.encode()), {}, {}, []
    for train, validation, test in zip(fates[::3], fates[1::3], fates[2::3], strict=True):
        for fate in (train, validation):
            fingerprint.update(fate.is_held.tobytes() + fate.is_whole.tobytes())
            for cut in fate.cuts.values():
                fingerprint.update(cut.sketches.ids.tobytes())
            for index, (other, original) in fate.copies.items():
                rows = fate.shard.rows[index], other.shard.rows[original]
                writer.take_back(fate.domain, *rows, "test" if other.split == "test" else "near-duplicate")
        domains[train.domain] = _write_domain(train, validation, out)
        withheld += [_withheld(fate, writer, tokenizer) for fate in (train, validation)]
        if test.shard.count:
            new, everything = NewShard(out, test.shard.stem.name), np.ones(test.shard.count, bool)
            new.take(test.shard, everything)
            tests[test.domain] = new.finish(Sketches.joined([one for _, one in test.shard.sketches(everything)]))
    with open(out / WITHHELD, "w") as file:
        file.writelines(json.dumps(row) + "\n" for rows in withheld for row in rows)
    sync(out / WITHHELD)
    count = sum(int(fate.shard.rows["grams"].sum()) for fate in fates)
    write_trained(out / TRAINED, _trained(fates, writer), limit_for(count, _MOST_HASHES))
    domains = {name: entry for name, entry in domains.items() if entry["documents"]}
    return {"domains": domains, "test": tests, "fingerprint": fingerprint.hexdigest()}


def _write_domain(train: Fate, validation: Fate, out: Path) -> dict[str, Any]:
    trained, held = (NewShard(out, fate.shard.stem.name) for fate in (train, validation))
    sketches, passages = [], 0
    for fate in (train, validation):
        trained.take(fate.shard, fate.is_whole & ~fate.is_held)
    for fate in (validation, train):
        held.take(fate.shard, fate.is_whole & fate.is_held)
        sketches += [block for _, block in fate.shard.sketches(fate.is_whole & fate.is_held)]
    for fate in (train, validation):
        for index, cut in fate.cuts.items():
            rows = fate.shard.rows[[index] * len(cut.pieces)]
            trained.add(Documents.of(cut.pieces[:1], rows[:1], cut.sketches.grams))
            held.add(Documents.of(cut.pieces[1:], rows[1:], cut.sketches.grams))
            sketches.append(cut.sketches.where(np.arange(len(rows)) > 0))
            passages += len(rows) - 1
    shards = {"train": trained.finish(), "validation": held.finish(Sketches.joined(sketches))}
    if passages:
        shards["validation"]["passages"] = passages
    return with_totals(shards)


def with_totals(domain: dict[str, Any]) -> dict[str, Any]:
    """A passage is no document of its own."""
    train, validation = domain["train"], domain["validation"]
    documents = train["documents"] + validation["documents"] - validation.get("passages", 0)
    return domain | {"documents": documents, "tokens": train["tokens"] + validation["tokens"]}


def _trained(fates: Sequence[Fate], writer: ShardWriter) -> Iterator[Hashes]:
    files = set()
    for fate in fates:
        if fate.split != "test":
            yield from (block.hashes() for _, block in fate.shard.sketches(fate.is_whole & ~fate.is_held))
            yield Hashes(fate.shard.rows["id"][list(fate.cuts)])
            yield from (remainder_of(cut).hashes() for cut in fate.cuts.values())
            files |= set(np.unique(fate.shard.rows["file"][~fate.is_held]).tolist())
    for name in sorted(set(map(writer.file_name, files))):
        yield Hashes(np.array(sorted(question_ids(Path(name))), np.uint64))


def _withheld(fate: Fate, writer: ShardWriter, tokenizer: Tokenizer) -> Iterable[dict[str, Any]]:
    """A line of the account for each document and passage that goes to validation."""

    def line(index: int, kind: str, own_id: int, tokens: np.ndarray) -> dict[str, Any]:
        row = fate.shard.rows[index]
        place = {"file": writer.file_name(row["file"]), "line": int(row["line"]), "domain": fate.domain}
        begins = " ".join(tokenizer.decode(tokens[:_SHOWN_TOKENS]).split())
        return place | {"kind": kind, "id": f"{own_id:012x}", "tokens": len(tokens), "begins": begins}

    for index in np.flatnonzero(fate.is_whole & fate.is_held).tolist():
        yield line(index, "document", int(fate.shard.rows["id"][index]), fate.shard.encoded(index)[0])
    for index, cut in fate.cuts.items():
        for own_id, (tokens, _) in zip(cut.sketches.ids[1:].tolist(), cut.pieces[1:], strict=True):
            yield line(index, "passage", own_id, tokens)
