"""The host's CPU time for a step of 1M tokens: plan, share out, split into micro-batches, read, count and pack.

The time is that of all the process's threads.
The corpus has 100M tokens and is in the page cache. No step repeats text.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from nexa_ds.batching.packing import pack
from nexa_ds.batching.shaper import Shaper
from nexa_ds.config.nexa_section import Batch
from nexa_ds.corpus.blocks import Budget
from nexa_ds.corpus.checksums import ChecksumPart, write_checksums
from nexa_ds.corpus.manifest import ShardEntry, read_corpus_manifest
from nexa_ds.corpus.store import Shard, Split
from nexa_ds.dispatch.dataloader import DataLoader
from nexa_ds.dispatch.order import Position, Shuffled, Step
from nexa_ds.dispatch.schedule import step_sizes
from nexa_ds.tokenizer.encoding import PARAGRAPH, SENTENCE, UNTRAINED, WORD

STEP_TOKENS, MICRO_TOKENS, ATTENTION_TOKENS = 2**20, 32_768, 4096
DOMAINS, DOMAIN_TOKENS, WARM_UP_STEPS, TURNS = 6, 2**24, 4, 3
CASES = {  # the shortest and longest document, and the part of each that is an untrained prompt
    "200 ± 20 tokens": (180, 220, 0.0),  # equal lengths would let the shaper reuse one share-out for every step
    "20 to 380 tokens, half prompt": (20, 380, 0.5),
    "2,000 to 100,000 tokens": (2000, 100_000, 0.0),
}


def write_shard(folder: Path, domain: int, shortest: int, longest: int, prompt: float) -> ShardEntry:
    """Random tokens, with sentences of about 25 and paragraphs of about 125. Returns the manifest's entry."""
    rng = np.random.default_rng(domain)
    lengths = rng.integers(shortest, longest + 1, 2 * DOMAIN_TOKENS // (shortest + longest))
    kinds = np.repeat(np.array([0, WORD, SENTENCE, PARAGRAPH], np.uint8), [30, 90, 4, 1])
    marks = kinds[rng.integers(0, len(kinds), lengths.sum(), np.uint8)]
    prompts = (prompt * lengths).astype(int)
    marks |= np.tile(np.array([UNTRAINED, 0], np.uint8), len(lengths)).repeat(
        np.stack([prompts, lengths - prompts], 1).ravel()
    )
    rng.integers(0, 32_768, len(marks), np.uint16).tofile(folder / f"{domain}.tokens")
    marks.tofile(folder / f"{domain}.marks")
    lengths.cumsum().astype("<i8").tofile(folder / f"{domain}.ends")
    return ShardEntry(
        shard=str(domain), identity=str(domain), tokens=len(marks), documents=len(lengths), masked=bool(prompt)
    )


def with_checksums(folder: Path, entries: Sequence[ShardEntry]) -> ChecksumPart:
    empty = {"shard": "none", "tokens": 0, "documents": 0}
    domains = {entry.shard: {"train": entry.model_dump(), "validation": empty} for entry in entries}
    manifest = {"format_version": 1, "fingerprint": "", "tokenizer_fingerprint": "", "dtype": "<u2", "domains": domains}
    sizes = {"vocab_size": 32_768, "documents": 0, "tokens": 0, "part": 0, "parts": 1}
    (folder / "manifest.json").write_text(json.dumps({**manifest, **sizes, "dropped": {}}))
    write_checksums(folder)
    return ChecksumPart(folder, read_corpus_manifest(folder), Budget())


def take_steps(steps: Iterator[Step], shaper: Shaper, count: int) -> float:
    """Milliseconds of CPU time a step."""
    started = time.process_time()
    for step in islice(steps, count):
        for chunks in shaper.micro_batches(step.chunks):
            pack(chunks, torch.device("cpu"))
    while True:  # the dataloader refills its queue, and that belongs to this turn
        spent = time.process_time()
        time.sleep(0.05)
        if time.process_time() - spent < 5e-4:
            return 1e3 * (spent - started) / count


def measure(split: Split, ranks: int, steps: int) -> float:
    """The median turn's milliseconds a step."""
    batch = Batch(tokens=STEP_TOKENS, seq_len=split.seq_len, micro_tokens=MICRO_TOKENS)
    shaper = Shaper(batch, ["rank"] * ranks, 0, ATTENTION_TOKENS, MICRO_TOKENS, MICRO_TOKENS)
    sizes, shares, cursor = partial(step_sizes, batch), [1 / DOMAINS] * DOMAINS, [Position()] * DOMAINS
    with closing(DataLoader(Shuffled(split, 0), shares, sizes, cursor, range(1, 10**6))) as loader:
        loader.select(shaper.own_share)
        batches = iter(loader)
        take_steps(batches, shaper, WARM_UP_STEPS)
        return float(np.median([take_steps(batches, shaper, steps) for _ in range(TURNS)]))


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--seq-len", type=int, nargs="+", default=[512, 2048])
    flags.add_argument("--steps", type=int, default=8, help="in each of three turns")
    options = flags.parse_args()
    print("| Documents | seq_len | Ranks | Host time a step |\n|---|---|---|---|")
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory(prefix="nexa-benchmark-") as scratch:
            entries = [write_shard(Path(scratch), domain, *case) for domain in range(DOMAINS)]
            for seq_len in options.seq_len:
                for ranks in (1, 64):
                    part = with_checksums(Path(scratch), entries)  # anew, so that each pays for its reads and checks
                    split = Split([[Shard(part.path, entry, "<u2", part)] for entry in entries], seq_len)
                    print(
                        f"| {name} | {seq_len:,} | {ranks} | {measure(split, ranks, options.steps):.1f} ms |",
                        flush=True,
                    )
