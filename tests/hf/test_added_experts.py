"""Experts beside a frozen parent: training, routing, export and merging, against stock `transformers`."""

import json
import shutil
from functools import cache

import pytest
import torch
from families import TESTED, family_model
from helpers import (
    WORDS,
    assert_identical,
    assert_same_run,
    events,
    kill_after_step,
    layout,
    log,
    manifest,
    nexa,
    sample_records,
    state,
    write_jsonl,
)
from llama_cpp import needs_llama_cpp, perplexities
from open_models import LLAMA3, SHORT, edit_config, stock_logits
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from nexa_ds import Generator, Sampling, Trainer, evaluate, export, merge
from nexa_ds.errors import InputError
from nexa_ds.inference.expert_trace import trace_routing

LEARNING = SHORT | {"nexa.optimizer.lr": "1e-2"}  # which YAML reads as text
ALWAYS_ON = {"nexa.model.added.routed": False}
PARENTS = TESTED | {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "deep": ("llama", {"num_hidden_layers": 7}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}, "attention_bias": True}),
    "qwen2": ("qwen2", {}),
    "qwen3-full": ("qwen3", {"head_dim": 32}),
}


def text_of(domain):
    return max((one["text"] for one in sample_records(5, seed=7) if one["domain"] == domain), key=len)[:300]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("added")


@pytest.fixture(scope="module")
def parent(folder):
    return cache(lambda case="llama": family_model(folder / case, *PARENTS[case]))


@pytest.fixture(scope="module")
def papers(folder):
    """Returns a file with one subject's text, and no label."""

    def file_of(domain):
        own = [{"text": one["text"]} for one in sample_records() if one["domain"] == domain]
        return write_jsonl(folder / domain / "papers.jsonl", own)

    return {domain: file_of(domain) for domain in WORDS}


@pytest.fixture(scope="module")
def labs(folder, parent, papers):
    """A run for each subject, each with its own width and with the domain `papers`."""
    for (domain, file), width in zip(papers.items(), (8, 16, 40), strict=True):
        settings = LEARNING | {"nexa.model.moe_intermediate_size": width}
        Trainer(data=file, out=folder / f"{domain}-run", steps=20, init_from=parent(), overrides=settings).train()
    return {domain: folder / f"{domain}-run" for domain in papers}


@pytest.fixture(scope="module")
def merged(folder, labs):
    return merge(labs, folder / "merged")


@pytest.mark.parametrize(
    ("case", "settings", "stock_class"),
    [
        ("deep", {}, "Glm4Moe"),
        ("qwen2", {"nexa.model.moe_intermediate_size": 40}, "Glm4Moe"),
        ("qwen3-full", {}, "Glm4Moe"),
        ("phi4", {}, "Glm4Moe"),
        ("llama3", {}, "GraniteMoeShared"),
        ("granite", {}, "GraniteMoeShared"),
        ("gemma3", ALWAYS_ON, "Gemma3"),
        ("phi3", ALWAYS_ON, "Phi3"),
    ],
)
def test_it_begins_as_its_parent_and_exports_what_it_learned(parent, raw, tmp_path, case, settings, stock_class):
    run, source = tmp_path / "run", parent(case)
    Trainer(data=raw, out=run, steps=4, init_from=source, overrides=LEARNING | settings).train()
    first, last = log(run, "evals")[0], log(run, "evals")[-1]
    stock = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
    general = torch.tensor(manifest(run)["general_text"])
    assert first["general_loss"] == pytest.approx(stock(general, labels=general).loss.item(), abs=1e-4)
    assert last["val_loss"] < first["val_loss"] - 0.01 and "Forgetting on general text: " in events(run, "done")[0]
    assert all(".mlp.added." in name for name in state(run, 4))

    exported = AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "export"), attn_implementation="eager")
    assert type(exported).__name__ == f"{stock_class}ForCausalLM"
    assert last["general_loss"] == pytest.approx(exported(general, labels=general).loss.item(), abs=1e-4)
    prompt, ours = (
        AutoTokenizer.from_pretrained(source)(text_of("physics"), return_tensors="pt"),
        Generator(tmp_path / "export"),
    )
    assert (exported(**prompt).logits - stock(**prompt).logits).abs().max() > 0.01
    unused = list(range(ours.tokenizer.size, exported.config.vocab_size))
    expected = exported.generate(**prompt, max_new_tokens=8, suppress_tokens=unused)[0, prompt.input_ids.shape[1] :]
    assert ours.generate(text_of("physics"), Sampling(8))[0].token_ids == expected.tolist()


