"""`nexa prepare` on 20 and 200 MB of JSON Lines, beside bare `tokenizers`."""

import json
import os
import random
import resource
import subprocess
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import median

import psutil
from common import NEXA, parser, workspace
from tokenizers import Tokenizer

from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.dataloader import DataLoader
from nexa_ds.dispatch.order import Position, Shuffled


def write_input(path: Path, paragraphs: list[str], megabytes: int) -> None:
    """Real paragraphs in new orders, so that no document repeats."""
    rng = random.Random(0)
    with open(path, "w") as file:
        while file.tell() < megabytes * 10**6:
            text = "\n\n".join(rng.choices(paragraphs, k=rng.randint(4, 30)))
            file.write(json.dumps({"text": text, "domain": rng.choice("abcdef")}) + "\n")


def run_prepare(source: Path, tokenizer: Path, out: Path, flags: Sequence[str] = ()) -> tuple[float, float, int]:
    """Seconds, the share of all cores used, and the peak memory of all its processes together."""
    before, started, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter(), 0
    process = psutil.Popen(
        [*NEXA, "prepare", source, "--out", out, "--tokenizer", tokenizer, *flags], stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        try:
            peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children())))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.2)
    assert process.returncode == 0
    seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    used = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, used / seconds / len(os.sched_getaffinity(0)), peak


def bare_seconds(source: Path, tokenizer: Path) -> float:
    backend = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    texts = [json.loads(line)["text"] for line in source.read_text().splitlines()]
    started = time.perf_counter()
    for first in range(0, len(texts), 1000):
        backend.encode_batch(texts[first : first + 1000])
    return time.perf_counter() - started


def seek_seconds(corpus: Path) -> float:
    """Open the corpus and read a step at the end of its first epoch."""
    started = time.perf_counter()
    split = Corpus([corpus]).split("train", 512)
    cursor = [Position(slots - 20) for slots in split.slots]
    with closing(DataLoader(Shuffled(split, 0), [1 / 6] * 6, lambda step: (8192, 512), cursor, range(1, 2))) as loader:
        next(iter(loader))
    return time.perf_counter() - started


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    with workspace(parser(__doc__).parse_args().data, 32_768) as (folder, small):
        sample = Corpus([small])
        pool = [
            part for _, tokens in sample.documents("train") for part in sample.tokenizer.decode(tokens).split("\n\n")
        ]
        results = {}
        for size in (20, 200):
            write_input(folder / f"{size}.jsonl", pool, size)
            results[size] = seconds, cores, peak = run_prepare(folder / f"{size}.jsonl", small, folder / str(size))
            print(
                f"{size} MB: {seconds:.1f} s, {size / seconds:.1f} MB/s, {cores:.0%} of all cores, "
                f"peak {peak / 1e6:.0f} MB"
            )
        print(
            f"200 over 20 MB: time {results[200][0] / results[20][0]:.2f}, "
            f"memory {results[200][2] / results[20][2]:.2f}"
        )
        seeks = [[seek_seconds(folder / str(size)) for size in (20, 200)] for _ in range(50)]
        print("open and seek: {:.2f} ms and {:.2f} ms".format(*(1e3 * median(own) for own in zip(*seeks, strict=True))))
        print(
            f"rate over bare encode_batch on 200 MB: {bare_seconds(folder / '200.jsonl', small) / results[200][0]:.2f}"
        )
