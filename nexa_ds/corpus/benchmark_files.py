"""Leave out the benchmarks that lie among a folder's data."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nexa_ds.corpus.formats import Source
from nexa_ds.corpus.hash_files import read_trained
from nexa_ds.corpus.questions import question_ids
from nexa_ds.corpus.sketches import MOST_TRAINED, Overlap, Sketches
from nexa_ds.corpus.splits import given_splits, split_name

BENCHMARK = (
    "it is a benchmark of multiple-choice questions, and a model that trains on it cannot be scored on it. "
    "To train on it, name the file itself as an input (unpacked, if it is in an archive)"
)


def without_benchmarks(sources: list[Source], is_beside_data: bool) -> tuple[list[Source], list[Path]]:
    """Part one input's sources into data and benchmarks. A named file is data, and so is a folder of only questions.

    `is_beside_data` says that the input is an archive's content, and that other data lies beside the archive.
    """
    from nexa_ds.corpus.questions import is_benchmark  # which reads its files through sources.py

    if len(sources) < 2 and not is_beside_data:
        return sources, []
    benchmarks = dict.fromkeys(
        source.path
        for source, given in zip(sources, given_splits(sources), strict=True)
        if not given.split and split_name(source).split != "train" and is_benchmark(source)
    )
    data = [source for source in sources if source.path not in benchmarks]
    if not data and not is_beside_data:
        return sources, []
    if is_beside_data or any(source.format != "archive" for source in data):
        data = [replace(one, is_beside_data=True) if _may_hold_benchmarks(one) else one for one in data]
    return data, list(benchmarks)


def benchmark_notices(left_out: list[tuple[Path, str]]) -> list[tuple[Path, str]]:
    return [(path, f"Left out {path}: {reason}.") for path, reason in left_out if reason == BENCHMARK]


def _may_hold_benchmarks(source: Source) -> bool:
    return source.format == "archive" and split_name(source).split != "train"


def trained_files(files: Sequence[str], records: Iterable[Path]) -> list[str]:
    """Those of these benchmarks of which too many questions were trained on, from a file of any name or format."""
    each = [question_ids(Path(file)) for file in files]
    ids = np.array([one for own in each for one in own], np.uint64)
    overlap = Overlap(Sketches(ids, np.zeros(len(ids), np.int64), np.zeros(0, np.uint64)))
    for record in records:
        if not record.is_dir():
            overlap.add(read_trained(record))
    verdicts = np.split(overlap.trained(), np.cumsum(list(map(len, each))))
    return [file for file, own in zip(files, verdicts, strict=False) if own.sum() > MOST_TRAINED * len(own)]
