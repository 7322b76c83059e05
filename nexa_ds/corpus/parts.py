"""Keep the splits of a corpus in parts apart. No part sees the others' text, so the last to finish compares them."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from nexa_ds.corpus.account import WITHHELD, add_drops, read_withheld
from nexa_ds.corpus.checksums import _write_checksums
from nexa_ds.corpus.hash_files import TRAINED, read_sketches, read_trained
from nexa_ds.corpus.manifest import _read_manifest
from nexa_ds.corpus.settling import NewShard, with_totals
from nexa_ds.corpus.shard_files import ROW, Documents
from nexa_ds.corpus.sketches import Overlap, Sketches
from nexa_ds.corpus.store import Shard, is_corpus
from nexa_ds.files import publish, write_json, write_text
from nexa_ds.links import link_or_copy
from nexa_ds.locks import exclusive


def reconcile(part: Path, manifest: dict[str, Any]) -> int:
    """Once all parts are there, drop the validation text that another part trains on. Returns how many pieces.

    No training shard changes, and so no fingerprint. If this is interrupted, runs leave the same text out themselves.
    """
    with exclusive(part.parent, math.inf, ".parts.lock"):
        folders = (path for path in sorted(part.parent.glob("part-*")) if is_corpus(path) and path.suffix != ".partial")
        found = {path: _read_manifest(path) for path in folders}
        parts = {path: one for path, one in found.items() if one.get("job") == manifest["job"] and one.get("sketches")}
        if {one["part"] for one in parts.values()} != set(range(manifest["parts"])):
            return 0
        sketches = {
            (path, name): read_sketches(path / entry["validation"]["shard"])
            for path, one in parts.items()
            for name, entry in one["domains"].items()
            if entry["validation"]["tokens"]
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
            _drop(path, parts[path], own)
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
        documents = Shard(part, entry, manifest["dtype"])._documents()
        if kept := [one for one, is_gone in zip(documents, is_trained, strict=True) if not is_gone]:
            new.add(Documents.of(kept, np.zeros(len(kept), ROW), sketches.grams))
        shard = new.finish(sketches.where(~is_trained))
        if passages := int((~is_trained)[len(is_trained) - entry.get("passages", 0) :].sum()):  # they come last
            shard["passages"] = passages
        if kept:
            shard["identity"] = Shard(draft, shard, manifest["dtype"])._identity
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
    _write_checksums(draft)
    publish(draft, part)