@pytest.mark.parametrize("case", ["gemma3", "olmo2", "smollm3", "mistral"])
def test_where_no_class_can_route_it_stops_and_offers_the_other_two(parent, raw, tmp_path, case):
    with pytest.raises(InputError, match=r"(?s)nexa.model.added.routed=false.*--config upcycle"):
        Trainer(data=raw, out=tmp_path / "run", init_from=parent(case), overrides=SHORT)


def test_the_parent_has_no_gradient_and_no_state(parent, raw, tmp_path):
    with Trainer(data=raw, out=tmp_path, steps=3, init_from=parent(), overrides=LEARNING) as trainer:
        trainer.train_step()
        engine = trainer._run.engine
        assert all(".mlp.added." in name for name, _ in engine.objective.named_parameters())
        assert {name for _, name, *_ in engine.owned(["exp_avg"])} == set(dict(engine.objective.named_parameters()))
        assert not any(buffer.requires_grad for buffer in engine.objective.buffers())


def test_unlabelled_text_beside_domains_gets_no_expert(parent, papers, tmp_path):
    data = [f"biology={papers['biology']}", f"unlabelled={papers['physics']}"]
    Trainer(data=data, out=tmp_path / "run", steps=2, init_from=parent(), overrides=LEARNING).train()
    assert manifest(tmp_path / "run")["experts"] == {"biology": [1]}
    assert set(log(tmp_path / "run", "evals")[-1]["val_loss_by_domain"]) == {"biology", "unlabelled"}


def test_a_merge_routes_each_subject_to_its_own_expert(merged, labs, parent, papers):
    assert json.loads((merged / "config.json").read_text())["moe_intermediate_size"] == 40
    routing = trace_routing(merged, list(map(text_of, labs)), "float32")
    assert [next(iter(routing.shares(trace.experts))) for trace in routing.traces] == list(labs)
    for domain, run in labs.items():
        before, alone, together = (
            evaluate(one, papers[domain], split="all")["val_loss"] for one in (parent(), run, merged)
        )
        assert before - together > 0.5 * (before - alone) > 0
    card = (merged / "README.md").read_text()
    assert "| biology | Width 8, from step 20 of the run biology-run" in card and str(merged.parent) not in card


def test_dropping_a_domain_gives_the_merge_that_never_had_it(merged, labs, tmp_path):
    nexa("merge", merged, "--drop", "Physics", "--out", tmp_path / "dropped")
    never = merge(
        [f"chemistry={export(labs['chemistry'], tmp_path / 'sent')}", f"biology={labs['biology']}"], tmp_path / "never"
    )
    for name in ("model.safetensors", "config.json", "README.md"):
        assert (tmp_path / "dropped" / name).read_bytes() == (never / name).read_bytes()
    assert json.loads((never / "config.json").read_text())["moe_intermediate_size"] == 16


def test_a_merge_gains_a_domain_and_leaves_the_others_as_they_were(labs, papers, tmp_path):
    two = merge({name: labs[name] for name in ("biology", "physics")}, tmp_path / "two")
    Trainer(
        data=f"chemistry={papers['chemistry']}", out=tmp_path / "run", steps=3, init_from=two, overrides=LEARNING
    ).train()
    assert manifest(tmp_path / "run")["experts"] == {"biology": [1], "chemistry": [2], "physics": [3]}
    again = merge(tmp_path / "run", tmp_path / "again", drop="chemistry")
    assert (again / "model.safetensors").read_bytes() == (two / "model.safetensors").read_bytes()


def test_what_cannot_merge_is_refused_and_nothing_is_replaced(merged, labs, parent, papers, tmp_path):
    def refusal(models, out=tmp_path / "out", **options):
        with pytest.raises(InputError) as error:
            merge(models, out, **options)
        assert not (tmp_path / "out").exists()
        return str(error.value)

    Trainer(data=papers["physics"], out=tmp_path / "other", steps=2, init_from=parent("qwen2"), overrides=SHORT).train()
    assert "different parents: llama" in refusal([merged, tmp_path / "other"])
    assert f"named papers. Rename one by writing NAME={labs['physics']}" in refusal([labs["biology"], labs["physics"]])
    assert "no added experts" in refusal([merged, parent()])
    assert "Did you mean physics" in refusal(merged, drop="physic")
    assert "leaves no domain" in refusal(labs["physics"], drop="papers")
    before = (merged / "model.safetensors").read_bytes()
    assert "--overwrite" in refusal(labs["physics"], merged)
    assert (merge(labs, merged) / "model.safetensors").read_bytes() == before


