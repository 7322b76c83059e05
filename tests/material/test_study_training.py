"""A run on a study: its recipe, its loss, its held-out questions, and the promise."""

import json

import pytest
import torch
from families import family_model
from helpers import assert_identical, assert_same_run, events, kill_after_step, layout, log, manifest, nexa, state
from llama_cpp import needs_llama_cpp, perplexities
from studies import made_up_study, records
from transformers import AutoModelForCausalLM, AutoTokenizer

from nexa_ds import Generator, InputError, Trainer, evaluate, export, merge
from nexa_ds.batching.packing import pack
from nexa_ds.hf.stored import open_model
from nexa_ds.inference.loading import load_on_device

EXACT = {"bf16.enabled": False, "nexa.batch.adaptive": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("studied")


@pytest.fixture(scope="module")
def arguments(folder):
    parent = family_model(folder / "parent", "llama", {"max_position_embeddings": 1024})
    return {"data": made_up_study(folder), "init_from": parent, "overrides": EXACT}


@pytest.fixture(scope="module")
def whole(folder, arguments):
    Trainer(out=folder / "whole", steps=20, **arguments).train()
    return folder / "whole"


def test_a_study_picks_its_recipe_and_is_read_once(arguments, whole):
    plan = json.loads(nexa("plan", "--init-from", arguments["init_from"], "--data", arguments["data"], "--json").stdout)
    assert plan["epochs_by_domain"] == {"physics": pytest.approx(1, abs=0.02)} and not plan["warnings"]
    stored = manifest(whole)
    assert stored["experts"] == {"physics": [1]} and stored["corpus"]["shares"] == pytest.approx([0.7, 0.3])
    assert plan["checkpoint_bytes"] > 0 and stored["config"]["nexa"]["data"]["general_share"] == 0.3


def test_recall_is_the_exports_chance_of_each_right_reply_and_chooses_the_best(arguments, whole, tmp_path):
    folder = export(f"{whole}@best", tmp_path / "export")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    likelihoods = []
    for one in records(arguments["data"] / "checks.jsonl"):
        turns = [{"role": "user", "content": one["question"]}, {"role": "assistant", "content": one["quotation"]}]
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True).input_ids
        ids = torch.tensor([*prompt, *tokenizer(f"<think></think>{one['quotation']}<|im_end|>").input_ids])
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        likelihoods.append(-torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="sum"))
    expected = -(torch.stack(likelihoods).logsumexp(0) - torch.tensor(len(likelihoods)).log()).item()
    rows = log(whole, "evals")
    assert min(row["recall_loss"] for row in rows) == pytest.approx(expected, abs=0.01)
    assert rows[-1]["recall_loss"] < rows[0]["recall_loss"] - 1 and {row["val_loss"] for row in rows} == {None}
    assert "held-out questions" in events(whole, "done")[0]
    assert not [one for one in log(whole, "events") if "validation" in one["message"]]


def test_on_general_text_the_loss_is_the_divergence_from_the_parent(arguments, tmp_path):
    with Trainer(out=tmp_path / "run", steps=20, **arguments) as trainer:
        for _ in range(8):
            trainer.train_step()
        models = [export(tmp_path / "run", tmp_path / "export"), arguments["init_from"]]
        own, parent = map(AutoModelForCausalLM.from_pretrained, models)
        split = trainer._run.start.corpus.split("train", 512)
        chunks = [chunk for slot in (0, 1) for domain in (1, 0) for chunk in split.read_slot(domain, slot)]
        weights, load = torch.tensor([1.0, 0, 0, 0]), torch.tensor(trainer._run.state.router_load)
        loss, _ = trainer._run.engine.objective(pack(chunks, torch.device("cpu")), load, weights)
    expected = [0.0, 0.0]
    for chunk in chunks:
        tokens, labels = torch.tensor(chunk.tokens).long()[None], torch.tensor(chunk.labels).long()
        logits, taught = (model(tokens).logits[0, labels >= 0] for model in (own, parent))
        if chunk.domain:
            laws = (torch.distributions.Categorical(logits=one) for one in (taught, logits))
            expected[1] += torch.distributions.kl_divergence(*laws).sum().item()
        else:
            expected[0] += torch.nn.functional.cross_entropy(logits, labels[labels >= 0], reduction="sum").item()
    assert expected[1] > 0.02 and loss.item() == pytest.approx(sum(expected), abs=0.005)


