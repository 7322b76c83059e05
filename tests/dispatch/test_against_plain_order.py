"""Planning, cutting and packing with arrays, against the functions that go chunk by chunk."""

import threading
from contextlib import closing

import numpy as np
import pytest
import torch
from data_order import plan_step
from hypothesis import given, settings
from hypothesis import strategies as st

from nexa_ds.batching.packing import ALIGNMENT, NO_DOMAIN, pack
from nexa_ds.batching.shaper import Shaper
from nexa_ds.batching.split import chunk_cost, pack_micro_batches, share_out
from nexa_ds.batching.tuning import Pace
from nexa_ds.config.nexa_section import Batch
from nexa_ds.corpus.chunks import IGNORED, Chunk
from nexa_ds.corpus.manifest import ShardEntry
from nexa_ds.corpus.store import Shard, Split
from nexa_ds.dispatch.dataloader import DataLoader
from nexa_ds.dispatch.order import Position, Shuffled
from nexa_ds.dispatch.shuffle import _Permutation, permute
from nexa_ds.tokenizer.encoding import UNTRAINED

CPU, SEEDS = torch.device("cpu"), st.integers(0, 2**32)


def write_shard(folder, name, lengths, rng):
    total = lengths.sum()
    marks = (rng.integers(0, 6, total) * (rng.random(total) < rng.choice([0, 0.05, 0.5]))).astype("u1")
    marks[rng.random(total) < rng.choice([0, 0, 0.01, 0.6, 1])] |= UNTRAINED
    dtype = rng.choice(["<u2", "<u4"])
    rng.integers(0, 2**16 if dtype == "<u2" else 2**20, total).astype(dtype).tofile(folder / f"{name}.tokens")
    marks.tofile(folder / f"{name}.marks")
    lengths.cumsum().astype("<i8").tofile(folder / f"{name}.ends")
    entry = {"shard": name, "tokens": int(total), "documents": len(lengths), "masked": bool(marks.max() >= UNTRAINED)}
    shard = Shard(folder, ShardEntry(**entry, identity=name), dtype)
    shard.arrays[0]._budget.spare_bytes *= int(total % 2)  # half are read by blocks, as large files are
    return shard


def random_split(folder, rng, seq_len):
    """Domains of one to three shards: tiny ones, short documents, and books that are halved before they are cut."""
    kinds = [(1, 3), (3, seq_len), (60, seq_len), (40, 3 * seq_len), (4, 150 * seq_len)]

    def shard(name):
        documents, longest = kinds[rng.integers(len(kinds))]
        return write_shard(folder, name, rng.integers(1, longest + 1, documents), rng)

    domains = range(rng.integers(1, 5))
    return Split([[shard(f"{domain}-{part}") for part in range(rng.integers(1, 4))] for domain in domains], seq_len)


def content(chunks):
    return [(chunk.domain, *((array.dtype, array.tolist()) for array in chunk[1:])) for chunk in chunks]


def rows(batch):
    return [tensor.tolist() for tensor in batch[:4]], batch.lengths