def test_a_missing_or_changed_parent_is_named_and_found_again(parent, papers, labs, tmp_path):
    source, run = shutil.copytree(parent(), tmp_path / "parent"), tmp_path / "run"
    Trainer(data=papers["physics"], out=run, steps=6, stop_after=2, init_from=source, overrides=LEARNING).train()
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="is no longer at .*--init-from FOLDER"):
        Trainer(out=run)
    merge({"mine": labs["biology"], "theirs": run}, tmp_path / "merged")  # one copy of the parent is enough
    family_model(source, "llama", {"tie_word_embeddings": True, "intermediate_size": 64})
    with pytest.raises(InputError, match="has changed"):
        export(run, tmp_path / "export")
    Trainer(out=run, init_from=moved).train()
    assert (stock_logits(export(f"{run}@2", tmp_path / "export")) - stock_logits(moved)).abs().max() > 0


def test_a_parent_is_recorded_however_it_is_named_and_no_merge_is_taken_for_it(
    parent, papers, merged, tmp_path, monkeypatch
):
    monkeypatch.chdir(source := shutil.copytree(parent(), tmp_path / "parent"))
    edit_config(source, name_or_path="/home/someone/model")
    Trainer(data=papers["physics"], out=tmp_path / "run", steps=2, init_from=".", overrides=LEARNING).train()
    assert "someone" not in (export(tmp_path / "run", tmp_path / "export") / "config.json").read_text()
    with pytest.raises(InputError, match="did not start from"):
        Trainer(out=tmp_path / "run", init_from=merged)
    with pytest.raises(InputError, match="first_layer follows the parent"):
        Trainer(out=tmp_path / "other", init_from=source, overrides={"nexa.model.added.first_layer": 5})


def test_a_merge_takes_the_parent_unrounded_if_any_input_has_it(labs, tmp_path):
    narrow = export(labs["biology"], tmp_path / "narrow", dtype="bfloat16")
    weights = load_file(merge({"a/b": narrow, "c": labs["physics"]}, tmp_path / "out") / "model.safetensors")
    assert not torch.equal(weights["model.norm.weight"], weights["model.norm.weight"].bfloat16().float())
    with pytest.raises(InputError, match="--overwrite"):
        merge(tmp_path / "out", tmp_path / "out", dtype="bfloat16")


def test_a_new_domain_needs_a_new_run(labs, papers, tmp_path):
    with pytest.raises(InputError, match="trains no expert for optics"):
        Trainer(data=f"optics={papers['physics']}", out=tmp_path / "branch", steps=30, branch_from=labs["biology"])
    Trainer(out=tmp_path / "longer", steps=22, branch_from=labs["biology"]).train()
    assert log(tmp_path / "longer", "evals")[-1]["general_loss"] > 0


@pytest.fixture(scope="module")
def unbroken(folder, parent, raw):
    arguments = {"data": raw, "steps": 20, "overrides": LEARNING, "init_from": parent()}
    Trainer(out=folder / "unbroken", **arguments).train()
    return arguments, folder / "unbroken"


def test_a_resume_is_exact(unbroken, tmp_path):
    arguments, whole = unbroken
    Trainer(out=tmp_path, stop_after=7, **arguments).train()
    Trainer(out=tmp_path, **arguments).train()
    assert_identical(state(tmp_path, 20), state(whole, 20))


@pytest.mark.slow
def test_it_is_the_same_run_on_two_ranks_and_through_a_kill(unbroken, tmp_path):
    arguments, whole = unbroken
    command = ["pretrain", "--init-from", arguments["init_from"], "--data", arguments["data"], "--out", tmp_path]
    command += ["--steps", 20, *(f"--set={key}={value}" for key, value in LEARNING.items())]
    nexa(*command, "--ranks", 2, "--stop-after", 6, *layout(3, sequence_parallel=2))
    kill_after_step(10, tmp_path, *command, "--set=nexa.checkpoint.every=2", *layout(2, activation_checkpointing=True))
    nexa(*command, "--ranks", 2, *layout(1, activation_checkpointing="selective", compile=True))
    assert_same_run(whole, tmp_path)


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_runs_a_merge(merged, tmp_path):
    text = "\n".join(one["text"] for one in sample_records(4, seed=3))
    theirs, ours = perplexities(export(merged, tmp_path / "merged.gguf"), Generator(merged, "float32"), text)
    assert theirs == pytest.approx(ours, rel=0.01)


def test_qwen3_8b_is_planned_into_24_gb(tmp_path):
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
    shape |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", **shape}))
    flags = "--gpu-memory", 24e9 / 2**30, "--set", "nexa.batch.seq_len=2048", "--json"
    plan = json.loads(nexa("plan", "--init-from", tmp_path, *flags).stdout)
    assert plan["fits"] and plan["trained_parameters"] == 3 * 31 * 4096 * 256
    assert plan["checkpoint_bytes"] == 12 * plan["trained_parameters"]
