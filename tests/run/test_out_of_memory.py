"""Running out of memory."""

import sys

import pytest
from helpers import (
    ROOT,
    assert_identical,
    assert_same_run,
    events,
    finish,
    layout,
    log,
    newest,
    run,
    start_ranks,
    state,
)

INJECT = [sys.executable, ROOT / "tests/support/inject.py"]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_running_out_of_memory_shrinks_the_micro_batch_and_loses_no_step(reference, job, tmp_path, ranks):
    flags = layout(2, ranks, batch__adaptive=True, batch__micro_tokens=512, checkpoint__every=0)
    statuses, outputs = finish(start_ranks(ranks, *INJECT, *job, tmp_path, *flags, env={"FAULT": "memory 4 200"}))
    assert statuses == [0] * ranks, outputs
    assert events(tmp_path, "resume")[0] == "Resuming from step 3." and log(tmp_path)[-1]["micro_tokens"] < 200
    assert_same_run(reference, tmp_path)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_a_rank_with_no_memory_left_at_all_still_saves(reference, job, tmp_path, ranks):
    flags = layout(2, ranks, batch__adaptive=True, batch__micro_tokens=512, checkpoint__every=0)
    statuses, outputs = finish(start_ranks(ranks, *INJECT, *job, tmp_path, *flags, env={"FAULT": "brim 4"}))
    assert statuses == [0] * ranks and "are lost" not in outputs[-1], outputs
    assert events(tmp_path, "resume") == ["Resuming from step 3."]
    assert_same_run(reference, tmp_path)


@pytest.mark.slow
def test_gaps_in_the_heap_do_not_end_a_run_that_fits(expert_parallel, job, tmp_path):
    statuses, outputs = finish(start_ranks(2, *INJECT, *job, tmp_path, *layout(2, 2), env={"FAULT": "gap 4"}))
    assert statuses == [0, 0], outputs
    assert ["returning freed memory" in message for message in events(tmp_path, "memory")] == [True]
    assert_identical(state(expert_parallel, 20), state(tmp_path, 20))


@pytest.mark.slow
def test_a_run_that_cannot_fit_saves_and_says_what_to_change(job, tmp_path):
    done = run(*INJECT, *job, tmp_path, env={"FAULT": "memory 4 100"}, status=1)
    assert "Lower nexa.batch.micro_tokens" in done.stderr and "Traceback" not in done.text
    assert newest(tmp_path) == 3 and state(tmp_path, 3)


@pytest.mark.slow
def test_a_rescue_save_that_blocks_is_given_up_and_the_run_goes_on(reference, job, tmp_path):
    flags = layout(2, 2, batch__adaptive=True, batch__micro_tokens=512, guard__hang_seconds=30)
    command = [sys.executable, ROOT / "tests/support/stuck_rescue.py", *job, tmp_path, *flags]
    statuses, outputs = finish(start_ranks(2, *command, env={"FAULT": "memory 7 200"}))
    assert statuses == [0, 0] and "since the last checkpoint are lost" in outputs[0], outputs
    assert events(tmp_path, "resume")[0] == "Resuming from step 5."
    assert_same_run(reference, tmp_path)
