"""Gradients are summed in fp32: over micro-batches, over ranks and inside a micro-batch. And fp32 is not TF32."""

import json
import os
import sys

import numpy as np
import pytest
import torch
from helpers import OFFLOAD, ROOT, case, finish, start_ranks

from nexa_ds.cluster.environment import set_library_defaults
from nexa_ds.cluster.process import torch_defaults
from nexa_ds.config import load_config
from nexa_ds.engine.kernel_trial import KernelSet, random_model, with_kernels
from nexa_ds.engine.settings import deepspeed_settings
from nexa_ds.model import loss
from nexa_ds.model.spec import model_sizes
from nexa_ds.planning.memory import estimate_memory

LIMIT = 0.005
ONE_RANK = {
    "default": case(1, 1, precision="bf16"),
    "fp16": case(1, 1, precision="fp16"),
    "offload": case(1, 1, OFFLOAD, precision="bf16"),
}
TWO_RANKS = {
    **{f"zero{stage}": case(stage, 1, precision="bf16") for stage in (1, 2, 3)},
    **{f"zero{stage}-ep-offload": case(stage, 2, OFFLOAD, precision="bf16") for stage in (1, 2, 3)},
    **{f"zero{stage}-ep-fp16": case(stage, 2, precision="fp16") for stage in (1, 2, 3)},
    "zero1-small-buckets": case(1, 2, "zero_optimization.reduce_bucket_size=2500", precision="bf16"),
}


def errors(ranks, config, cases, out):
    command = [sys.executable, ROOT / "tests/support/accumulation_checks.py", config, json.dumps(cases), out]
    statuses, outputs = finish(start_ranks(ranks, *command), timeout=800)
    assert statuses == [0] * ranks, "\n".join(output[-3000:] for output in outputs)
    return json.loads(out.read_text())


@pytest.mark.parametrize(("ranks", "cases"), [(1, ONE_RANK), pytest.param(2, TWO_RANKS, marks=pytest.mark.slow)])
def test_256_micro_batches_sum_to_within_half_a_percent(config, tmp_path, ranks, cases):
    found = errors(ranks, config, cases, tmp_path / "errors.json")
    assert all(error < LIMIT for result in found.values() for error in result.values()), found


def relative(ours, exact):
    return float((ours.double() - exact).norm() / exact.norm())


def test_a_frequent_token_keeps_its_gradient():
    shape = load_config("tiny", ["nexa.model.vocab_size=400", "nexa.model.num_hidden_layers=1"]).nexa.model
    model = random_model(shape, torch.device("cpu"), torch.bfloat16)
    embedding = with_kernels(model, KernelSet(), 0, None).model.embed_tokens
    tokens = torch.from_numpy(np.random.default_rng(0).zipf(1.3, (1, 16_384)) % 400)
    grad = (torch.randn(*tokens.shape, shape.hidden_size, generator=torch.manual_seed(0)) + 0.1).bfloat16()
    rows = embedding(tokens)
    rows.backward(grad)
    exact = torch.zeros_like(embedding.weight, dtype=torch.float64).index_add_(0, tokens[0], grad[0].double())
    assert torch.equal(rows, embedding.weight[tokens]) and relative(embedding.weight.grad, exact) < LIMIT


def test_the_head_sums_256_blocks_in_fp32(monkeypatch):
    monkeypatch.setitem(loss.BLOCK_LOGITS, "cpu", 32 * 64)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(256 * 32, 16) + 0.5).bfloat16(), (torch.randn(64, 16) / 50).bfloat16()
    labels, exact = torch.from_numpy(np.random.default_rng(0).zipf(1.3, len(hidden)) % 64), weight.double()
    loss.head_loss(hidden, weight.requires_grad_(), labels)[0].backward()
    torch.nn.functional.cross_entropy(hidden.double() @ exact.requires_grad_().T, labels, reduction="sum").backward()
    assert relative(weight.grad, exact.grad) < LIMIT


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("ranks", [2, 8, 9, 64, 512])
def test_a_ring_of_ranks_sums_to_within_half_a_percent(stage, ranks):
    settings = deepspeed_settings(load_config("mini", [f"zero_optimization.stage={stage}"]), "bf16", "cuda", ranks)
    dtype = torch.float32 if settings.get("communication_data_type") == "fp32" else torch.bfloat16
    gradients = torch.randn(ranks, 4096, generator=torch.manual_seed(0)).bfloat16()
    assert relative(sum(gradients.to(dtype)).bfloat16(), gradients.double().sum(0)) < LIMIT


@pytest.mark.parametrize(("stage", "share"), [(1, 1), (2, 1 / 4), (3, 1 / 4)])
def test_the_plan_counts_four_bytes_a_gradient(stage, share):
    config = load_config("mini", [f"zero_optimization.stage={stage}", "nexa.model.vocab_size=32768"])
    assert estimate_memory(config, 4, "cuda", 2).gradients == 4 * share * model_sizes(config.nexa.model, 32_768).total


def test_fp32_is_fp32_whatever_the_caller_has_set(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": os.environ["NEXA_CACHE"], "NEXA_CACHE": os.environ["NEXA_CACHE"]})
    set_library_defaults()
    assert os.environ["TRITON_F32_DEFAULT"] == "ieee"
    cublas = torch.backends.cuda.matmul
    torch.set_float32_matmul_precision("high")
    try:
        with torch_defaults():
            assert not cublas.allow_tf32 and not cublas.allow_bf16_reduced_precision_reduction
        assert cublas.allow_tf32 and cublas.allow_bf16_reduced_precision_reduction
    finally:
        torch.set_float32_matmul_precision("highest")
