"""The Python API in this process: the same run as the command, and a process that stays the caller's."""

import gc
import json
import logging
import os
import signal
import sys
import threading
import time
import warnings
import weakref

import pytest
import torch
from helpers import assert_identical, events, log, nexa, run, sample_records, state, wait_until, write_jsonl

from nexa_ds import InputError, Interrupted, NexaError, Trainer, __version__, evaluate, export, prepare
from nexa_ds.cluster.out_of_memory import Rescue
from nexa_ds.engine.engine import Engine
from nexa_ds.telemetry.probes import Probes


def surroundings():
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return (
        handlers,
        dict(os.environ),
        logging.root.manager.disable,
        list(warnings.filters),
        sys.excepthook,
        torch.get_num_threads(),
    )


def during_step(number, action):
    """An extra loss of 0 that calls `action` in the middle of a step. Each step here has one micro-batch."""
    calls = []

    def loss(outputs):
        if torch.is_grad_enabled():
            calls.append(None)
            if len(calls) == number:
                action()
        return 0 * outputs.hidden[:, 0]

    return {"extra_losses": {"zero_loss": loss}, "overrides": {"nexa.batch.micro_tokens": 512}}


def test_steps_and_train_mixed_over_three_trainers_give_the_commands_run(reference, config, corpus, tmp_path):
    before = surroundings()
    first = Trainer(config, corpus, tmp_path)
    with torch.autocast("cpu"), torch.inference_mode():
        rows = [first.train_step() for _ in range(3)]
    assert surroundings() == before
    with Trainer(str(config), [str(corpus)], str(tmp_path)) as second:  # it closes the first, which saves
        assert second.step == 3
        rows += [second.train_step() for _ in range(4)]
    with pytest.raises(InputError, match="is closed, at step 3"):
        first.train_step()
    third = Trainer(config, corpus, tmp_path)
    rows.append(third.train_step())
    last = third.train()
    assert surroundings() == before and third.done
    assert_identical(state(reference, 20), state(tmp_path, 20))
    expected = log(reference)
    assert [row["loss"] for row in log(tmp_path)] == [row["loss"] for row in expected]
    assert [(row["step"], row["loss"]) for row in rows] == [(row["step"], row["loss"]) for row in expected[:8]]
    assert json.loads(json.dumps(last)) == last and last["val_loss"] == log(reference, "evals")[-1]["val_loss"]
    assert log(tmp_path, "evals") == log(reference, "evals")
    assert third.train() == Trainer(config, corpus, tmp_path).train() == last
    with pytest.raises(InputError, match="is done"):
        third.train_step()


def test_closing_frees_the_model_and_ends_its_threads(config, corpus, tmp_path):
    with Trainer(config, corpus, tmp_path) as trainer:
        trainer.train_step()
        model = weakref.ref(trainer._run.engine.objective)
    time.sleep(1.2)
    gc.collect()
    assert model() is None and [one.name for one in threading.enumerate() if one.name.startswith("nexa")] == []


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Rescue, "poll"), (Rescue, "_ask"), (Probes, "_sample")],
    ids=["watchdog", "rescue", "probes"],
)
def test_closing_waits_for_a_thread_that_is_at_work(config, corpus, tmp_path, monkeypatch, owner, method):
    """One that is still inside PyTorch as the script ends would abort it."""
    busy, released, work, accumulate = [], threading.Event(), getattr(owner, method), Engine.accumulate

    def held_up(self):
        if threading.current_thread() is not threading.main_thread():
            busy.append(threading.current_thread())
            released.wait()
        return work(self)

    def once_busy(*arguments):
        wait_until(lambda: busy)
        return accumulate(*arguments)

    def join(thread, timeout=None, join=threading.Thread.join):
        if thread in busy:
            released.set()
        join(thread, timeout)

    monkeypatch.setattr(owner, method, held_up)
    monkeypatch.setattr(Engine, "accumulate", once_busy)
    monkeypatch.setattr(threading.Thread, "join", join)
    try:
        with Trainer(config, corpus, tmp_path) as trainer:
            trainer.train_step()
        assert not any(thread.is_alive() for thread in busy)
    finally:
        released.set()


def test_ctrl_c_saves_and_training_goes_on_and_the_callers_handlers_stay(config, corpus, tmp_path):
    heard = []

    def interrupt():
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGINT)

    earlier = signal.signal(signal.SIGUSR1, lambda *_: heard.append("own handler"))
    on_ctrl_c = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    try:
        before = surroundings()
        trainer = Trainer(config, corpus, tmp_path, 6, **during_step(3, interrupt))
        with pytest.raises(Interrupted, match="saved at step 3"):
            trainer.train()
        assert state(tmp_path, 3) and heard == ["own handler"] and surroundings() == before
        assert trainer.train()["step"] == 6
    finally:
        signal.signal(signal.SIGUSR1, earlier)
        signal.signal(signal.SIGINT, on_ctrl_c)


def test_out_of_memory_saves_and_raises_and_another_error_saves_nothing(config, corpus, tmp_path):
    trainer = Trainer(config, corpus, tmp_path, **during_step(4, lambda: torch.empty(2**50)))
    with pytest.raises(NexaError, match="Out of memory .* in step 4.* lower nexa.batch.micro_tokens"):
        trainer.train()
    with pytest.raises(ZeroDivisionError), Trainer(config, corpus, tmp_path, **during_step(2, lambda: 1 / 0)) as again:
        assert again.step == 3
        again.train()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000003"]


def test_a_handler_can_ask_for_a_stop_but_cannot_save_half_a_step(config, corpus, tmp_path):
    def handler():
        for call in (trainer.save, trainer.close, trainer.train_step):
            with pytest.raises(InputError, match="middle of a step"):
                call()
        trainer.request_stop()

    with Trainer(config, corpus, tmp_path, **during_step(2, handler)) as trainer:
        with pytest.raises(Interrupted, match="saved at step 2"):
            trainer.train()
        assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000002"]