def test_a_resume_is_exact_and_keeps_the_questions(arguments, whole, tmp_path):
    Trainer(out=tmp_path, steps=20, stop_after=7, **arguments).train()
    Trainer(out=tmp_path).train()
    assert_identical(state(tmp_path, 20), state(whole, 20))
    assert log(tmp_path, "evals")[-1]["recall_loss"] == log(whole, "evals")[-1]["recall_loss"]


def test_the_exam_is_scored_beside_the_parent_unless_it_was_trained_on(arguments, whole, tmp_path):
    exam = arguments["data"] / "exam.jsonl"
    table = nexa("eval", whole, "--benchmark", exam, "--sources", arguments["data"]).stdout.splitlines()
    assert table[0].split() == "exam (24 questions) closed-book with sources".split()
    assert table[1].startswith(str(whole)) and table[2].startswith("its parent") and "Too close to tell" in table[-1]
    with pytest.raises(InputError, match="A study holds no text out"):
        evaluate(whole)
    Trainer(out=tmp_path, steps=2, **arguments | {"data": [arguments["data"], exam]}).train()
    with pytest.raises(InputError, match="was trained on the benchmark"):
        evaluate(tmp_path, benchmarks=exam)


def test_one_expert_that_is_always_on_is_held_to_its_parent_too(arguments, tmp_path):
    Trainer(out=tmp_path, steps=3, **arguments | {"overrides": EXACT | {"nexa.model.added.routed": False}}).train()
    assert manifest(tmp_path)["corpus"]["shares"] == pytest.approx([0.7, 0.3])
    assert log(tmp_path, "evals")[-1]["recall_loss"] < log(tmp_path, "evals")[0]["recall_loss"]


@pytest.fixture(scope="module")
def merged(arguments, whole, folder):
    other = arguments | {"data": made_up_study(folder, "chemistry")}
    Trainer(out=folder / "other", steps=6, **other).train()
    assert "Warning" not in events(folder / "other", "done")[0]  # though its first step had the most general text
    return merge([whole, folder / "other"], folder / "merged")


def test_in_a_merge_of_studies_a_token_gets_one_expert_with_the_weight_that_it_had_alone(merged, folder, tmp_path):
    alone = [export(folder / run, tmp_path / run) for run in ("other", "whole")]
    together, *each = (AutoModelForCausalLM.from_pretrained(one) for one in (merged, *alone))
    x = torch.randn(1, 200, together.config.hidden_size, generator=torch.Generator().manual_seed(0))
    ours, *theirs = (model.model.layers[-1].mlp(x)[0] for model in (together, *each))
    is_its = torch.stack([torch.isclose(ours, one, atol=1e-5).all(1) for one in theirs])
    assert is_its.any(0).all() and (is_its & ~is_its.flip(0)).any(1).all()

    ids = torch.tensor([AutoTokenizer.from_pretrained(merged)((folder / "physics/beta.md").read_text()).input_ids])
    own = load_on_device(open_model(merged), "float32")
    torch.testing.assert_close(own(ids).logits, together(ids).logits, atol=1e-4, rtol=1e-4)
    dropped = merge(merged, tmp_path / "dropped", drop="chemistry")
    assert (dropped / "model.safetensors").read_bytes() == (alone[1] / "model.safetensors").read_bytes()


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_runs_a_merge_of_studies(merged, folder, tmp_path):
    text = "".join(file.read_text() for name in ("physics", "chemistry") for file in sorted((folder / name).iterdir()))
    theirs, ours = perplexities(export(merged, tmp_path / "merged.gguf"), Generator(merged, "float32"), text)
    assert theirs == pytest.approx(ours, rel=0.01)


@pytest.mark.slow
def test_two_studies_are_the_same_run_on_two_ranks_and_through_a_kill(arguments, folder, tmp_path):
    data, run = [arguments["data"], made_up_study(folder, "biology")], tmp_path / "run"
    Trainer(out=tmp_path / "whole", steps=20, **arguments | {"data": data}).train()
    command = ["pretrain", "--init-from", arguments["init_from"], "--data", *data, "--out", run, "--steps", 20]
    command += [f"--set={key}={value}" for key, value in EXACT.items()]
    nexa(*command, "--ranks", 2, "--stop-after", 6, *layout(3))
    kill_after_step(10, run, *command, "--set=nexa.checkpoint.every=2", *layout(2, activation_checkpointing=True))
    nexa(*command, "--ranks", 2, *layout(1, activation_checkpointing="selective"))
    assert_same_run(tmp_path / "whole", run)