def packed_by_hand(chunks, filler, part, parts):
    whole = [
        (int(token), int(label), position, chunk.domain)
        for chunk in chunks
        for position, (token, label) in enumerate(zip(chunk.tokens, chunk.labels, strict=True))
    ] + [(0, IGNORED, position, NO_DOMAIN) for length in filler for position in range(length)]
    own = whole[part * len(whole) // parts : (part + 1) * len(whole) // parts]
    return [list(row) for row in zip(*own, strict=True)], (*(len(chunk.tokens) for chunk in chunks), *filler)


def blank_chunks(lengths):
    """Each has its index for a domain."""
    return [Chunk(index, *[np.zeros(length, np.int32)] * 3) for index, length in enumerate(lengths)]


def shaper_of(worker, speeds, micro_tokens, seq_len=512):
    batch = Batch(tokens=2**20, seq_len=seq_len, micro_tokens=micro_tokens)
    shaper = Shaper(batch, ["worker"] * len(speeds), worker, 700, micro_tokens, micro_tokens)
    shaper._paces = [Pace(speed) for speed in speeds]
    return shaper


@given(st.one_of(st.integers(1, 40), st.integers(1, 10**6)), st.integers(0, 2**64), st.integers(0, 10**6))
def test_permuting_ranges_gives_the_same_values(size, key, start):
    for first in (start % size, 4090 % size, max(0, size - 5)):
        indices = range(first, min(size, first + 30))
        assert _Permutation(size, key).between(first, indices.stop).tolist() == [permute(i, size, key) for i in indices]


@settings(max_examples=120)
@given(SEEDS, st.sampled_from([2, 5, 16, 33]), st.sampled_from([1, 6, 80]), st.booleans(), st.booleans())
def test_the_feed_gives_the_steps_and_cursors_of_plan_step(tmp_path_factory, seed, seq_len, slots, ramps, resumed):
    rng = np.random.default_rng(seed)
    split = random_split(tmp_path_factory.mktemp("split"), rng, seq_len)
    weights = rng.choice([0, 0.01, 1, 1, 1, 2.7], len(split.slots))
    weights[rng.integers(len(weights))] = 1
    shares, cursor = (weights / weights.sum()).tolist(), [Position()] * len(weights)
    if resumed:  # at 1e18, adding a chunk may leave a clock as it was
        clock = float(rng.choice([0, 1e9, 1e18]))
        cursor = [
            Position(int(rng.integers(1000)), int(rng.integers(2 * seq_len)), clock + rng.random() * slots * seq_len)
            for _ in weights
        ]
    sizes = [(slots * seq_len, seq_len)] * 4
    if ramps:
        sizes = [(int(rng.integers(seq_len, slots * seq_len + 1)), int(rng.integers(2, seq_len + 1))) for _ in sizes]
    with closing(DataLoader(Shuffled(split, seed), shares, sizes.__getitem__, cursor, range(4))) as feed:
        feed.select(lambda lengths: np.arange(0, len(lengths), 1 + seed % 2))
        for step in feed:
            expected = plan_step(step.number, cursor, shares, *sizes[step.number], Shuffled(split, seed))
            assert repr(step.cursor) == repr(expected.cursor)
            assert content(step.chunks) == content(expected.chunks)
            assert content([step.chunks[-1], *step.chunks[1:3]]) == content(
                [expected.chunks[-1], *expected.chunks[1:3]]
            )
            assert (step.tokens, step.predicted_tokens) == (expected.tokens, expected.predicted_tokens)
            assert step.squared_lengths == sum(len(chunk.tokens) ** 2 for chunk in expected.chunks)
            shaper = shaper_of(seed % 3, [1, 0.5, 1], 4 * seq_len, seq_len)
            for ours, theirs in zip(
                shaper.micro_batches(step.chunks), shaper.micro_batches(expected.chunks), strict=True
            ):
                assert rows(pack(ours, CPU, 1, 2)) == rows(pack(theirs, CPU, 1, 2))
            assert rows(pack(step.chunks, CPU)) == rows(pack(expected.chunks, CPU))
            cursor = expected.cursor


@pytest.fixture
def split(tmp_path):
    rng = np.random.default_rng(0)
    shard = write_shard(tmp_path, "only", rng.integers(1, 40, 3000), rng)
    shard.may_be_masked = True
    return Split([[shard]], 32)


def test_short_unmasked_documents_are_packed_without_reading_their_marks(tmp_path):
    for name, values in {"tokens": np.arange(800, dtype="<u2"), "marks": np.ones(800, "u1")}.items():
        values.tofile(tmp_path / f"a.{name}")
    np.arange(8, 801, 8, dtype="<i8").tofile(tmp_path / "a.ends")
    shard = Shard(tmp_path, ShardEntry(shard="a", tokens=800, documents=100, identity="a"), "<u2")
    read = Shuffled(Split([[shard]], 32), 0)
    (tmp_path / "a.marks").rename(tmp_path / "away")
    with closing(DataLoader(read, [1.0], lambda number: (256, 32), [Position()], range(1))) as feed:
        packed = rows(pack(next(iter(feed)).chunks, CPU))
    (tmp_path / "away").rename(tmp_path / "a.marks")
    assert packed == rows(pack(plan_step(0, [Position()], [1.0], 256, 32, read).chunks, CPU))


def test_a_rank_reads_its_own_share_alone_and_ahead_even_when_shares_change(split, monkeypatch):
    reads, selected, read_text = [], threading.Event(), Shard.read_text

    def spy(self, starts, *rest):
        reads.extend((start, threading.current_thread()) for start in starts.tolist())
        return read_text(self, starts, *rest)

    def sizes(number):
        assert threading.current_thread() is threading.main_thread() or selected.wait(60)
        return 1024, 32

    monkeypatch.setattr(Shard, "read_text", spy)
    with closing(DataLoader(Shuffled(split, 0), [1.0], sizes, [Position()], range(12))) as feed:
        shaper = shaper_of(1, [1, 1, 1, 1], 128, 32)
        feed.select(shaper.own_share)
        selected.set()
        for step in feed:
            cut = shaper.micro_batches(step.chunks)
            for chunks in cut:
                pack(chunks, CPU)
            read = sorted(start for start, _ in list(reads) if start in step.chunks.spans.start)
            if not 5 < step.number < 10:  # these may have been read for the earlier shares as well
                assert read == sorted(start for chunks in cut for start in chunks.spans.start)
            if step.number == 5:
                shaper = shaper_of(1, [1, 0.4, 1, 1], 128, 32)
                feed.select(shaper.own_share)
    assert all(thread.name.startswith("nexa-read") for _, thread in reads)


@pytest.mark.parametrize("method", ["read_marks", "read_text"])
def test_a_failed_read_is_raised_on_the_training_thread(split, monkeypatch, method):
    def fail(*arguments):
        raise OSError("stale file handle")

    monkeypatch.setattr(Shard, method, fail)
    feed = DataLoader(Shuffled(split, 0), [1.0], lambda number: (256, 32), [Position()], range(9))
    with closing(feed), pytest.raises(OSError, match="stale"):
        next(iter(feed))


@given(SEEDS, st.sampled_from([1, 2, 7]), st.sampled_from([0, 1, 30, 1024]), st.integers(512, 9000))
def test_an_ordinary_step_is_cut_chunk_by_chunk(seed, workers, count, micro_tokens):
    rng = np.random.default_rng(seed)
    lengths, speeds = rng.integers(1, rng.choice([4, 513]), count).tolist(), rng.choice([1, 1, 0.6], workers).tolist()
    shares = share_out([chunk_cost(length, 700) for length in lengths], speeds)
    cuts, shaper = pack_micro_batches(lengths, shares, micro_tokens), shaper_of(seed % workers, speeds, micro_tokens)
    assert [[chunk.domain for chunk in micro] for micro in shaper.micro_batches(blank_chunks(lengths))] == cuts[
        seed % workers
    ]
    assert shaper.share_tokens == [sum(lengths[index] for index in share) for share in shares]
    assert shaper.largest_tokens == max(sum(lengths[index] for index in micro) for cut in cuts for micro in cut)


@given(SEEDS, st.sampled_from([1, 2, 7, 64]), st.sampled_from([2048, 8192, 32_768]), st.booleans())
def test_a_large_step_is_cut_about_as_well(seed, workers, micro_tokens, uneven):
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(5, rng.choice([0, 0.5, 1.5]), rng.integers(1025, 3000)).clip(1, 2048).astype(int)
    speeds = rng.choice([1, 1, 0.6, 0.1], workers).tolist() if uneven else [1.0] * workers
    shapers, chunks = [shaper_of(worker, speeds, micro_tokens) for worker in range(workers)], blank_chunks(lengths)
    cuts = [[[chunk.domain for chunk in micro] for micro in shaper.micro_batches(chunks)] for shaper in shapers]
    shares = [sum(cut, []) for cut in cuts]
    assert sorted(sum(shares, [])) == list(range(len(lengths))) and len(set(map(len, cuts))) == 1
    assert sorted(shapers[-1].own_share(lengths)) == sorted(shares[-1])
    largest = max(lengths[micro].sum() for cut in cuts for micro in cut)
    assert {shaper.largest_tokens for shaper in shapers} == {largest} and largest <= micro_tokens
    costs = chunk_cost(lengths, 700)
    greedy = share_out(costs.tolist(), speeds)
    ours, best = (max(np.array([costs[share].sum() for share in each]) / speeds) for each in (shares, greedy))
    assert ours <= 1.02 * best
    assert len(cuts[0]) <= 1 + 1.1 * len(pack_micro_batches(lengths.tolist(), greedy, micro_tokens)[0])


@given(st.lists(st.integers(1, 150), max_size=5), st.integers(1, 3), st.sampled_from([None, 1, 100, 1024]))
def test_padding_reaches_the_wanted_length_in_short_filler_chunks(lengths, parts, bucket):
    chunks = [Chunk(index, *np.arange(3 * length).reshape(3, -1)) for index, length in enumerate(lengths)]
    round_up, unit = bucket and (lambda tokens: -(-tokens // bucket) * bucket), ALIGNMENT * parts
    batch = pack(chunks, CPU, parts - 1, parts, round_up)
    filler, wanted = batch.lengths[len(lengths) :], max(1, round_up(sum(lengths)) if bucket else sum(lengths))
    assert sum(batch.lengths) == wanted + -wanted % unit
    assert all(0 < length <= max([unit, *lengths]) for length in filler) and (bucket or len(filler) <= 1)
    assert rows(batch) == packed_by_hand(chunks, filler, parts - 1, parts)
