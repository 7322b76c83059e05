import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from helpers import (
    ROOT,
    assert_identical,
    assert_same_run,
    events,
    free_port,
    layout,
    log,
    manifest,
    nexa,
    run,
    state,
)
from open_models import SHORT, TEXT, TOKENIZERS, TURNS, YARN, edit_config, stock_logits, untrained_export, untrained_run
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from nexa_ds import Generator, Sampling, Trainer, evaluate, export, prepare
from nexa_ds.config.nexa_section import Rope
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.order import validation_chunks
from nexa_ds.errors import InputError
from nexa_ds.hf import checks as source_check
from nexa_ds.hf import settings as stock_settings
from nexa_ds.run.recipe import config_of
from nexa_ds.run.request import Request

VARIANTS = [(family, scaled, tied) for family in TOKENIZERS for scaled in (False, True) for tied in (False, True)]


@pytest.mark.parametrize(("family", "scaled", "tied"), VARIANTS)
def test_an_upcycled_export_is_its_parent(upcycled, family, scaled, tied):
    source, exported = (upcycled(family, scaled, tied) / name for name in ("source", "export"))
    assert (stock_logits(exported) - stock_logits(source)).abs().max() < 1e-4
    ours, theirs = map(AutoTokenizer.from_pretrained, (exported, source))
    assert ours(TEXT).input_ids == theirs(TEXT).input_ids and ours.chat_template == theirs.chat_template
    assert ours.apply_chat_template(TURNS) == theirs.apply_chat_template(TURNS)
    settings = json.loads((exported / "config.json").read_text())
    assert settings["model_type"] == ("qwen3_moe" if "qwen" in family else "mixtral")
    assert settings["num_local_experts"] == settings["num_experts"] == 4
    assert "lm_head.weight" in load_file(exported / "model.safetensors")
    is_ignored = "qwen" not in family and scaled
    assert ("ignores this model's RoPE scaling and head_dim" in (exported / "README.md").read_text()) == is_ignored
    assert ("0.11 ignores the scaling" in (exported / "README.md").read_text()) == is_ignored


@pytest.mark.parametrize("family", TOKENIZERS)
def test_training_and_generation_compute_what_the_parent_does(upcycled, family):
    folder = upcycled(family, scaled=True)
    stock = AutoModelForCausalLM.from_pretrained(folder / "source", dtype=torch.float32).requires_grad_(False)
    total = 0
    for chunk in validation_chunks(Corpus(list(folder.glob("run/corpus/[!.]*"))).split("validation", 64), None):
        logits, labels = stock(torch.tensor(chunk.tokens)[None]).logits[0], torch.tensor(chunk.labels).long()
        total += float(torch.nn.functional.cross_entropy(logits, labels, reduction="sum"))
    logged = log(folder / "run", "evals")[-1]
    assert logged["val_loss"] == pytest.approx(total / logged["val_tokens"], abs=1e-4)
    tokenizer = AutoTokenizer.from_pretrained(folder / "source")  # the prompt is longer than Mistral's window
    unused = list(range(len(tokenizer), stock.config.vocab_size))
    expected = stock.generate(**tokenizer(TEXT, return_tensors="pt"), max_new_tokens=8, suppress_tokens=unused)
    for name in ("source", "run"):
        assert Generator(folder / name).generate(TEXT, Sampling(8))[0].token_ids == expected[0, -8:].tolist()


@pytest.mark.parametrize(
    ("family", "change", "name"),
    [
        ("qwen3_moe", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("llama", {"model_type": "newer"}, "model_type is 'newer'"),
        ("llama", {"model_type": "t5"}, "not a causal language model"),
        ("llama", {"attention_bias": True}, "0 values of model.layers.0.self_attn.q_proj.bias"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("llama", {"num_hidden_layers": 1}, "holds model.layers.1"),
        ("llama", {"num_hidden_layers": 3}, "0 values of model.layers.2"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(upcycled, raw, tmp_path, family, change, name):
    edit_config(shutil.copytree(upcycled(family) / "source", tmp_path / "source"), **change)
    with pytest.raises(InputError, match=name):
        untrained_run(tmp_path / "source", raw, tmp_path / "run")


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 8}),
        ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 32}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        ("llama", {"rope_scaling": YARN | {"attention_factor": 1.0}}),
        ("llama", {"hidden_act": "gelu"}),
        ("mistral", {"sliding_window": 32}),
    ],
)
def test_an_unusual_setting_is_honoured(upcycled, raw, tmp_path, family, change):
    edit_config(source := shutil.copytree(upcycled(family) / "source", tmp_path / "source"), **change)
    assert (stock_logits(untrained_export(source, raw, tmp_path)) - stock_logits(source)).abs().max() < 1e-4


