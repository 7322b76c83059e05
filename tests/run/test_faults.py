"""Signals, bad steps, hangs and full disks."""

import json
import signal
import sys

import psutil
import pytest
from helpers import (
    NEXA,
    ROOT,
    assert_identical,
    events,
    finish,
    log,
    newest,
    nexa,
    run,
    sets,
    start,
    start_ranks,
    state,
    wait_until,
)

from nexa_ds.cluster.watchdog import culprits
from nexa_ds.config.nexa_section import Guard
from nexa_ds.optim.guard import History, reason_to_skip, remember

INJECT = [sys.executable, ROOT / "tests/support/inject.py"]
LONG = ["--steps", 100_000, *sets(nexa__compile=False)]  # so many steps would turn the compiler on


@pytest.mark.parametrize(
    "number", [signal.SIGUSR1, *(pytest.param(one, marks=pytest.mark.slow) for one in (signal.SIGINT, signal.SIGTERM))]
)
def test_a_signal_to_one_rank_saves_all_and_a_second_job_is_refused(job, tmp_path, number):
    ranks = start_ranks(2, *NEXA, "pretrain", *job, tmp_path, *LONG, *sets(nexa__checkpoint__every=0))
    try:
        wait_until(lambda: len(log(tmp_path)) > 2)
        if number == signal.SIGUSR1:
            assert "in use by another job" in nexa("pretrain", *job, tmp_path, *LONG, status=2).stderr
    finally:
        ranks[1].send_signal(number)
        ranks[1].send_signal(signal.SIGTERM)  # launchers follow one signal with another
    statuses, outputs = finish(ranks)
    assert statuses == [75, 75], outputs
    assert newest(tmp_path) == len(log(tmp_path)) and state(tmp_path, newest(tmp_path))


@pytest.mark.slow
def test_a_time_limit_saves_in_time_and_minutes_trigger_saves(job, tmp_path):
    flags = sets(nexa__checkpoint__every=0, nexa__checkpoint__minutes=0.005)
    assert "time limit" in nexa("pretrain", *job, tmp_path, *LONG, "--time-limit", 0.3, *flags, status=75).stdout
    assert newest(tmp_path) == len(log(tmp_path))
    assert len(log(tmp_path)) < 30 or len(events(tmp_path, "checkpoint")) > 1


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 75), (signal.SIGKILL, -9)])
def test_no_rank_outlives_the_command(job, tmp_path, number, status):
    command = start(*NEXA, "pretrain", *job, tmp_path, *LONG, "--ranks", 2, "--max-restarts", 2)
    wait_until(lambda: len(log(tmp_path)) > 2)
    ranks = psutil.Process(command.pid).children(recursive=True)
    command.send_signal(number)
    assert finish([command])[0] == [status]
    wait_until(lambda: not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks), 20)
    assert len(ranks) == 2 and newest(tmp_path) == len(log(tmp_path)) and not events(tmp_path, "restart")


@pytest.mark.slow
def test_bad_steps_are_skipped_and_a_run_of_them_stops_the_job(reference, job, tmp_path):
    flags = sets(nexa__guard__max_skips=3, nexa__checkpoint__every=1, nexa__checkpoint__keep=20)
    done = run(*INJECT, *job, tmp_path, *flags, env={"FAULT": "nan 3 6 7 8"}, status=1)
    assert "steps 6 to 8 were all skipped" in done.stderr and "Traceback" not in done.text
    assert [row["step"] for row in log(tmp_path) if "skipped" in row] == [3, 6, 7, 8] and newest(tmp_path) == 5
    run(*INJECT, *job, tmp_path, *flags, "--stop-after", 13, env={"FAULT": "spike 13"})
    assert "gradient spike" in log(tmp_path)[12]["skipped"]
    assert [row["lr"] for row in log(tmp_path)] == [row["lr"] for row in log(reference)[:13]]  # skips delay no decay
    assert_identical(state(tmp_path, 12), state(tmp_path, 13))
    before, after = (
        json.loads((tmp_path / f"checkpoints/step-000000{step}/manifest.json").read_text())["progress"]
        for step in (12, 13)
    )
    assert before["router_load"] == after["router_load"] and before["updates"] == after["updates"] == 11


def test_the_guard_passes_noise_and_stops_spikes():
    history = History()
    for step in range(30):
        assert not reason_to_skip(history, Guard(), 3 + step % 3 / 10, 1 + step % 2)
        history = remember(history, 3 + step % 3 / 10, 1 + step % 2, "")
    assert "loss spike" in reason_to_skip(history, Guard(), 6, 1) and "gradient spike" in reason_to_skip(
        history, Guard(), 3, 40
    )
    assert not reason_to_skip(history, Guard(loss_spike=0, grad_spike=0), 6, 40)


@pytest.mark.slow
def test_fp16_overflows_are_logged_and_the_loss_scale_survives_a_resume(job, tmp_path):
    command = [*INJECT, *job]
    flags = [*sets(fp16__enabled=True, fp16__initial_scale_power=21, fp16__hysteresis=1), "--steps", 12]
    run(*command, tmp_path / "whole", *flags, env={"FAULT": "fp16"})
    run(*command, tmp_path / "parts", *flags, "--stop-after", 2, env={"FAULT": "fp16"})
    run(*command, tmp_path / "parts", *flags, env={"FAULT": "fp16"})
    rows = log(tmp_path / "whole")
    assert "fp16 overflow" in rows[0]["skipped"] and rows[-1]["loss"] < rows[0]["loss"] - 0.1
    assert_identical(state(tmp_path / "whole", 12), state(tmp_path / "parts", 12))


@pytest.mark.slow
def test_a_hung_rank_is_named(job, tmp_path):
    ranks = start_ranks(2, *INJECT, *job, tmp_path, *sets(nexa__guard__hang_seconds=30), env={"FAULT": "hang 7"})
    statuses, outputs = finish(ranks)
    assert statuses == [1, 1] and ": rank 1 on" in events(tmp_path, "hang")[0], outputs
    assert culprits({0: 9, 2: 9}, 3) == [1] and culprits({0: 9, 1: 9, 2: 8}, 3) == [2]


@pytest.mark.slow
def test_a_failed_write_is_reported_by_all_and_spares_the_older_checkpoint(job, tmp_path):
    statuses, outputs = finish(start_ranks(2, *INJECT, *job, tmp_path, env={"FAULT": "full 10"}))
    assert statuses == [1, 1] and all("No space left" in output and "Traceback" not in output for output in outputs), (
        outputs
    )
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000005"] and state(tmp_path, 5)
