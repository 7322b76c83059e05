"""A step's loss and raw gradients, under every layout, against stock transformers in one process."""

import pytest
import torch
from helpers import case
from layouts import EXACT, HALF, measure
from transformers import AutoModelForCausalLM

UNCOMPILED = {name: one for name, one in EXACT.items() if name != "compiled"}


@pytest.fixture(scope="module")
def measured(config, corpus, home, expert_parallel):
    cases = {"logits": case(2, 2, run=str(expert_parallel))} | HALF | UNCOMPILED
    return measure(2, config, corpus, cases, home / "measured.json", {"CUDA_VISIBLE_DEVICES": ""})


def assert_matches(result):
    assert result["loss"] < 1e-5 and result["norm"] < 1e-4 and result["gradient"] < 1e-3, result
    assert result["counts"] == 0 and result["owned_once"]


@pytest.mark.parametrize("name", UNCOMPILED)
def test_fp32_matches_one_process(measured, name):
    assert_matches(measured[name])
    assert "idle" not in name or measured[name]["idle_experts"] == 12


@pytest.mark.slow
def test_a_compiled_step_matches_one_process(config, corpus, tmp_path):
    cases = {"compiled": EXACT["compiled"]}
    result = measure(2, config, corpus, cases, tmp_path / "measured.json", {"CUDA_VISIBLE_DEVICES": ""})["compiled"]
    assert_matches(result)
    assert result["untouched"]


@pytest.mark.parametrize("name", HALF)
def test_16_bits_stay_close(measured, name):
    result = measured[name]
    assert result["loss"] < 0.01 and result["norm"] < 0.02 and result["gradient"] < 0.25 and result["owned_once"], (
        result
    )


@pytest.mark.parametrize("name", UNCOMPILED | HALF)
def test_vetoed_and_non_finite_steps_touch_no_state(measured, name):
    assert measured[name]["untouched"]


def test_export_has_the_logits_of_the_expert_parallel_engine(measured, exported):
    logits = AutoModelForCausalLM.from_pretrained(exported)(torch.tensor([measured["logits"]["tokens"]])).logits[0]
    assert (logits - torch.tensor(measured["logits"]["logits"])[:, : logits.shape[1]]).abs().max() < 1e-4
