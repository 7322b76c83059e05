"""Write a corpus's final shards from its draft, as `holdout.py` has decided.

No part of a corpus in parts sees the others' text, so the last to finish compares them all.
"""

import hashlib
import json
import math
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nexa_ds.corpus.checksums import write_checksums
from nexa_ds.corpus.manifest import ShardEntry, read_corpus_manifest
from nexa_ds.corpus.sketches import Hashes, Overlap, Sketches, limit_for
from nexa_ds.corpus.store import Shard, is_corpus
from nexa_ds.corpus.trained import TRAINED, read_sketches, read_trained, write_numbers, write_sketches, write_trained
from nexa_ds.ingest.choices import QuestionFields
from nexa_ds.ingest.draft import ROW, Documents, DraftShard, ShardWriter
from nexa_ds.ingest.holdout import Fate, decide_fates, remainder_of
from nexa_ds.ingest.questions import question_ids
from nexa_ds.ingest.report import WITHHELD, add_drops, read_withheld
from nexa_ds.storage.files import link_or_copy, publish, sync, write_json, write_text
from nexa_ds.storage.locks import exclusive
from nexa_ds.tokenizer.tokenizer import Tokenizer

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


def settle(
    writer: ShardWriter, out: Path, tokenizer: Tokenizer, fraction: float, parts: int, named: QuestionFields
) -> dict[str, Any]:
    """Write the shards into `out`, and return the manifest's `domains`, `test` and `fingerprint`.

    The draft stays as it was committed, so that an interrupted job does only this again.
    """
    fates = [
        Fate(name, split, shard, np.full(shard.count, split == "validation"))
        for name, split, shard in writer.draft_shards()
    ]
    decide_fates(fates, tokenizer, fraction, parts)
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
    write_trained(out / TRAINED, _trained(fates, writer, named), limit_for(count, _MOST_HASHES))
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


def _trained(fates: Sequence[Fate], writer: ShardWriter, named: QuestionFields) -> Iterator[Hashes]:
    files = set()
    for fate in fates:
        if fate.split != "test":
            yield from (block.hashes() for _, block in fate.shard.sketches(fate.is_whole & ~fate.is_held))
            yield Hashes(fate.shard.rows["id"][list(fate.cuts)])
            yield from (remainder_of(cut).hashes() for cut in fate.cuts.values())
            files |= set(np.unique(fate.shard.rows["file"][~fate.is_held]).tolist())
    for name in sorted(set(map(writer.file_name, files))):
        yield Hashes(np.array(sorted(question_ids(Path(name), named)), np.uint64))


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


def reconcile(part: Path, manifest: dict[str, Any]) -> int:
    """Once all parts are there, drop the validation text that another part trains on. Returns how many pieces.

    No training shard changes, and so no fingerprint. If this is interrupted, runs leave the same text out themselves.
    """
    with exclusive(part.parent, math.inf, ".parts.lock"):
        folders = (path for path in sorted(part.parent.glob("part-*")) if is_corpus(path) and path.suffix != ".partial")
        found = {path: read_corpus_manifest(path) for path in folders}
        parts = {path: one for path, one in found.items() if one.job == manifest["job"] and one.sketches}
        if {one.part for one in parts.values()} != set(range(manifest["parts"])):
            return 0
        sketches = {
            (path, name): read_sketches(path / entry.validation.shard)
            for path, one in parts.items()
            for name, entry in one.domains.items()
            if entry.validation.tokens
        }
        overlap = Overlap(Sketches.joined(list(sketches.values())))
        for path in parts:
            overlap.add(read_trained(path / TRAINED))
        verdicts = np.split(overlap.trained(), np.cumsum([len(one.ids) for one in sketches.values()]))
        leaks: dict[Path, dict[str, np.ndarray]] = {}
        for (path, name), is_trained in zip(sketches, verdicts, strict=False):
            if is_trained.any():
                leaks.setdefault(path, {})[name] = is_trained
        for path, own in leaks.items():
            _drop(path, json.loads((path / "manifest.json").read_bytes()), own)
        return sum(int(is_trained.sum()) for own in leaks.values() for is_trained in own.values())


def _drop(part: Path, manifest: dict[str, Any], leaks: dict[str, np.ndarray]) -> None:
    """Replace a part by one without some of its validation documents."""
    draft, withheld, gone = part.with_name(f".{part.name}.reconciled"), read_withheld([part]), set()
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(0o700)
    replaced = {manifest["domains"][name]["validation"]["shard"] for name in leaks}
    for file in part.iterdir():
        if file.stem not in replaced:
            link_or_copy(file, draft / file.name)
    for name, is_trained in leaks.items():
        entry = manifest["domains"][name]["validation"]
        new, sketches = NewShard(draft, entry["shard"]), read_sketches(part / entry["shard"])
        documents = Shard(part, ShardEntry(**entry), manifest["dtype"]).documents()
        if kept := [one for one, is_gone in zip(documents, is_trained, strict=True) if not is_gone]:
            new.add(Documents.of(kept, np.zeros(len(kept), ROW), sketches.grams))
        shard = new.finish(sketches.where(~is_trained))
        if passages := int((~is_trained)[len(is_trained) - entry.get("passages", 0) :].sum()):  # they come last
            shard["passages"] = passages
        if kept:
            shard["identity"] = Shard(draft, ShardEntry(**shard), manifest["dtype"]).identity
        manifest["domains"][name] = with_totals(manifest["domains"][name] | {"validation": shard})
        gone |= {(name, f"{one:012x}") for one in sketches.ids[is_trained].tolist()}
    dropped = [row for row in withheld if (row["domain"], row["id"]) in gone and row["kind"] == "document"]
    for name, count in Counter(row["domain"] for row in dropped).items():
        manifest["dropped"][name]["near-duplicate"] = manifest["dropped"][name].get("near-duplicate", 0) + count
    add_drops(draft, dropped, "near-duplicate", "another part trains on its text")
    write_text(
        draft / WITHHELD, "".join(json.dumps(row) + "\n" for row in withheld if (row["domain"], row["id"]) not in gone)
    )
    totals = {key: sum(entry[key] for entry in manifest["domains"].values()) for key in ("documents", "tokens")}
    write_json(draft / "manifest.json", manifest | totals)
    write_checksums(draft)
    publish(draft, part)
