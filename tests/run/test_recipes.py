"""Roles, the width rule, and the shipped recipes with their earlier versions."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, events, log, nexa, state

from nexa_ds import Trainer
from nexa_ds.config import load_config, parse_config
from nexa_ds.errors import InputError
from nexa_ds.model.build import InitialWeights
from nexa_ds.model.roles import initial_scales, muon_scale, proxy_settings, rate_multiples
from nexa_ds.optim.guard import guard_at, reason_to_skip
from nexa_ds.optim.schedule import learning_rate
from nexa_ds.run.recipe import config_of
from nexa_ds.run.request import Request

NAMES = ["tiny", "mini", "cot", "ultramax"]
SHORT = {"nexa.batch.tokens": 256, "nexa.model.num_hidden_layers": 1, "bf16.enabled": False}


def absolute(settings):
    """The starting sizes and rates that a config comes to."""
    lr, sizes = settings.optimizer.lr, initial_scales(settings)
    found = {f"{role} rate": lr * rate for role, rate in rate_multiples(settings).items()}
    for role in ("embedding", "hidden", "output", "router"):
        sizes[role] *= settings.model.initializer_range
    return found | sizes | {"muon": muon_scale(settings)}


@pytest.mark.parametrize("tied", [True, False])
def test_each_role_starts_at_its_own_size(tied):
    scales = "{embedding: 2, head: 3, hidden: 5, output: 0, router: 7, gain: 0.5}"
    changes = ["nexa.model.initializer_range=0.1", "nexa.model.hidden_size=512", f"nexa.init={scales}"]
    weights = InitialWeights.of(load_config("tiny", [*changes, f"nexa.model.tie_word_embeddings={tied}"]).nexa)
    expected = {
        "embed_tokens.weight": 0.2,
        "lm_head.weight": 0.3 / 4,
        "model.norm.weight": 3 / 4 if tied else 0.5,
        "self_attn.q_norm.weight": 0.5,
        "self_attn.q_proj.weight": 0.5 / 2,
        "mlp.experts.w3": 0.5 / 2,
        "self_attn.o_proj.weight": 0,
        "mlp.experts.w2": 0,
        "mlp.router.gate.weight": 0.7 / 2,
    }
    for name, size in expected.items():
        weights.read_into(name, 5, values := torch.empty(50_000))
        assert float(values.square().mean().sqrt()) == pytest.approx(size, rel=0.02), name


@pytest.mark.parametrize("name", NAMES[1:])
def test_the_large_recipes_are_tiny_s_by_the_width_rule_and_so_is_their_proxy(name):
    config, tiny = load_config(name), load_config("tiny").nexa
    assert config.nexa.reference_width == config.nexa.model.hidden_size  # so `lr` is the hidden matrices' own rate
    proxy = parse_config(config.model_dump(), proxy_settings(config.nexa, 128)).nexa
    assert absolute(proxy) == pytest.approx(absolute(tiny), rel=0.02) and proxy.routing == tiny.routing
    assert proxy.model.head_size == config.nexa.model.head_size and proxy.model.num_attention_heads <= 2


@pytest.mark.parametrize("name", NAMES)
def test_a_new_recipe_keeps_the_model_and_the_budget(name):
    old, new = (load_config(f"{name}-v{version}").nexa for version in (1, 2))
    assert new == load_config(name).nexa != old and (old.batch, old.steps) == (new.batch, new.steps)
    assert old.model == new.model.model_copy(update={"initializer_range": old.model.initializer_range})


@pytest.mark.parametrize("source", ["mini", "own.yaml", "clone/mini.json", "by-path.yaml"])
def test_a_run_keeps_the_version_that_it_began_with(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "ds_configs", "clone")
    (tmp_path / "own.yaml").write_text("extends: mini")
    (tmp_path / "by-path.yaml").write_text("extends: clone/mini.json")
    assert config_of(Request(tmp_path, source)) == load_config("mini")
    saved = load_config("mini-v1").model_dump(mode="json")
    del saved["nexa"]["recipe_version"]  # as the release wrote it
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert config_of(Request(tmp_path, source)) == load_config("mini-v1")
    assert config_of(Request(tmp_path, "mini-v2")) == load_config("mini")


def test_an_old_run_goes_on_by_the_old_name_and_changes_only_when_asked(corpus, tmp_path):
    Trainer("tiny-v1", corpus, tmp_path, 4, SHORT, stop_after=1).train()
    (tmp_path / "config.json").unlink()
    Trainer("tiny", corpus, tmp_path, 4, SHORT, stop_after=2).train()
    Trainer("tiny-v2", corpus, tmp_path, 4, SHORT, stop_after=3, allow_changes=True).train()
    Trainer("tiny", corpus, tmp_path, 4, SHORT).train()
    assert ["new recipe v2" in summary for summary in events(tmp_path, "start")] == [False, False, True, True]
    recipe, guard = events(tmp_path, "change")
    assert "nexa.schedule.name: was cosine, is wsd" in recipe and "grad_spike_after: was 0, is auto" in guard


def test_a_rate_of_0_freezes_a_role(corpus, tmp_path):
    frozen = {"nexa.optimizer.rates.embedding": 0, "nexa.checkpoint.every": 1, "nexa.optimizer.name": "azure_sky"}
    Trainer("tiny", corpus, tmp_path, 30, SHORT | frozen, stop_after=3).train()
    first, last = state(tmp_path, 1), state(tmp_path, 3)
    same = [name for name in first if name.startswith("weight") and (first[name] == last[name]).all()]
    assert same == ["weight/model.embed_tokens.weight"]


def test_a_gradient_that_grows_in_the_warm_up_is_not_a_spike(corpus, tmp_path, monkeypatch):
    def with_a_large_gradient_from_step_9(history, guard, loss, norm):
        return reason_to_skip(history, guard, loss, norm * (1000 if len(history.losses) >= 8 else 1))

    monkeypatch.setattr("nexa_ds.trainer.reason_to_skip", with_a_large_gradient_from_step_9)
    Trainer("tiny", corpus, tmp_path, 11, SHORT | {"nexa.guard.grad_spike_after": 10}).train()
    assert [row["step"] for row in log(tmp_path) if "skipped" in row] == [11]
    for settings in (load_config(name, ["nexa.steps=5000"]).nexa for name in NAMES):
        assert [guard_at(settings, step).grad_spike for step in (564, 565)] == [0, 10]


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_a_run_of_a_few_steps_warms_up_slowly_and_learns(corpus, tmp_path, name):
    last = Trainer("tiny", corpus, tmp_path, 12, SHORT | {"nexa.optimizer.name": name}).train()
    assert log(tmp_path)[2]["lr"] == pytest.approx(0.004 * 3 / 30) and last["val_loss"] < log(tmp_path)[0]["loss"] - 0.3
    assert learning_rate(load_config("tiny", ["nexa.schedule.warmup_steps=2"]).nexa, 2) == 0.004


def test_a_run_from_trained_weights_takes_the_gentler_recipe_unless_told(corpus, tmp_path):
    Trainer("tiny", corpus, tmp_path / "source", 2, SHORT).train()
    for name, optimizer in (("tiny", "adamw"), ("tiny-v2", "muon")):
        request = Request(tmp_path / "new", name, init_from=tmp_path / "source")
        assert config_of(request).nexa.optimizer.name == optimizer


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("nexa.recipe_version: 1", "such as tiny-v1"),
        ("nexa.init.hidden: 0", "no layer could learn"),
        ("nexa.optimizer.rates.output: 0", "no layer could learn"),
        ("nexa.init: 0.02", "Set its keys: embedding, head"),
    ],
)
def test_settings_that_would_mislead_are_refused(tmp_path, setting, message):
    (tmp_path / "own.yaml").write_text(f"extends: tiny\n{setting}")
    for arguments in ([str(tmp_path / "own.yaml")], ["tiny", [setting.replace(": ", "=")]]):
        with pytest.raises(InputError, match=message):
            load_config(*arguments)


def test_an_edited_copy_of_a_shipped_config_means_what_it_says(tmp_path):
    edited = shutil.copytree(ROOT / "ds_configs", tmp_path / "clone") / "tiny.json"
    edited.write_text((ROOT / "ds_configs/tiny-v1.json").read_text().replace("0.003", "0.0001"))
    assert load_config(str(edited), recipe_version=1).nexa.optimizer.lr == 1e-4


@pytest.mark.slow
def test_a_narrow_proxy_tunes_the_wide_model(corpus, tmp_path):
    (tmp_path / "wide.yaml").write_text("extends: mini\nnexa: {batch: {tokens: 256, seq_len: 64}}")
    command = ["tune", "--config", tmp_path / "wide.yaml", "--data", corpus, "--out", tmp_path, "--steps", 4]
    said = nexa(*command, "--trials", 1, "--width", 64).stdout
    trial, best = (load_config(str(tmp_path / name)).nexa for name in ("trial-0000/config.json", "best.json"))
    assert (trial.model.hidden_size, trial.reference_width) == (64, 512) and len(log(tmp_path / "trial-0000/run")) == 4
    assert best.model == load_config("mini").nexa.model and best.optimizer.rates == trial.optimizer.rates
    assert f"nexa.optimizer.lr={best.optimizer.lr}" in said and "nexa.optimizer.rates.embedding=" in said
    assert "another --width" in nexa(*command, status=2).stderr
    assert "multiple of 8" in nexa(*command, "--width", 100, status=2).stderr


def test_tiny_fine_differs_from_tiny_in_its_experts_alone():
    shape = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
    assert load_config("tiny-fine") == load_config("tiny", [f"nexa.model.{key}={size}" for key, size in shape.items()])
