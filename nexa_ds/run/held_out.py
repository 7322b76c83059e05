"""Keep a run's validation text apart from all that the run and its ancestors have trained on."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from nexa_ds.checkpoint.trained_text import FOLDER, remember
from nexa_ds.corpus.store import Corpus
from nexa_ds.corpus.trained import find_trained, record_of
from nexa_ds.errors import InputError
from nexa_ds.ingest.questions import trained_files
from nexa_ds.storage.files import read_checked, write_checked


def remember_corpus(run: Path, corpus: Corpus, inherited: Sequence[Path], notify: Callable[[str], None]) -> None:
    """Record that `run` trains on `corpus`, and that its weights have seen the text of the `inherited` records."""
    own = {part: record_of(part) for part in corpus.paths}
    if unknown := [part for part, record in own.items() if not record]:
        notify(f"{unknown[0]} is too large to check its validation text for near-copies. Prepare it again for that.")
    remember(run, [*inherited, *filter(None, own.values())])


def check_benchmarks(run: Path, files: Sequence[str]) -> None:
    if files and (trained := trained_files(files, sorted((run / FOLDER).glob("*.grams")))):
        raise InputError(
            f"The benchmark {trained[0]} is in the training text of this run or of its parent, so its score would "
            "mean nothing. Prepare the corpus without it."
        )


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
