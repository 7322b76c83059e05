"""The CUDA path. Skipped without a GPU; `make test-gpu` runs it."""

import layouts
import pytest
import torch
from attention_checks import check_attention
from helpers import assert_same_run, log, nexa, sets

from nexa_ds import Generator, Sampling
from nexa_ds.model.attention import attention_named, choose_attention

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_attention(dtype):
    device = torch.device("cuda", 0)
    check_attention(choose_attention(device, dtype).bind, device, dtype, [130, 1, 700, 33], 0.02)


def test_flex_attention_takes_new_lengths():
    for lengths in ([130, 1, 700, 33], [256, 256], [40] * 30):
        check_attention(attention_named("flex").bind, torch.device("cuda", 0), torch.bfloat16, lengths, 0.02)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_every_layout_matches_one_cpu_process(config, corpus, tmp_path):
    cases = {name: case for name, case in layouts.EXACT.items() if "idle" not in name}  # ties break otherwise on CUDA
    for name, result in layouts.measure(2, config, corpus, cases, tmp_path / "measured.json").items():
        assert result["loss"] < 1e-4 and result["gradient"] < 0.01 and result["owned_once"] and result["untouched"], (
            name
        )


@pytest.mark.parametrize("offload", ["none", "cpu"])
def test_a_run_moves_from_cpu_to_gpu(reference, job, tmp_path, offload):
    nexa("pretrain", *job, tmp_path, "--stop-after", 8, env={"CUDA_VISIBLE_DEVICES": ""})
    nexa(
        "pretrain",
        *job,
        tmp_path,
        "--ranks",
        1,
        *sets(zero_optimization__offload_optimizer__device=offload),
    )
    assert_same_run(reference, tmp_path)


@pytest.mark.parametrize("offload", ["none", "cpu"])
def test_muon_agrees_with_the_cpu(job, tmp_path, offload):
    flags = ["--ranks", 1, *sets(nexa__optimizer__base="muon", zero_optimization__offload_optimizer__device=offload)]
    nexa("pretrain", *job, tmp_path / "cpu", *flags, env={"CUDA_VISIBLE_DEVICES": ""})
    nexa("pretrain", *job, tmp_path / "gpu", *flags)
    assert_same_run(tmp_path / "cpu", tmp_path / "gpu")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_tuned_path_learns_exports_and_generates(job, tmp_path, precision):
    flags = sets(**{f"{precision}__enabled": True}, nexa__compile=True, nexa__batch__adaptive=True)
    assert "compile   on" in nexa("pretrain", *job, tmp_path / "run", "--ranks", 1, *flags).stdout
    rows = log(tmp_path / "run")
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.3 and log(tmp_path / "run", "ranks")[-1]["gpu_memory"][0] > 0
    nexa("export", tmp_path / "run", "--out", tmp_path / "model")
    assert Generator(tmp_path / "model", "bfloat16").generate(["The cell"], Sampling(4))[0].token_ids
