"""The host's CPU time for a step of 1M tokens: plan, share out, split into micro-batches, read, count and pack.

The path that training takes and the chunk-by-chunk path take turns. The time is that of all the process's threads.
The corpus has 100M tokens and is in the page cache. No step repeats text.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from nexa_ds.batching.packing import pack
from nexa_ds.batching.shaper import Shaper
from nexa_ds.batching.split import chunk_cost, share_out, split_step
from nexa_ds.config.nexa_section import Batch
from nexa_ds.corpus.blocks import Budget
from nexa_ds.corpus.checksums import ChecksumPart, write_checksums
from nexa_ds.corpus.chunks import Chunk
from nexa_ds.corpus.store import Shard, Split
from nexa_ds.dispatch.dataloader import DataLoader
from nexa_ds.dispatch.order import Position, Step, shuffled
from nexa_ds.tokenizer.encoding import PARAGRAPH, SENTENCE, UNTRAINED, WORD

STEP_TOKENS, MICRO_TOKENS, ATTENTION_TOKENS = 2**20, 32_768, 4096
DOMAINS, DOMAIN_TOKENS, WARM_UP_STEPS, TURNS = 6, 2**24, 4, 3
CASES = {  # the shortest and longest document, and the part of each that is an untrained prompt
    "200 ± 20 tokens": (180, 220, 0.0),  # equal lengths would let the shaper reuse one share-out for every step
    "20 to 380 tokens, half prompt": (20, 380, 0.5),
    "2,000 to 100,000 tokens": (2000, 100_000, 0.0),
}

Cutter = Callable[[Sequence[Chunk]], Sequence[Sequence[Chunk]]]


def write_shard(folder: Path, domain: int, shortest: int, longest: int, prompt: float) -> dict[str, object]:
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
    return {"shard": str(domain), "tokens": len(marks), "documents": len(lengths), "masked": bool(prompt)}


def with_checksums(folder: Path, entries: Sequence[dict[str, object]]) -> dict[str, object]:
    domains = {entry["shard"]: {"train": entry, "validation": {"tokens": 0}} for entry in entries}
    manifest = {"checksums": True, "fingerprint": "", "vocab_size": 32_768, "dtype": "<u2", "domains": domains}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    write_checksums(folder)
    return manifest


def cut_chunk_by_chunk(chunks: Sequence[Chunk], ranks: int) -> list[list[Chunk]]:
    lengths = [len(chunk.tokens) for chunk in chunks]
    shares = share_out([chunk_cost(length, ATTENTION_TOKENS) for length in lengths], [1.0] * ranks)
    return [[chunks[index] for index in micro] for micro in split_step(lengths, shares, MICRO_TOKENS)[0]]


def take_steps(steps: Iterator[Step], cut: Cutter, count: int) -> tuple[float, list[tuple[object, ...]]]:
    """Milliseconds of CPU time a step, and each step's counts and cursor."""
    started, seen = time.process_time(), []
    for _, step in zip(range(count), steps, strict=False):
        for chunks in cut(step.chunks):
            pack(chunks, torch.device("cpu"))
        seen.append((step.tokens, step.predicted_tokens, step.squared_lengths, step.cursor))
    while True:  # the feed refills its queue, and that belongs to this turn
        spent = time.process_time()
        time.sleep(0.05)
        if time.process_time() - spent < 5e-4:
            return 1e3 * (spent - started) / count, list(seen)


def compare(splits: Sequence[Split], ranks: int, steps: int) -> tuple[float, float]:
    """The median turn's milliseconds a step, with arrays and chunk by chunk."""
    seq_len, read = splits[0].seq_len, shuffled(splits[1], 0)
    batch = Batch(tokens=STEP_TOKENS, seq_len=seq_len, micro_tokens=MICRO_TOKENS)
    shaper = Shaper(batch, ["rank"] * ranks, 0, ATTENTION_TOKENS, MICRO_TOKENS, MICRO_TOKENS)
    plan = [1 / DOMAINS] * DOMAINS, lambda number: (STEP_TOKENS, seq_len), [Position()] * DOMAINS, range(1, 10**6)
    # A feed reads slot by slot when it is given a plain function.
    with (
        closing(DataLoader(shuffled(splits[0], 0), *plan)) as arrays,
        closing(DataLoader(lambda domain, nth: read(domain, nth), *plan)) as plain,
    ):
        arrays.select(shaper.own_share)
        paths: list[tuple[Iterator[Step], Cutter]] = [
            (iter(arrays), shaper.cut),
            (iter(plain), lambda chunks: cut_chunk_by_chunk(chunks, ranks)),
        ]
        times = []
        for count in [WARM_UP_STEPS] + [steps] * TURNS:
            (ours, seen), (theirs, expected) = (take_steps(*path, count) for path in paths)
            assert seen == expected, "the two paths planned different steps"
            times.append((ours, theirs))
    ours, theirs = np.median(times[1:], axis=0)
    return ours, theirs


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--seq-len", type=int, nargs="+", default=[512, 2048])
    flags.add_argument("--steps", type=int, default=8, help="in each of three turns")
    options = flags.parse_args()
    print("| Documents | seq_len | Ranks | Host time a step | Chunk by chunk |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory(prefix="nexa-benchmark-") as scratch:
            entries = [write_shard(Path(scratch), domain, *case) for domain in range(DOMAINS)]
            manifest = with_checksums(Path(scratch), entries)
            for seq_len in options.seq_len:
                for ranks in (1, 64):
                    # Each path opens the files anew, so each pays for its own reads and checks.
                    parts = [ChecksumPart(Path(scratch), manifest, Budget()) for _ in range(2)]
                    splits = [Split([[Shard(own.path, one, "<u2", own)] for one in entries], seq_len) for own in parts]
                    ours, theirs = compare(splits, ranks, options.steps)
                    print(f"| {name} | {seq_len:,} | {ranks} | {ours:.1f} ms | {theirs:.0f} ms |", flush=True)
