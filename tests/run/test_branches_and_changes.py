"""Chains of runs: what passes through resumes, added corpora, phases, branches and fine-tunes."""

import json
import os
import random
import shutil
from collections import Counter, defaultdict
from itertools import pairwise

import pytest
import torch
from helpers import (
    assert_identical,
    chunks_of,
    column,
    distinct_records,
    events,
    kept_steps,
    log,
    manifest,
    nexa,
    sample_records,
    state,
    write_jsonl,
)
from hypothesis import given
from hypothesis import strategies as st

from nexa_ds import Trainer, evaluate, export, prepare
from nexa_ds import trainer as trainer_module
from nexa_ds.config import load_config
from nexa_ds.corpus.store import Corpus
from nexa_ds.dashboard.charts import Dashboard
from nexa_ds.dispatch.shuffle import DomainHistory, DomainOrder, permute
from nexa_ds.errors import InputError
from nexa_ds.ingest import prepare as preparing
from nexa_ds.keys import key64
from nexa_ds.model.routing import ownership, router_losses
from nexa_ds.tokenizer import tokenizer

WSD = {"nexa.schedule.name": "wsd", "nexa.schedule.decay_fraction": 0.5, "nexa.schedule.min_lr_ratio": 0}
PHASE = {"nexa.data.phases": [{"from_fraction": 0.5, "mixture": {"Physics": 1, "biology": 0, "chemistry": 0}}]}


@pytest.fixture
def read(monkeypatch):
    """The chunks of each step, as the Trainers of a test take them."""
    steps, state_after = {}, trainer_module._state_after

    def traced(progress, start, batch, *more):
        steps[batch.number] = chunks_of(batch, start.corpus.domains)
        return state_after(progress, start, batch, *more)

    monkeypatch.setattr(trainer_module, "_state_after", traced)
    return steps


