import re

import pytest
import torch
from helpers import ROOT

from nexa_ds.cluster.precision import choose_precision
from nexa_ds.config import RunConfig, load_config, parse_config
from nexa_ds.config.run import flatten
from nexa_ds.errors import InputError
from nexa_ds.model.build import empty_model, stock_config
from nexa_ds.model.spec import model_sizes


@pytest.mark.parametrize(("name", "total", "active"), [("mini", 111, 34), ("cot", 761, 166), ("ultramax", 2208, 556)])
def test_parameter_counts(name, total, active):
    model = load_config(name, ["nexa.model.vocab_size=32768"]).nexa.model
    sizes = model_sizes(model, 32_768)
    assert (
        sum(param.numel() for param in empty_model(stock_config(model, 0), torch.float32, "meta").parameters())
        == sizes.total
    )
    assert (round(sizes.total / 1e6), round(sizes.active / 1e6)) == (total, active)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_type_it(tmp_path, encoding):
    (tmp_path / "base.yml").write_text("extends: mini\nnexa.seed: 3\ntrain_batch_size: auto\n")
    text = "extends: base.yml\r\nnexa:\r\n  optimizer: {lr: 3e-4, eps: 1E-9}\r\n  steps: 20_000\r\n"
    (tmp_path / "run.yaml").write_text(text, encoding)
    nexa = load_config(str(tmp_path / "run.yaml"), ["nexa.seed=4", "nexa.data.mixture.Math.CO=2e0"]).nexa
    assert (nexa.optimizer.lr, nexa.steps, nexa.seed, nexa.model.hidden_size, nexa.data.mixture) == (
        3e-4,
        20_000,
        4,
        512,
        {"math.co": 2},
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("zero_optimization.stage=0", "clipping norm"),
        ("zero_optimization.contiguous_gradients=false", "wrong expert gradients"),
        ("zero_optimization.round_robin_gradients=true", "must stay false"),
        ("zero_optimization.stage3_gather_16bit_weights_on_model_save=true", "nexa export"),
        ("zero_optimization.stge=2", "Did you mean stage?"),
        ("activation_checkpointing.partition_activations=true", "nexa.activation_checkpointing"),
        ("checkpoint.load_universal=true", "nexa.checkpoint"),
        ("train_batch_size=8", "nexa.batch.tokens"),
        ("steps=8", "Did you mean nexa.steps?"),
        ("expert_parallel.autoep_size=3", "must divide"),
        ("nexa.sequence_parallel=4", "num_key_value_heads"),
        ("nexa.model.moe_intermediate_size=100", "multiple of 8"),
        ("nexa.batch.seq_len=1024", "max_position_embeddings"),
        ("nexa.batch.micro_tokens=8", "cannot hold a chunk"),
        ("nexa.batch.micro_tokens=big", "'auto'"),
        ("nexa.optimizer.lr=.nan", "finite"),
        ("nexa.routing.experts.physics=[8]", "from 0 to 7"),
        ("nexa.steps", "KEY=VALUE"),
    ],
)
def test_refusals_name_the_cause(setting, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config("tiny", [setting])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: a.yaml", "extends itself"),
        ("a: [", "does not parse"),
        ("nexa: {}\nnexa: {}", "twice"),
        ("extends: mni", "mini"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(str(tmp_path / "a.yaml"))


def test_precision_follows_the_hardware_unless_set():
    hardware = [("cpu", True), ("cpu", False), ("cuda", True), ("cuda", False)]
    assert [choose_precision(RunConfig(), *one) for one in hardware] == ["bf16", "fp32", "bf16", "fp16"]
    assert {
        choose_precision(parse_config({}, ["bf16.enabled=false", "fp16.enabled=false"]), *one) for one in hardware
    } == {"fp32"}


def test_the_reference_lists_every_key():
    reference = (ROOT / "docs/configuration.md").read_text()
    assert [
        key for key in flatten(RunConfig().model_dump()) if not re.search(rf"[`.]{key.rpartition('.')[2]}`", reference)
    ] == []
