"""With no flag, a command trains the run that was asked for, for a length that fits, and takes its right step."""

import json
import resource
import shutil
import signal
from pathlib import Path

import pytest
from helpers import (
    NEXA,
    column,
    distinct_records,
    events,
    finish,
    kept_steps,
    log,
    manifest,
    nexa,
    printed_by,
    start,
    state,
    wait_until,
    write_jsonl,
)
from open_models import open_model
from papers import write
from prose import paper
from safetensors.numpy import load_file

from nexa_ds import Generator, InputError, Trainer, evaluate, export, prepare
from nexa_ds.checkpoint.manifest import read_run_record, write_record
from nexa_ds.cli import main
from nexa_ds.corpus.store import Corpus
from nexa_ds.run import pending
from nexa_ds.run.recipe import config_of
from nexa_ds.run.request import Request

QUIET = {"bf16.enabled": False, "nexa.batch.adaptive": False}


def settings_of(run):
    return json.loads((run / "config.json").read_text())["nexa"]


@pytest.fixture(scope="module")
def overfitted(home, config):
    """Sixty steps on some hundred words. Only the last checkpoint is kept for its age."""
    files = write(home / "few", {f"{seed}.txt": paper(seed, 1) for seed in range(6)})
    corpus = prepare(files, home / "few-corpus", vocab_size=400, validation_fraction=0.3)
    overrides = {"nexa.optimizer.name": "adamw", "nexa.optimizer.lr": 0.01, "nexa.eval.every": 3}
    overrides |= {
        "nexa.checkpoint.every": 20,
        "nexa.checkpoint.keep": 1,
        "nexa.guard": {"loss_spike": 0, "grad_spike": 0},
    }
    Trainer(config, corpus, home / "overfitted", 60, overrides).train()
    return home / "overfitted"


def best_step(run):
    return min(log(run, "evals"), key=lambda row: row["val_loss"])["step"]


def test_a_bare_run_is_its_best_step_when_the_last_is_clearly_worse(overfitted, config, corpus, tmp_path, capsys):
    best, losses = best_step(overfitted), {row["step"]: row["val_loss"] for row in log(overfitted, "evals")}
    assert losses[60] > 1.02 * losses[best] and best in kept_steps(overfitted)
    assert f"means step {best}, its best" in events(overfitted, "done")[0]
    steps = {name: evaluate(f"{overfitted}{name}")["step"] for name in ("", "@best", "@last", "@60", f"@{best}")}
    assert steps == {"": best, "@best": best, "@last": 60, "@60": 60, f"@{best}": best}
    for name, step in (("", best), ("@last", 60)):
        capsys.readouterr()
        weights = load_file(export(f"{overfitted}{name}", tmp_path / "model") / "model.safetensors")
        assert (weights["model.norm.weight"] == state(overfitted, step)["weight/model.norm.weight"]).all()
        assert (f"means step {best}" in capsys.readouterr().err) == (step == best)
        norm = Generator(f"{overfitted}{name}").model.model.norm.weight
        assert (norm.numpy() == weights["model.norm.weight"]).all()
        child = tmp_path / f"child{step}"
        Trainer(config, overfitted.parent / "few-corpus", child, 1, init_from=f"{overfitted}{name}").train()
        assert log(child, "evals")[0]["val_loss"] == pytest.approx(losses[step], abs=1e-4)
    with pytest.raises(InputError, match=f"has not kept step 59. Name one that it has: .*{best}"):
        evaluate(f"{overfitted}@59")
    with pytest.raises(InputError, match="names no step"):
        evaluate(f"{overfitted}@newest")


def test_a_bare_run_is_its_last_step_when_that_is_about_as_good(reference):
    assert evaluate(reference)["step"] == 20


def test_a_run_from_a_parent_says_whether_it_beats_it(reference, config, corpus, tmp_path):
    for name, rate, verdict in (("better", 1e-3, "beats its parent"), ("worse", 2.0, "does not beat its parent")):
        overrides = {"nexa.optimizer.lr": rate, "nexa.optimizer.name": "adamw", "nexa.guard.loss_spike": 0}
        Trainer(config, corpus, tmp_path / name, 3, overrides, init_from=reference).train()
        first, last = log(tmp_path / name, "evals")
        assert first["step"] == 0 and first["val_loss"] == pytest.approx(log(reference, "evals")[-1]["val_loss"])
        figures = f"validation loss {last['val_loss']:.3f} against {first['val_loss']:.3f}"
        assert f"Step 3 {verdict} on held-out text: {figures}" in events(tmp_path / name, "done")[0]