@pytest.fixture(scope="module")
def parent(config, corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("chain") / "parent"
    Trainer(config, corpus, out, overrides=WSD).train()
    return out


@pytest.fixture(scope="module")
def corpora(corpus, tmp_path_factory):
    """Each corpus's path, and its chunks by domain. Two of them share a domain, and one sorts before all."""
    folder, found = tmp_path_factory.mktemp("corpora"), {}
    subjects = [["biology", "physics"], ["astronomy"], ["physics", "zoology"]]
    for seed, names in enumerate(subjects):
        source = write_jsonl(folder / f"{seed}.jsonl", distinct_records(names, 45, seed))
        path = prepare(source, folder / str(seed), tokenizer=corpus, validation_fraction=0.1)
        found[path] = Counter(name for name, _ in Corpus([path]).documents("train"))
    return found


def by_domain(steps):
    found = defaultdict(list)
    for step in sorted(steps):
        for name, chunk in steps[step]:
            found[name].append(chunk)
    return found


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 90)), min_size=1, max_size=4), st.integers(1, 50))
def test_added_text_joins_the_pass_under_way(additions, block):
    shards, history, taken, order = {}, None, 0, []
    for index, (size, reads) in enumerate(additions):
        shards[str(index)] = size
        history = history.with_shards(shards, taken) if history else DomainHistory.start(3, shards)
        reader = DomainOrder(history, shards, 1, 7)
        new = [reader.slots(nth, 1)[0] for nth in range(taken, taken + reads)]
        assert (
            new
            == [slot for first in range(taken, taken + reads, block) for slot in reader.slots(first, block).tolist()][
                : len(new)
            ]
        )
        order, taken = order + [(slot, sum(shards.values())) for slot in new], taken + reads
    seen = set()
    for slot, whole in order:
        if slot in seen:
            assert len(seen) == whole
            seen = set()
        seen.add(slot)
    size = additions[0][0]
    known = [slot for slot, _ in order if slot < size]
    assert known == [permute(nth % size, size, key64(7, 3, nth // size)) for nth in range(len(known))]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))])
@pytest.mark.slow
def test_a_random_chain_keeps_experts_and_text(seed, config, corpora, read, tmp_path):
    rng, paths = random.Random(seed), list(corpora)
    first = {"nexa.steps": 1000, "nexa.eval.every": 0, "nexa.batch.tokens": 256}
    Trainer(config, paths[0], tmp_path / "plain", overrides=first, stop_after=45).train()
    plain, out, data, step = by_domain(read), tmp_path / "0", paths[:1], 3
    read.clear()
    Trainer(config, data, out, overrides=first, stop_after=step).train()
    trained, size_at = manifest(out), dict.fromkeys(range(1, 4), corpora[paths[0]])
    for link in range(1, 8):
        settings, flags, names = {}, {}, sorted(set().union(*(corpora[path] for path in data)))
        for change in rng.sample(["add", "remove", "reweight", "phase", "branch", "move"], 2):
            mixture = {name: rng.choice([0, 1, 5]) for name in names} | {"physics": 2}
            if change == "add":
                data = sorted({*data, rng.choice(paths[1:])})
            elif change == "remove":
                data = [path for path in data if path != paths[1]]
            elif change == "reweight":
                settings["nexa.data.mixture"] = mixture
            elif change == "phase":
                settings["nexa.data.phases"] = [{"from_step": step + rng.randint(1, 4), "mixture": mixture}]
            elif change == "branch":
                step = rng.choice(kept_steps(out)[-2:])
                flags["branch_from"] = step
            else:
                out = out.rename(tmp_path / f"moved-{link}")
        if flags:
            flags["branch_from"], source, out = f"{out}@{step}", out, tmp_path / str(link)
        for later in [number for number in read if number > step]:
            del read[later]
        end = step + rng.randint(2, 6)
        Trainer(None, data, out, overrides=settings, stop_after=end, allow_changes=True, **flags).train()
        size_at |= dict.fromkeys(range(step + 1, end + 1), sum((corpora[path] for path in data), Counter()))
        step, now = end, manifest(out)
        if flags:
            shutil.rmtree(source)
        assert now["experts"] == trained["experts"] != {} and column(out, "step") == list(range(1, step + 1))
        assert now["files"]["tokenizer_config.json"] == trained["files"]["tokenizer_config.json"]
        for section in ("optimizer", "schedule", "routing", "batch", "model", "steps"):
            assert now["config"]["nexa"][section] == trained["config"]["nexa"][section]
        assert [stage["first_step"] for stage in now["lineage"][1:]] == [
            stage["last_step"] + 1 for stage in now["lineage"][:-1]
        ]
    seen = defaultdict(set)
    for number in sorted(read):
        for name, chunk in read[number]:
            if chunk in seen[name]:  # text that came during this step's last slot waits for the next one
                assert len(seen[name]) in (size_at[number][name], size_at[max(1, number - 1)][name])
                seen[name].clear()
            seen[name].add(chunk)
    for name, chunks in plain.items():
        known = [chunk for chunk in by_domain(read)[name] if chunk in set(chunks)]
        assert known[: len(chunks)] == chunks[: len(known)] != []


def test_a_branch_is_its_parent_and_outlives_it(config, tmp_path):
    source, whole, out = write_jsonl(tmp_path / "raw.jsonl", sample_records()), tmp_path / "whole", tmp_path / "branch"
    Trainer(config, source, whole).train()
    before, losses, last = files_of(whole), column(whole), state(whole, 20)
    Trainer(out=out, branch_from=f"{whole}@10", stop_after=12).train()
    assert files_of(whole) == before and not events(out, "change")
    shutil.rmtree(whole)
    source.unlink()
    Trainer(out=out, branch_from=f"{whole}@10", stop_after=14).train()
    out = out.rename(tmp_path / "renamed")
    assert "Resuming from step 14" in nexa("pretrain", "--out", out).stdout
    assert column(out) == losses and len(list((out / "corpus").glob("[!.]*"))) == 1
    assert_identical(last, state(out, 20))
    assert evaluate(out)["val_loss"] == pytest.approx(log(out, "evals")[-1]["val_loss"], abs=1e-5)


def test_a_branch_of_a_live_run(config, corpus, tmp_path):
    with Trainer(config, corpus, tmp_path / "live", overrides={"nexa.checkpoint.keep": 1}) as live:
        for _ in range(3):
            live.train_step()
        Trainer(out=tmp_path / "branch", branch_from=tmp_path / "live", stop_after=3).train()
        live.train()
    Trainer(out=tmp_path / "branch").train()
    assert 3 not in kept_steps(tmp_path / "live") and column(tmp_path / "branch") == column(tmp_path / "live")


def test_what_a_branch_refuses(parent, exported, tmp_path):
    for message, flags in {
        "has not kept step 7.*5, 10, 15, 20": {"branch_from": f"{parent}@7"},
        "names no step": {"branch_from": f"{parent}@final"},
        "holds no checkpoint": {"branch_from": tmp_path / "none"},
        "use --init-from": {"branch_from": exported},
        "exclude each other": {"branch_from": parent, "init_from": parent},
        "its own --out": {"branch_from": parent, "out": parent},
        "needs --out": {"branch_from": parent, "out": None},
        "did not branch from": {"branch_from": parent, "out": shutil.copytree(parent, tmp_path / "copy")},
        "Pass --branch-from": {"anneal": 5},
        "Leave one out": {"branch_from": parent, "anneal": 5, "steps": 30},
        "nothing to anneal": {"branch_from": f"{parent}@20", "anneal": 5},
        "none is left": {"branch_from": parent, "steps": 5},
        "none is left to train": {"branch_from": parent, "overrides": {"nexa.data.mixture.physics": 2}},
        "no effect": {"branch_from": parent, "anneal": 5, "overrides": {"nexa.optimizer.lr": 0.03}},
        "holds another model": {"branch_from": parent, "overrides": {"nexa.model.num_hidden_layers": 3}},
    }.items():
        with pytest.raises(InputError, match=message):
            Trainer(**{"out": tmp_path / "branch"} | flags)
        assert kept_steps(tmp_path / "branch") == []


def test_a_longer_run_goes_on_from_before_the_decay(config, corpus, tmp_path):
    settings = WSD | {"nexa.schedule.warmup_steps": 2, "nexa.checkpoint.keep": 1, "nexa.checkpoint.every": 3}
    short, long = tmp_path / "short", tmp_path / "long"
    Trainer(config, corpus, short, 20, settings).train()
    finished = state(short, 20)
    with pytest.raises(InputError, match="nexa.steps: was 20, is 30"):
        Trainer(out=short, steps=30)
    Trainer(out=short, steps=30, allow_changes=True).close()  # as if killed before its first save
    Trainer(out=short).train()
    Trainer(config, corpus, long, 30, settings).train()
    assert column(short) == column(long) and {10, 15, 30} <= set(kept_steps(short)) and len(kept_steps(short)) <= 5
    assert_identical(finished, state(short / "superseded/step-00000020", 20))


@pytest.mark.parametrize(
    ("step", "changes"),
    [
        (20, {"steps": 200}),
        (15, {"steps": 200, "overrides": {"nexa.schedule.name": "cosine"}}),
        (10, {"steps": 40, "overrides": {"nexa.optimizer.lr": 0.006}}),
        (15, {"anneal": 10}),
    ],
)
def test_the_rate_never_jumps(parent, step, changes, tmp_path):
    Trainer(out=tmp_path, branch_from=f"{parent}@{step}", stop_after=step + 4, **changes).train()
    Trainer(out=tmp_path, stop_after=step + 21).train()
    rates = column(tmp_path, "lr")[step - 1 :]
    assert max(abs(after - before) for before, after in pairwise(rates)) <= 0.003 / 10 + 1e-12 and max(rates) > 1e-3
    if "anneal" in changes:
        assert rates == pytest.approx([0.0015 * left / 10 for left in range(10, -1, -1)])


def test_a_raised_rate_can_be_put_back(parent, tmp_path):
    Trainer(out=tmp_path, branch_from=f"{parent}@5", overrides={"nexa.optimizer.lr": 0.006}, stop_after=7).train()
    Trainer(out=tmp_path, overrides={"nexa.optimizer.lr": 0.003}, allow_changes=True, stop_after=9).train()
    assert column(tmp_path, "lr")[4:] == pytest.approx([0.003, 0.0033, 0.0036, 0.003, 0.003])


def test_a_shortened_run_keeps_the_step_where_its_decay_began(parent, tmp_path):
    settings = {"nexa.checkpoint.keep": 1, "nexa.checkpoint.every": 1, "nexa.checkpoint.keep_best": False}
    Trainer(out=tmp_path / "a", branch_from=f"{parent}@5", overrides=settings, stop_after=9).train()
    Trainer(out=tmp_path / "a", steps=13, allow_changes=True).train()
    Trainer(out=tmp_path / "b", branch_from=tmp_path / "a", anneal=3).train()
    assert column(tmp_path / "b", "lr")[8:] == pytest.approx([0.003, 0.002, 0.001, 0])


def test_an_anneal_leaves_phases_where_they_were(parent, tmp_path):
    Trainer(out=tmp_path / "a", branch_from=f"{parent}@10", overrides=PHASE, stop_after=12).train()
    Trainer(out=tmp_path / "b", branch_from=tmp_path / "a", anneal=30, stop_after=14).train()
    assert [row["phase"] for row in log(tmp_path / "b")[10:]] == [1] * 4
    cleared = {"nexa.data.mixture": {}, "nexa.data.phases": []}
    with Trainer(out=tmp_path / "b", overrides=cleared, allow_changes=True) as trainer:
        assert trainer.config.nexa.data == load_config(str(parent / "config.json")).nexa.data


def test_a_copy_of_the_corpus_is_named(config, corpus, tmp_path):
    Trainer(config, [corpus, shutil.copytree(corpus, tmp_path / "copy")], tmp_path / "run", 1).train()
    assert "the same text twice" in events(tmp_path / "run", "data")[0]


def test_annealing_a_finished_run_on_another_mixture(parent, tmp_path):
    mixture = {"nexa.data.mixture.physics": 8}
    raised = Trainer(out=tmp_path / "raised", branch_from=parent, anneal=10, overrides=mixture).train()
    plain = Trainer(out=tmp_path / "plain", branch_from=parent, anneal=10).train()
    assert column(tmp_path / "plain", "lr") == pytest.approx(column(parent, "lr"))
    assert raised["val_loss_by_domain"]["physics"] < plain["val_loss_by_domain"]["physics"]
    assert "mixture.physics: was unset, is 8" in events(tmp_path / "raised", "change")[0]
    assert manifest(tmp_path / "raised")["experts"] == manifest(parent)["experts"]


def test_a_phase_changes_the_mixture_and_nothing_before_it(parent, config, corpus, read, tmp_path):
    Trainer(config, corpus, tmp_path / "whole", overrides=WSD | PHASE).train()
    assert column(tmp_path / "whole")[:10] == column(parent)[:10]
    assert [{name for name, _ in read[step]} == {"physics"} for step in read] == [False] * 10 + [True] * 10
    assert events(tmp_path / "whole", "phase") == ["Phase 1 begins at step 11: physics 100.0%."]
    assert [mark["x0"] for mark in Dashboard([tmp_path / "whole"]).content()["charts"][0]["layout"]["shapes"]] == [11]
    Trainer(out=tmp_path / "parts", branch_from=f"{parent}@10", overrides=PHASE, stop_after=13).train()
    Trainer(out=tmp_path / "parts").train()
    assert column(tmp_path / "parts") == column(tmp_path / "whole")
    with pytest.raises(InputError, match=r"phases\.0\.mixture\.physic is not a domain"):
        Trainer(config, corpus, tmp_path / "x", overrides=["nexa.data.phases=[{from_step: 2, mixture: {physic: 1}}]"])


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ("[{mixture: {}}]", "either from_step or from_fraction"),
        ("[{from_step: 2}]", "phases.0.mixture is missing"),
        ("[{from_steps: 2, mixture: {}}]", "Did you mean from_step"),
        ("[{from_fraction: 80, mixture: {}}]", "from_fraction is 80"),
        ("[{from_step: 2, mixture: {}}, {from_step: 2, mixture: {}}]", "same point"),
    ],
)
def test_bad_phases(phases, message):
    with pytest.raises(InputError, match=message):
        load_config("tiny", [f"nexa.data.phases={phases}"])


def test_raw_files_keep_their_corpus_and_template(config, read, tmp_path, monkeypatch):
    raw, out = tmp_path / "raw", tmp_path / "run"
    first = write_jsonl(raw / "first.jsonl", distinct_records(["biology", "physics"], 200, 0))
    Trainer(config, raw, out, stop_after=2).train()
    template, own = tokenizer.CHAT_TEMPLATE, manifest(out)["corpus"]["paths"]
    monkeypatch.setattr(tokenizer, "CHAT_TEMPLATE", "a later release's")
    os.utime(first, (1, 1))
    with monkeypatch.context() as later:
        later.setattr(preparing, "EntryReader", None)
        Trainer(config, raw.rename(tmp_path / "moved"), out, stop_after=4).train()
    write_jsonl(tmp_path / "moved/second.jsonl", distinct_records(["astronomy", "physics"], 50, 1))
    with pytest.raises(InputError, match="corpus: was"):
        Trainer(config, tmp_path / "moved", out)
    Trainer(config, tmp_path / "moved", out, stop_after=8, allow_changes=True).train()
    assert len(manifest(out)["corpus"]["paths"]) == 2 and own[0] in manifest(out)["corpus"]["paths"]
    chunks = by_domain(read)
    assert chunks["astronomy"] and all(len(set(own)) == len(own) for own in chunks.values())
    assert "general experts" in events(out, "experts")[0] and "astronomy" in events(out, "experts")[0]
    export(out, tmp_path / "model")
    Trainer(config, tmp_path / "moved", tmp_path / "tuned", 1, init_from=tmp_path / "model").train()
    for folder in (tmp_path / "model", export(tmp_path / "tuned", tmp_path / "tuned-model")):
        assert json.loads((folder / "tokenizer_config.json").read_text())["chat_template"] == template


def test_a_moved_project_and_a_lost_corpus(config, corpus, tmp_path):
    shutil.copytree(corpus, tmp_path / "old/papers")
    Trainer(config, tmp_path / "old/papers", tmp_path / "old/runs/a", stop_after=1).train()
    out = (tmp_path / "old").rename(tmp_path / "new") / "runs/a"
    assert Trainer(out=out, stop_after=2).train()["step"] == 2
    shutil.rmtree(tmp_path / "new/papers")
    with pytest.raises(InputError, match="no longer at .*new/papers. Pass its new place with --data"):
        Trainer(out=out)
    assert Trainer(data=corpus, out=out, stop_after=3).train()["step"] == 3


def test_a_run_killed_before_its_first_save_remembers_its_command(parent, config, corpus, tmp_path):
    Trainer(config, corpus, tmp_path, 3, init_from=parent).close()
    Trainer(out=tmp_path).train()
    assert len(log(tmp_path)) == 3 and log(tmp_path)[0]["loss"] < log(parent)[0]["loss"] - 0.3
    assert "--branch-from" in events(tmp_path, "data")[0]


def test_saved_parallelism_shrinks_and_other_changes_are_named(expert_parallel, corpus, tmp_path):
    other = prepare(write_jsonl(tmp_path / "other.jsonl", sample_records(seed=2)), tmp_path / "other", vocab_size=300)
    out = tmp_path / "run"
    Trainer(out=out, branch_from=f"{expert_parallel}@10", stop_after=11).train()
    with pytest.raises(InputError, match=f"{other} has another tokenizer.*--tokenizer {out}$"):
        Trainer(data=[corpus, other], out=out, allow_changes=True)
    Trainer(out=out, overrides={"nexa.guard.loss_spike": 3}, stop_after=12).train()
    assert events(out, "change") == ["Going on with another guard: nexa.guard.loss_spike: was 1.5, is 3.0"]
    assert column(out) == pytest.approx(column(expert_parallel)[:12], abs=1e-3)


def test_experts_and_lineage_pass_through_an_export(parent, config, corpora, tmp_path):
    trained, data = manifest(parent)["experts"], list(corpora)[2]
    Trainer(out=tmp_path / "annealed", branch_from=parent, anneal=2).train()
    model = export(tmp_path / "annealed", tmp_path / "model")
    shutil.rmtree(tmp_path / "annealed")
    Trainer(config, data, tmp_path / "tuned", 2, {"nexa.routing.experts.physics": [7]}, init_from=model).train()
    assert manifest(tmp_path / "tuned")["experts"] == trained | {"physics": [7]}
    assert Trainer(config, None, tmp_path / "tuned", 2, {"nexa.routing.experts.physics": [7]}).done
    assert "moves physics" in events(tmp_path / "tuned", "experts")[0]
    for _ in range(2):  # the second replaces the first
        card = (export(tmp_path / "tuned", tmp_path / "tuned-model") / "README.md").read_text()
    titles = [line for line in card.splitlines() if line.startswith("###")]
    assert titles == ["### 1. Pretraining: parent", "### 2. Branch: annealed", "### 3. Fine-tuning: tuned"]
    tokens = sum(column(parent, "tokens")[:12] + column(tmp_path / "tuned", "tokens"))
    assert f"| All stages | {tokens:,} " in card and "Pretrained" not in card and str(tmp_path.parent) not in card
    assert f"| {trained['biology'][0]} | biology" in card and "decay_steps: was None, is 2" in card


def test_the_experts_of_a_removed_domain_still_repel_the_others():
    logits, domains, load = torch.randn(1, 6, 4), torch.zeros(6, dtype=torch.long), torch.zeros(1, 4)
    owned = [ownership(names, {"a": [0], "b": [1]}, 4) for names in (["a", "b"], ["a"])]
    together, alone = (router_losses(logits, domains, load, one)[2] for one in owned)
    assert alone == together > 0
