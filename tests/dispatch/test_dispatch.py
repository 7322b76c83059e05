import threading
from collections import Counter

import pytest
from data_order import plan_step
from helpers import wait_until
from hypothesis import given
from hypothesis import strategies as st

from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.dataloader import MAX_DEPTH, MAX_WORKERS, DataLoader, IoLoad, IoPlan, tune_io
from nexa_ds.dispatch.order import Position, Shuffled, mixture_shares, validation_chunks
from nexa_ds.dispatch.shuffle import permute
from nexa_ds.keys import key64

START, EVEN = [Position()] * 3, [1 / 3] * 3


def planned(read, shares, steps, budget=256, seq_len=64):
    cursor = START
    for number in range(1, steps + 1):
        step = plan_step(number, cursor, shares, budget, seq_len, read)
        cursor = step.cursor
        yield step


def content(step):
    return step.number, step.cursor, [chunk.tokens.tolist() for chunk in step.chunks]


@pytest.fixture
def split(corpus):
    return Corpus([corpus]).split("train", 64)


@given(st.integers(1, 300), st.integers(0, 2**64))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(index, size, key) for index in range(size)) == list(range(size))


def test_permute_mixes():
    places = Counter(permute(0, 10, key) for key in range(2000))
    assert min(places.values()) > 150 and permute(5, 10**15, 1) != permute(5, 10**15, 2)


@pytest.mark.parametrize("seq_len", [64, 9])
def test_steps_take_an_epoch_s_tokens_once_each_in_order(split, seq_len):
    read = Shuffled(split, 0)
    epoch = [token for nth in range(split.slots[2]) for chunk in read(2, nth) for token in chunk.tokens]
    steps = list(planned(read, EVEN, 120, seq_len=seq_len))
    assert [token for step in steps for chunk in step.chunks if chunk.domain == 2 for token in chunk.tokens][
        : len(epoch)
    ] == epoch
    assert all(
        256 - seq_len < step.tokens <= 256 and max(len(chunk.tokens) for chunk in step.chunks) <= seq_len
        for step in steps
    )


def test_the_mixture_holds_in_tokens(split):
    shares = mixture_shares(["a", "b", "c"], split.tokens, {"a": 3, "b": 0})
    tokens = Counter()
    for chunk in (chunk for step in planned(Shuffled(split, 0), shares, 100) for chunk in step.chunks):
        tokens[chunk.domain] += len(chunk.tokens)
    assert [tokens[domain] / tokens.total() for domain in range(3)] == pytest.approx([0.75, 0, 0.25], abs=0.005)


def test_every_domain_is_validated_however_small_the_budget(corpus):
    assert {chunk.domain for chunk in validation_chunks(Corpus([corpus]).split("validation", 64), 1)} == {0, 1, 2}


def test_the_feed_delivers_the_plan_from_any_cursor_under_any_tuning(split):
    expected = list(planned(Shuffled(split, 0), EVEN, 30))
    feed, got = DataLoader(Shuffled(split, 0), EVEN, lambda number: (256, 64), expected[9].cursor, range(11, 31)), []
    for step in feed:
        got.append(content(step))
        feed.plan = IoPlan(1 + step.number % 5, step.number % 9, 1 + step.number % 3)
    feed.close()
    assert got == list(map(content, expected[10:]))


def test_a_reader_s_error_comes_before_the_steps_already_queued(split):
    broken = threading.Event()

    class Failing(Shuffled):
        def locate(self, *place):
            if broken.is_set():
                raise OSError("stale file handle")
            return super().locate(*place)

    feed = DataLoader(Failing(split, 0), EVEN, lambda number: (1024, 64), START, range(1, 100))
    steps = iter(feed)
    wait_until(lambda: len(feed._ready) == feed.plan.depth)
    broken.set()
    next(steps)
    wait_until(lambda: feed._error)
    with pytest.raises(OSError, match="stale"):
        next(steps)
    feed.close()


@given(st.floats(0.01, 10), st.floats(0, 10), st.floats(0, 5), st.floats(0, 1))
def test_the_io_tuner_settles_within_bounds_on_enough_readers(step, reads, slowest, host):
    plan = IoPlan()
    for _ in range(12):
        before = plan
        plan, reason = tune_io(plan, IoLoad(step, max(0, reads / plan.workers - step), reads, slowest, host, 0.5))
        assert 1 <= plan.workers <= MAX_WORKERS and plan.depth <= MAX_DEPTH and (plan == before or reason)
    assert plan == before and (plan.workers == MAX_WORKERS or reads / plan.workers <= step)


def test_the_io_tuner_backs_off_on_a_busy_host_only():
    plan = IoPlan(16, 64, 4)
    assert tune_io(plan, IoLoad(1, 0, 0.01, 0.001, 0.99, 1))[0].workers == 2
    assert tune_io(plan, IoLoad(1, 0, 0.01, 0.001, 0.2, 1)) == (plan, "")


def test_keys_never_change():
    """Stored cursors mean a place in this order, so it is part of the checkpoint format."""
    assert [permute(index, 1000, key64(0, 1, 2)) for index in range(4)] == [636, 163, 3, 554]