def test_a_shipped_recipe_stops_at_four_epochs_and_plan_says_the_same(corpus, tmp_path, capsys):
    size = sum(Corpus([corpus]).split("train", 1).tokens)
    Trainer(data=corpus, out=tmp_path / "run", overrides=QUIET, stop_after=2).train()
    fitted = settings_of(tmp_path / "run")
    assert 3.5 < fitted["steps"] * fitted["batch"]["tokens"] / size <= 4
    planned = json.loads(printed_by(capsys, "plan", "--data", corpus, "--json"))
    assert (planned["steps"], planned["warnings"]) == (fitted["steps"], [])
    Trainer("tiny", corpus, tmp_path / "run", overrides=QUIET).train()
    assert settings_of(tmp_path / "run") == fitted and len(log(tmp_path / "run")) == fitted["steps"]
    assert column(tmp_path / "run", "lr")[-1] < 0.2 * max(column(tmp_path / "run", "lr"))
    (tmp_path / "own.yaml").write_text("extends: tiny\nnexa: {steps: 300}")
    for flags in (["--steps", 300], ["--config", tmp_path / "own.yaml"]):
        assert json.loads(printed_by(capsys, "plan", "--data", corpus, "--json", *flags))["steps"] == 300


def test_a_fine_tune_holds_its_conversations_and_keeps_what_its_parent_knows(reference, corpus, tmp_path):
    chats = [{"prompt": f"The cell {n} " + "folds the gene " * (4 + n), "response": "It divides."} for n in range(40)]
    run = tmp_path / "run"
    Trainer(None, write_jsonl(tmp_path / "chats.jsonl", chats), run, overrides=QUIET, init_from=reference).train()
    own = Corpus(list(map(Path, manifest(run)["corpus"]["paths"])))
    longest = max(len(tokens) for split in ("train", "validation") for _, tokens in own.documents(split))
    assert settings_of(reference)["batch"]["seq_len"] < longest <= settings_of(run)["batch"]["seq_len"]
    assert not [message for message in events(run, "data") if "conversations longer" in message]
    assert "beats its parent" in events(run, "done")[0]
    assert evaluate(run, corpus, seq_len=64)["val_loss"] < 1.15 * evaluate(reference)["val_loss"]


def test_repeat_multiplies_one_domain_and_leaves_the_others_in_proportion(corpus, capsys):
    def epochs(*flags):
        report = json.loads(printed_by(capsys, "plan", "--data", corpus, "--steps", 5, "--json", *flags))
        return report["epochs_by_domain"]

    repeated = epochs("--set", "nexa.data.repeat.Biology=3")
    assert repeated["biology"] == pytest.approx(3 * repeated["physics"]) == pytest.approx(3 * repeated["chemistry"])
    assert epochs("--set", "nexa.data.repeat.biology=1") == pytest.approx(epochs())
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "--data", str(corpus), "--set", "nexa.data.repeat.biolgy=3"])
    assert "Did you mean biology?" in capsys.readouterr().err


def test_a_mixture_that_is_set_wins_over_inherited_phases(config, corpus, tmp_path):
    phases = {"nexa.data.phases": [{"from_step": 5, "mixture": {"physics": 9}}]}
    Trainer(config, corpus, tmp_path / "parent", 12, phases, stop_after=2).train()
    only_biology = {"nexa.data.mixture": {"biology": 1, "chemistry": 0, "physics": 0}}
    Trainer(out=tmp_path / "branch", branch_from=tmp_path / "parent", anneal=6, overrides=only_biology).train()
    was, now = (manifest(tmp_path / name)["progress"]["cursor"] for name in ("parent", "branch"))
    assert now[0] > was[0] and [place[:2] for place in now[1:]] == [place[:2] for place in was[1:]]


