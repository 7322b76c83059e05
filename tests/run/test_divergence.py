"""A run that diverges: what it keeps, what it says, and how it recovers."""

import math
import random
import shlex
import shutil

import pytest
from helpers import assert_same_run, column, events, kept_steps, layout, log, manifest, nexa, sets

from nexa_ds import Trainer, export
from nexa_ds.config.nexa_section import Guard
from nexa_ds.errors import NexaError
from nexa_ds.optim.guard import Health

OFTEN = {"nexa.checkpoint.every": 1, "nexa.checkpoint.keep": 1, "nexa.checkpoint.keep_best": False}
WILD = {"nexa.optimizer.lr": 30, "nexa.guard.max_skips": 5}


def printed_command(trainer):
    with pytest.raises(NexaError, match="diverged") as stopped:
        trainer.train()
    words = shlex.split(str(stopped.value).splitlines()[-1])
    assert words[:2] == ["nexa", "pretrain"]
    return words[1:]


def test_the_printed_command_gives_the_undisturbed_run(config, corpus, tmp_path):
    out, whole = tmp_path / "a run", tmp_path / "whole"
    Trainer(config, corpus, whole).train()
    Trainer(config, corpus, out, overrides=OFTEN, stop_after=9).train()
    command = printed_command(Trainer(out=out, overrides=WILD, allow_changes=True))
    assert kept_steps(out) == [9, 10]
    assert nexa("verify", out, status=1).stdout.splitlines()[:2] == ["step-00000009  ok", "step-00000010  DIVERGED"]
    assert "had diverged" in (export(f"{out}@last", tmp_path / "model") / "README.md").read_text()
    assert "| step 9 of 20," in (export(out, tmp_path / "model") / "README.md").read_text()
    assert Trainer(out=tmp_path / "branch", branch_from=out, stop_after=9).step == 9
    nexa(*command)
    assert column(out) == column(whole) and log(out, "evals")[-1] == log(whole, "evals")[-1]


@pytest.mark.parametrize("settings", [{}, OFTEN])
@pytest.mark.slow
def test_a_run_that_was_never_healthy_starts_again(config, corpus, settings, tmp_path):
    command = printed_command(Trainer(config, corpus, tmp_path / "run", overrides=WILD | settings))
    assert "Warning" not in nexa(*command).stdout
    assert log(tmp_path / ("run-again" if settings else "run"), "evals")[-1]["val_loss"] < math.log(400) - 0.2


def test_a_run_that_ends_worse_says_so(config, corpus, tmp_path):
    Trainer(config, corpus, tmp_path, 12, WILD | {"nexa.guard.loss_spike": 0, "nexa.guard.grad_spike": 0}).train()
    assert "ends worse than it began" in events(tmp_path, "done")[0]
    assert (tmp_path / "checkpoints/step-00000012/diverged").exists()


@pytest.fixture(scope="module")
def rolled_back(config, corpus, tmp_path_factory):
    """A run whose rate is raised at step 8, and a copy from just before."""
    out = tmp_path_factory.mktemp("rollback") / "run"
    Trainer(config, corpus, out, 30, {"nexa.checkpoint.keep": 1, "nexa.guard.max_rollbacks": 1}, stop_after=8).train()
    before = shutil.copytree(out, out.with_name("before"))
    Trainer(out=out, overrides=WILD, allow_changes=True).train()
    return out, before


def test_a_rollback_needs_nobody_and_no_interruption_changes_it(rolled_back, tmp_path):
    whole, before = rolled_back
    assert "going on from step 8, with a peak learning rate of 0.003" in events(whole, "rollback")[0]
    assert column(whole, "step") == list(range(1, 31)) and column(whole)[-1] < column(whole)[7]
    out = shutil.copytree(before, tmp_path / "run")
    for stop_after in (9, 10, 16, None):
        Trainer(out=out, overrides=WILD, allow_changes=True, stop_after=stop_after).train()
    assert column(out) == column(whole) and manifest(out)["progress"]["rollbacks"] == 1


@pytest.mark.slow
def test_a_rollback_is_the_same_on_another_layout(rolled_back, tmp_path):
    out = shutil.copytree(rolled_back[1], tmp_path / "run")
    nexa("pretrain", "--out", out, "--allow-changes", "--ranks", 2, *layout(3, 2), *sets(**WILD))
    assert_same_run(rolled_back[0], out)


def test_a_rollback_to_the_start_and_the_last_one(config, corpus, tmp_path):
    Trainer(config, corpus, tmp_path / "run", overrides=WILD | {"nexa.guard.max_rollbacks": 1}).train()
    Trainer(config, corpus, tmp_path / "plain", overrides={"nexa.optimizer.lr": 0.001}).train()
    assert column(tmp_path / "run") == column(tmp_path / "plain")
    again = Trainer(out=tmp_path / "run", steps=40, overrides={"nexa.optimizer.lr": 40}, allow_changes=True)
    assert "--allow-changes" in printed_command(again)


def test_noise_is_no_divergence_and_a_slow_rise_is():
    rng, health = random.Random(0), Health()
    for step in range(1, 20_000):
        health = health.after(step, rng.gauss(2.5 + 5 / step**0.5, 0.3), Guard(), 32_768)
        assert not health.has_diverged
    assert health.healthy_step > 19_990 and not health.worse_than_it_began(2.6, 32_768)
    for step in range(2000):
        health = health.after(20_000 + step, 2.5 + step / 1000, Guard(), 32_768)
    assert health.has_diverged and health.healthy_step < 20_600