def test_a_mistral_whose_layers_are_all_full_has_no_window(upcycled, raw, tmp_path):
    source = shutil.copytree(upcycled("mistral") / "source", tmp_path / "source")
    edit_config(source, layer_types=["full_attention"] * 2, sliding_window=8)
    assert (stock_logits(untrained_export(source, raw, tmp_path)) - stock_logits(source)).abs().max() < 1e-4


def test_a_misread_setting_is_caught_at_start(upcycled, raw, tmp_path, monkeypatch):
    assert "logits are within" in events(upcycled("llama", True) / "run", "start")[0]
    monkeypatch.setattr(stock_settings, "plain_rope", lambda config: Rope(rope_theta=500.0))
    with pytest.raises(InputError, match="differ from stock transformers"):
        untrained_run(upcycled("llama", True) / "source", raw, tmp_path / "run")
    monkeypatch.setattr(source_check, "device_bytes", lambda *_: 1000)
    assert "not compared" in events(untrained_run(upcycled("llama") / "source", raw, tmp_path / "run"), "start")[0]


def test_pickles_missing_shards_and_stray_tensors_are_refused(upcycled, raw, tmp_path):
    def refusal(source):
        with pytest.raises(InputError) as error:
            untrained_run(source, raw, tmp_path / "run")
        return str(error.value)

    sharded = shutil.copytree(upcycled("llama", True) / "source", tmp_path / "sharded")
    (lost := max(sharded.glob("*.safetensors"))).unlink()
    assert lost.name in refusal(sharded)
    weights = shutil.copytree(upcycled("llama") / "source", tmp_path / "whole") / "model.safetensors"
    save_file(load_file(weights) | {"model.layers.0.self_attn.q_proj.bias": torch.ones(32)}, weights)
    assert "q_proj.bias" in refusal(weights.parent)
    weights.rename(weights.with_name("pytorch_model.bin"))
    assert "never loads a pickle" in refusal(weights.parent)


def test_the_experts_and_recipe_that_a_source_gets(upcycled, raw, tmp_path):
    def loaded(source, config=None, *overrides):
        settings = Request(tmp_path / "new", config, ("nexa.batch.seq_len=64", *overrides), init_from=source)
        nexa = config_of(settings).nexa
        return nexa.model.num_experts, nexa.model.num_experts_per_tok, nexa.optimizer.lr

    dense = upcycled("llama") / "source"
    assert config_of(Request(tmp_path / "new", None, init_from=dense)).nexa.model.added
    assert (
        loaded(dense, "upcycle") == loaded(dense.with_name("run")) == loaded(dense.with_name("export")) == (4, 2, 1e-4)
    )
    for source, rate in ((dense, 30), (dense.with_name("run"), 1), (upcycled("mixtral") / "source", 1)):
        assert config_of(Request(tmp_path / "new", "upcycle", init_from=source)).nexa.optimizer.rates.router == rate
    assert loaded(dense, None, "nexa.model.num_experts=1") == (1, 1, 1e-4)
    assert loaded(dense, "mini", "nexa.model.num_experts=8", "nexa.model.num_experts_per_tok=3")[:2] == (8, 3)
    with pytest.raises(InputError, match="num_experts: 4 there, 8 here"):
        untrained_run(upcycled("mixtral") / "source", raw, tmp_path / "more", **{"nexa.model.num_experts": 8})
    with pytest.raises(InputError, match="--init-from"):
        Trainer("upcycle", raw, tmp_path / "none")
    one = untrained_run(dense, raw, tmp_path / "one", **{"nexa.model.num_experts": 1})
    later = untrained_run(
        one, raw, tmp_path / "later", **{"nexa.model.num_experts": 6, "nexa.model.num_experts_per_tok": 3}
    )
    for made in (one, later):
        assert (
            stock_logits(export(made, tmp_path / "export", overwrite=True)) - stock_logits(dense)
        ).abs().max() < 1e-4
    assert "### 1. Open model: source" in (tmp_path / "export/README.md").read_text()
    planned = json.loads(nexa("plan", "--config", "upcycle", "--init-from", dense, "--json").stdout)["parameters"]
    assert planned == AutoModelForCausalLM.from_pretrained(dense.with_name("export")).num_parameters()