def test_a_signal_in_the_last_step_still_stops_the_caller(config, corpus, tmp_path):
    trainer = Trainer(config, corpus, tmp_path, 2, evaluations={"late": lambda score: trainer.request_stop() or 1})
    with pytest.raises(Interrupted, match="Finished at step 2"):
        trainer.train()
    assert trainer.done and state(tmp_path, 2)


def test_a_faulty_evaluation_costs_no_steps(config, corpus, tmp_path):
    with pytest.raises(InputError, match="'mine' returned None"):
        Trainer(config, corpus, tmp_path, 9, {"nexa.eval.every": 3}, evaluations={"mine": lambda score: None}).train()
    assert state(tmp_path, 3) and [row["step"] for row in log(tmp_path, "evals")] == [3]


def test_an_open_run_is_evaluated_as_it_stands_and_a_dropped_trainer_loses_nothing(config, corpus, tmp_path):
    trainer = Trainer(config, corpus, tmp_path, 9, {"nexa.eval.every": 1})
    for _ in range(6):
        assert trainer.train_step()["val_loss"] == pytest.approx(evaluate(tmp_path)["val_loss"], abs=1e-5)
    trainer.train_step()
    del trainer
    gc.collect()
    with Trainer(config, corpus, tmp_path, 9) as again:
        assert again.step == 7


def test_a_pause_between_steps_is_no_hang_and_a_hang_ends_nothing(config, corpus, tmp_path):
    arguments = during_step(2, lambda: time.sleep(7))
    arguments["overrides"]["nexa.guard.hang_seconds"] = 5
    trainer = Trainer(config, corpus, tmp_path, 3, **arguments)
    time.sleep(6)
    assert trainer.train_step()["step_seconds"] < 6 and not events(tmp_path, "hang")
    assert trainer.train()["step"] == 3 and len(events(tmp_path, "hang")) == 1


def test_a_thread_trains_and_the_caller_may_change_directory(reference, config, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = Trainer(config, corpus, "run", stop_after=2)
    monkeypatch.chdir(corpus)
    thread = threading.Thread(target=torch.no_grad()(trainer.train))
    thread.start()
    thread.join()
    assert [row["loss"] for row in log(tmp_path / "run")] == [row["loss"] for row in log(reference)[:2]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": "tinny"}, "Did you mean tiny"),
        ({"config": {"nexa": {}}}, "config is .* Pass a path"),
        ({"overrides": {"nexa.sead": 1}}, "Did you mean seed"),
        ({"overrides": [("nexa.seed", 1)]}, "Pass a dictionary"),
        ({"overrides": 5}, "Pass a dictionary"),
        ({"steps": 0}, "steps is 0"),
        ({"stop_after": 2.5}, "whole number"),
        ({"data": []}, "data is empty"),
        ({"data": "nowhere"}, "no such file"),
        ({"overrides": {"expert_parallel.autoep_size": 2}}, "must divide the number of ranks"),
    ],
)
def test_bad_arguments(tmp_path, arguments, message):
    before = surroundings()
    with pytest.raises(InputError, match=message):
        Trainer(out=tmp_path, **arguments)
    assert surroundings() == before


def test_prepare_keeps_its_own_corpus_and_no_other(corpus, tmp_path):
    source, out = write_jsonl(tmp_path / "sample.jsonl", sample_records()), tmp_path / "corpus"
    options = {"vocab_size": 400, "validation_fraction": 0.1}
    assert prepare(source, out, **options) == out
    assert (out / "manifest.json").read_text() == (corpus / "manifest.json").read_text()
    written = (out / "manifest.json").stat().st_mtime_ns
    assert prepare([str(source)], out, **options) == out and (out / "manifest.json").stat().st_mtime_ns == written
    with pytest.raises(InputError, match="already exists"):
        prepare(source, out, vocab_size=300)
    write_jsonl(source, sample_records(20))
    with pytest.raises(InputError, match="already exists"):
        prepare(source, out, **options)
    assert (
        json.loads((prepare(source, out, overwrite=True, **options) / "manifest.json").read_text())["documents"] == 60
    )
    with pytest.raises(InputError, match="validation_fraction is 2"):
        prepare(source, tmp_path / "other", validation_fraction=2)
    with pytest.raises(InputError, match="Check the path"):
        prepare(source, source / "corpus")


def test_evaluate_and_export_give_what_the_commands_do(expert_parallel, exported, corpus, tmp_path):
    before = surroundings()
    assert export(str(expert_parallel), tmp_path / "model") == tmp_path / "model"
    assert (tmp_path / "model/model.safetensors").read_bytes() == (exported / "model.safetensors").read_bytes()
    loss = evaluate(expert_parallel)["val_loss"]
    assert loss == evaluate(exported, data=corpus)["val_loss"]
    assert loss == pytest.approx(log(expert_parallel, "evals")[-1]["val_loss"], abs=1e-5)
    assert surroundings() == before
    with pytest.raises(InputError, match="Did you mean"):
        export(expert_parallel, tmp_path / "other", dtype="float16")


def test_the_version():
    assert nexa("--version").stdout == f"nexa {__version__}\n"


@pytest.mark.parametrize(("module", "library"), [("trainer", "deepspeed"), ("run.pending", "torch")])
def test_a_library_is_not_imported_too_early(module, library):
    """DeepSpeed reads its device as it loads, and a request is recorded before the seconds that PyTorch takes."""
    run(sys.executable, "-c", f"import sys, nexa_ds.{module}; assert {library!r} not in sys.modules")
