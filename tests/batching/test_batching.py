"""The controllers, on simulated clusters."""

import math
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from nexa_ds.batching.split import chunk_cost, pack_micro_batches, share_out
from nexa_ds.batching.tuning import Pace, SizeSearch, size_ladder, update_paces, update_search

RANKS = st.sampled_from([2, 3, 8, 64, 512])


@given(st.sampled_from([1, 2, 7, 512]), st.integers(0, 2000), st.integers(512, 5000), st.integers(0, 99))
def test_a_cut_takes_each_chunk_once_within_limits_and_near_the_best_time(ranks, chunks, micro_tokens, seed):
    rng = random.Random(seed)
    lengths, speeds = [rng.randint(1, 512) for _ in range(chunks)], [rng.uniform(0.3, 1) for _ in range(ranks)]
    costs = [chunk_cost(length, 500) for length in lengths]
    shares = share_out(costs, speeds)
    cuts = pack_micro_batches(lengths, shares, micro_tokens)
    assert sorted(index for cut in cuts for micro in cut for index in micro) == list(range(chunks))
    assert len(set(map(len, cuts))) == 1 and cuts[0]
    assert all(sum(lengths[index] for index in micro) <= micro_tokens for cut in cuts for micro in cut)
    slowest = max(sum(costs[index] for index in share) / speed for share, speed in zip(shares, speeds, strict=True))
    assert slowest <= (sum(costs) + ranks * max(costs, default=0)) / sum(speeds) + 1e-6


def test_a_long_chunk_weighs_more_than_its_tokens():
    shares = share_out([chunk_cost(length, 1000) for length in [4000] + [100] * 100], [1, 1])
    assert shares[0] == [0]


def simulate(paces, speeds, steps, rng, noise):
    for _ in range(steps):
        costs = [pace.speed for pace in paces]
        paces = update_paces(
            paces,
            costs,
            [cost / speed * rng.uniform(1 - noise, 1 + noise) for cost, speed in zip(costs, speeds, strict=True)],
        )
        yield paces


@settings(max_examples=15)
@given(RANKS, st.integers(0, 99))
def test_shares_are_steady_under_noise_and_one_hiccup(ranks, seed):
    paces = update_paces([Pace()] * ranks, [1] * ranks, [9] + [1] * (ranks - 1))
    assert all(
        pace.speed == 1 for paces in simulate(paces, [1] * ranks, 30, random.Random(seed), 0.06) for pace in paces
    )


@settings(max_examples=15)
@given(RANKS, st.floats(0.15, 0.6), st.integers(0, 99))
def test_a_straggler_is_relieved_named_and_restored(ranks, slow, seed):
    rng = random.Random(seed)
    *_, paces = simulate([Pace()] * ranks, [slow] + [1] * (ranks - 1), 16, rng, 0.03)
    assert abs(math.log(paces[0].speed / slow)) < 0.15 and paces[0].slow_steps >= 10
    assert all(pace.speed == 1 and not pace.slow_steps for pace in paces[1:])
    *_, paces = simulate(paces, [1] * ranks, 8, rng, 0.03)
    assert all(pace.speed == 1 for pace in paces)


@given(st.integers(0, 6), st.integers(0, 6), st.integers(0, 6), st.integers(0, 99))
def test_the_size_search_ends_on_the_fastest_that_fits(first, fastest, limit, seed):
    rng, ladder = random.Random(seed), size_ladder(256, 16_384)
    search = SizeSearch(ladder[first])
    for _ in range(40):
        seconds = (1 + 0.15 * abs(math.log2(search.size / ladder[fastest]))) * rng.uniform(1, 1.04)
        before, (search, reason) = search.size, update_search(search, ladder, ladder[limit], seconds, 0.5)
        assert search.size <= ladder[limit] and (search.size == before or reason)
    assert search.size == ladder[min(fastest, limit)] and search.settled_steps
    assert not update_search(SizeSearch(256, {}, 50, 0.2), ladder, 1e9, 1, 0.9)[
        0
    ].settled_steps  # the host's load shifted