@pytest.mark.parametrize(
    "words",
    [
        "pretrain --init-from a --init-from b",
        "pretrain --steps=3 --steps 4",
        "export run --out a --out b",
        "task make physics --out a --out b",
    ],
)
def test_a_flag_that_takes_one_value_is_refused_twice(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert "is given 2 times" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_fine_tune_says_that_its_parent_has_moved(config, corpus, tmp_path):
    Trainer(config, corpus, tmp_path / "parent", stop_after=2).train()
    for _ in range(2):
        Trainer(config, corpus, tmp_path / "child", 1, init_from=tmp_path / "parent").train()
    assert "has moved" not in "".join(events(tmp_path / "child", "done"))
    Trainer(config, corpus, tmp_path / "parent", stop_after=4).train()
    Trainer(config, corpus, tmp_path / "child", 1, init_from=tmp_path / "parent").train()
    assert "has moved since this run began, from step 2 to step 4" in events(tmp_path / "child", "done")[-1]


@pytest.mark.parametrize("fault", ["signal", pytest.param("kill", marks=pytest.mark.slow), "full disk"])
@pytest.mark.slow
def test_the_short_form_goes_on_with_a_request_that_was_stopped_while_it_prepared(fault, tmp_path):
    source, run = open_model(tmp_path / "source"), tmp_path / "run"
    data = write_jsonl(tmp_path / "raw.jsonl", distinct_records(["art", "law"], 4000, 0))
    command = ["pretrain", "--init-from", source, "--data", data, "--out", run, "--steps", 2]
    if fault == "full disk":
        nexa(*command, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16)))
    else:
        job = start(*NEXA, *command)
        wait_until(lambda: (run / "request.json").exists())
        job.send_signal(signal.SIGTERM if fault == "signal" else signal.SIGKILL)
        assert finish([job])[0] == [75 if fault == "signal" else -9]
    assert not (run / "run.json").exists()
    Trainer(out=run).train()
    saved = manifest(run)
    assert (saved["step"], saved["corpus"]["domains"], saved["init_from"][1]) == (2, ["art", "law"], str(source))
    shutil.rmtree(source)
    assert Trainer(out=run).done


def test_correcting_only_the_data_does_not_start_another_model(config, corpus, tmp_path):
    with pytest.raises(InputError, match="typo"):
        Trainer(config, tmp_path / "typo", tmp_path / "run", 2)
    with pytest.raises(InputError, match="--config .* --set nexa.steps=2, which this command leaves out"):
        Trainer(data=corpus, out=tmp_path / "run")
    assert Trainer(config, corpus, tmp_path / "run", 2).train()["step"] == 2


def test_a_folder_of_papers_is_not_made_a_run(config, corpus, tmp_path):
    for name in ("a.txt", "b.md"):
        (tmp_path / name).write_text("A paper.")
    with pytest.raises(InputError, match="is a folder of data"):
        Trainer(config, corpus, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "b.md"]


def test_correcting_a_key_keeps_the_other_overrides(config, corpus, tmp_path):
    command = ["pretrain", "--config", config, "--data", corpus, "--out", tmp_path, "--steps", 3]
    assert "not a setting" in nexa(*command, "--set", "nexa.optimizer.lrr=0.002", status=2).stderr
    with Trainer(out=tmp_path, overrides={"nexa.optimizer.lr": 0.002}) as trainer:
        assert (trainer.config.nexa.steps, trainer.config.nexa.optimizer.lr) == (3, 0.002)


def test_a_run_without_a_checkpoint_keeps_its_config(config, corpus, tmp_path):
    Trainer(config, corpus, tmp_path).close()
    with pytest.raises(InputError, match="--config .*small.yaml, which this command leaves out"):
        Trainer(data=corpus, out=tmp_path)
    with Trainer(out=tmp_path) as trainer:
        assert trainer.config.nexa.model.hidden_size == 32


@pytest.mark.parametrize("allow_changes", [False, True])
def test_a_refused_command_leaves_an_interrupted_change_in_place(allow_changes, config, corpus, tmp_path):
    Trainer(config, corpus, tmp_path, 4, stop_after=2).train()
    pending.record_early(Request(tmp_path, overrides=("nexa.optimizer.lr=0.002",), allow_changes=True))
    with pytest.raises(InputError, match="holds another model"):
        Trainer(config, corpus, tmp_path, 4, {"nexa.model.num_hidden_layers": 5}, allow_changes=allow_changes)
    with Trainer(out=tmp_path) as trainer:
        assert trainer.config.nexa.optimizer.lr == 0.002


def test_a_resume_on_fewer_ranks_does_not_shrink_the_parallelism_for_good(config, corpus, tmp_path):
    Trainer(config, corpus, tmp_path, 4, stop_after=1).train()
    record = read_run_record(tmp_path)
    write_record(
        tmp_path / "run.json", record.replace(config=record.config.updated({"expert_parallel.autoep_size": 2}))
    )
    Trainer(out=tmp_path, stop_after=2).train()
    assert config_of(Request(tmp_path), ranks=2).expert_parallel.autoep_size == 2
    Trainer(out=tmp_path, stop_after=3, overrides={"expert_parallel.autoep_size": 1}).train()
    assert config_of(Request(tmp_path), ranks=2).expert_parallel.autoep_size == 1