@pytest.fixture(scope="module")
def learning(upcycled, raw, tmp_path_factory):
    """The arguments of an upcycled run that learns, and its unbroken run on one rank."""
    settings = SHORT | {"nexa.optimizer.lr": 2e-3, "nexa.routing.domain_weight": 0.5}
    settings["nexa.model.num_experts"] = 4
    arguments = {"data": raw, "steps": 20, "overrides": settings, "init_from": upcycled("llama", True, True) / "source"}
    Trainer(out=(out := tmp_path_factory.mktemp("learning")), **arguments).train()
    return arguments, out


def test_an_upcycled_run_specialises_and_resumes_without_its_source(learning, tmp_path):
    arguments, unbroken = learning
    source = shutil.copytree(arguments["init_from"], tmp_path / "source")
    Trainer(out=tmp_path / "run", stop_after=7, **arguments | {"init_from": source}).train()
    edit_config(source, hidden_act="gelu")
    Trainer("upcycle", out=tmp_path / "run", stop_after=9, **arguments | {"init_from": source}).train()
    shutil.rmtree(source)
    Trainer(out=tmp_path / "run", **arguments | {"init_from": source}).train()
    assert_identical(state(tmp_path / "run", 20), weights := state(unbroken, 20))
    experts = weights["weight/model.layers.0.mlp.experts.w1"]
    assert all(abs(experts[0] - other).max() > 1e-3 for other in experts[1:])
    text = prepare(arguments["data"], tmp_path / "text", tokenizer=unbroken, validation_fraction=0.5)
    counts, own = evaluate(unbroken, text)["expert_tokens"], manifest(unbroken)["experts"]
    for domain, layers in counts.items():
        assert max(own, key=lambda other: torch.tensor(layers)[:, own[other]].sum()) == domain


@pytest.mark.parametrize(
    "flags",
    [layout(3, 2), *(pytest.param(one, marks=pytest.mark.slow) for one in (layout(1), layout(2, 2, compile=True)))],
)
def test_an_upcycled_run_is_the_same_on_two_ranks(learning, tmp_path, flags):
    arguments, unbroken = learning
    settings = [f"--set={key}={value}" for key, value in arguments["overrides"].items()]
    source = "--init-from", arguments["init_from"], "--data", arguments["data"]
    nexa("pretrain", *source, "--steps", 20, "--out", tmp_path, "--ranks", 2, *settings, *flags)
    assert_same_run(unbroken, tmp_path)
    assert not events(tmp_path, "kernel")


@pytest.mark.parametrize(
    ("code", "remedy"), [("GatedRepo", "hf auth login"), ("RepoNotFound", "spelling"), (None, "hf download lab/model")]
)
def test_a_model_that_cannot_be_downloaded(tmp_path, code, remedy):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port if code else free_port()}",
            "NO_PROXY": "127.0.0.1",
        }
        env |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0" if code else "1"}
        assert remedy in nexa("pretrain", "--init-from", "lab/model", env=env, cwd=tmp_path, status=2).stderr
        server.shutdown()


@pytest.mark.slow
def test_transformers_4_reads_an_export_as_5_does(upcycled, tmp_path):
    script = """
import json, sys, torch, transformers
from transformers import AutoModelForCausalLM, AutoTokenizer
assert transformers.__version__.startswith("4.57")
(text, turns), found = json.loads(sys.argv[2]), []
for folder in sys.argv[3:]:
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    found.append([model(**tokenizer(text, return_tensors="pt")).logits[0], tokenizer.apply_chat_template(turns)])
torch.save(found, sys.argv[1])
"""
    folders = [upcycled(*variant) / "export" for variant in VARIANTS]
    env = {"PYTHONPATH": str(ROOT / ".venv/transformers4")}
    run(sys.executable, "-c", script, tmp_path / "found", json.dumps([TEXT, TURNS]), *folders, env=env)
    for folder, (logits, ids) in zip(folders, torch.load(tmp_path / "found"), strict=True):
        assert (logits - stock_logits(folder)).abs().max() < 1e-4
        assert ids == AutoTokenizer.from_pretrained(folder).apply_chat_template(TURNS).input_ids
