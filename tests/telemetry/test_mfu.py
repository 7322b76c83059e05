"""MFU's two halves: the model's FLOPs, and the device's rate."""

import pytest
import torch
from helpers import log
from torch.utils.flop_counter import FlopCounterMode
from transformers import Qwen3MoeForCausalLM

from nexa_ds.config import load_config
from nexa_ds.model.build import stock_config
from nexa_ds.model.spec import model_sizes
from nexa_ds.telemetry.probes import peak_flops


@pytest.mark.parametrize("tied", [True, False])
def test_model_flops_are_those_that_pytorch_counts(tied):
    shape = load_config("tiny", ["nexa.model.vocab_size=400", f"nexa.model.tie_word_embeddings={tied}"]).nexa.model
    config, length = stock_config(shape, 0), 200
    config._attn_implementation = config._experts_implementation = "eager"
    model, tokens = Qwen3MoeForCausalLM(config), torch.arange(length)[None]
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    # Eager attention also computes the masked half of its square, which MFU leaves out.
    assert model_sizes(shape, 400).flops(length, 2 * length**2) == pytest.approx(counter.get_total_flops(), rel=0.005)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpu_is_measured_against_its_datasheet_or_else_a_matmul(monkeypatch, name, teraflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr("nexa_ds.telemetry.probes.matmul_rate", lambda *_: 7.0)
    assert peak_flops(torch.device("cuda", 0), torch.bfloat16) == (teraflops * 1e12 if teraflops else 7.0)


def test_each_step_logs_it(reference):
    assert all(row["mfu"] > 0 for row in log(reference))
