"""What a model and its ancestors were trained on, as records of hashes that outlive the corpora.

A run keeps one for each corpus in RUN/trained. An export has a sparse sample of them, from which no text can be read.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from nexa_ds.arguments import split_step
from nexa_ds.checkpoint.manifest import Manifest, run_of
from nexa_ds.checkpoint.store import candidates, is_export, newest_manifest
from nexa_ds.corpus.manifest import read_corpus_manifest
from nexa_ds.corpus.sketches import ALL, ID_BITS, Hashes, limit_for
from nexa_ds.corpus.store import Corpus, is_corpus
from nexa_ds.corpus.trained import TRAINED, find_trained, read_record, record_of, write_trained
from nexa_ds.errors import InputError
from nexa_ds.storage.files import link_or_copy, read_checked, replacing, write_checked

FOLDER = "trained"
_EXPORTED_HASHES = 2**20
_EXPORTED_SHARE = 16  # at most one gram in so many, so that they do not overlap enough to be chained into text


def records_of(model: Path, manifest: Manifest | None) -> list[Path]:
    """The records of a checkpoint, which has a `manifest`, or of an export. Empty if nothing is known."""
    if not manifest:
        return list(model.glob(TRAINED))
    run = run_of(model)
    if run.parent.name == "superseded":
        run = run.parent.parent
    return sorted((run / FOLDER).glob("*.grams")) or _from_corpora(run, manifest, set())


def remember(run: Path, records: Iterable[Path]) -> list[Path]:
    """Add records to those of `run`, and return all that it has."""
    (folder := run / FOLDER).mkdir(exist_ok=True)
    for record in records:
        target = folder / _name_of(record)
        if record.is_dir():
            if not target.exists():
                write_trained(target, read_record(record), ALL)
        elif not target.exists() or _could_be_linked(record, target):  # linking again mends a copy that is damaged
            with replacing(target) as draft:
                draft.unlink(missing_ok=True)
                link_or_copy(record, draft)
    return sorted(folder.glob("*.grams"))


def forget(run: Path) -> None:
    shutil.rmtree(run / FOLDER, ignore_errors=True)


def write_for_export(records: list[Path], folder: Path) -> None:
    if not records:
        return
    ids = grams = 0
    limit = ALL // _EXPORTED_SHARE
    for values, own_limit in (hashes for record in records for hashes in read_record(record)):
        ids += int((values < 2**ID_BITS).sum())
        grams += len(values)
        limit = min(limit, own_limit)
    least = 0 if ids <= _EXPORTED_HASHES else 2**ID_BITS
    sample = (Hashes(values[values >= least]) for record in records for values, _ in read_record(record))
    write_trained(folder / TRAINED, sample, min(limit, limit_for(grams, _EXPORTED_HASHES)))


def _name_of(record: Path) -> str:
    if record.parent.name == FOLDER and record.name != TRAINED:
        return record.name
    part = record if record.is_dir() else record.parent
    if is_corpus(part):
        return f"{read_corpus_manifest(part).fingerprint[:32]}.grams"
    with open(record, "rb") as file:  # an export's, by its checksum
        file.seek(-min(8, record.stat().st_size), os.SEEK_END)
        return f"{file.read().hex()}.grams"


def _could_be_linked(record: Path, target: Path) -> bool:
    return not record.samefile(target) and record.stat().st_dev == target.stat().st_dev


def _from_corpora(run: Path, manifest: Manifest, seen: set[Path]) -> list[Path]:
    """For a run that kept no records: those of its corpora and its ancestors', as far as they are still there."""
    parts = [path for path in (run / "corpus").glob("*") if is_corpus(path) and path.suffix != ".partial"]
    with suppress(InputError):
        corpus = Corpus(manifest.corpus.locate(run))
        if corpus.fingerprint == manifest.corpus.fingerprint:
            parts += corpus.paths
    records = [record for part in dict.fromkeys(map(Path.resolve, parts)) if (record := record_of(part))]
    parents = manifest.branch_from.sources if manifest.branch_from else []
    for given in {*manifest.init_from[1:], *parents[1:]}:
        parent = split_step(Path(given))[0]
        if parent not in seen and not is_export(parent) and (earlier := newest_manifest(parent)):
            home = run_of(candidates(parent)[0])
            records += sorted((home / FOLDER).glob("*.grams")) or _from_corpora(home, earlier, seen | {parent})
    return records


def remember_corpus(run: Path, corpus: Corpus, inherited: Sequence[Path], notify: Callable[[str], None]) -> None:
    """Record that `run` trains on `corpus`, and that its weights have seen the text of the `inherited` records."""
    own = {part: record_of(part) for part in corpus.paths}
    if unknown := [part for part, record in own.items() if not record]:
        notify(f"{unknown[0]} is too large to check its validation text for near-copies. Prepare it again for that.")
    remember(run, [*inherited, *filter(None, own.values())])


def skip_trained_validation(run: Path, corpus: Corpus) -> tuple[int, int]:
    """Have evaluations pass over what was trained on. Returns how many documents that is, and how many there are."""
    shards, records = corpus.split("validation", 1).shards, sorted((run / FOLDER).glob("*.grams"))
    asked = {"shards": [shard.identity for shard in shards], "records": [record.name for record in records]}
    note = read_checked(run / FOLDER / "skipped.json") or {}  # since the records of a large corpus take minutes
    if note.get("asked") != asked:
        found = find_trained(shards, corpus.tokenizer, records)
        note = {"asked": asked, "skipped": [np.flatnonzero(own).tolist() for own in found]}
        write_checked(run / FOLDER / "skipped.json", note)
    for shard, skipped in zip(shards, note["skipped"], strict=True):
        shard.skipped = frozenset(skipped)
    return sum(map(len, note["skipped"])), sum(len(shard.arrays[2]) for shard in shards)
