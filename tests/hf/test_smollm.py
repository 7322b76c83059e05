"""The README's path from an open model, with the real one."""

import pytest
from helpers import events, log, nexa, sets
from llama_cpp import assert_same_ids, documents, needs_llama_cpp, perplexities
from open_models import stock_logits

from nexa_ds import Generator

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
@needs_llama_cpp
def test_smollm2_gains_experts_by_name_and_still_answers(raw, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    small = sets(
        nexa__batch__tokens=128, nexa__batch__seq_len=64, nexa__eval__tokens_per_domain=64, nexa__compile=False
    )
    command = "pretrain", "--init-from", NAME, "--data", raw, "--out", tmp_path / "run", "--steps", 2, *small
    assert nexa(*command, *sets(nexa__optimizer__lr=1e-12), timeout=1200).text.count("Downloading") == 1
    assert "logits are within" in events(tmp_path / "run", "start")[0] and len(log(tmp_path / "run")) == 2
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    nexa("export", tmp_path / "run", "--out", tmp_path / "model")
    (source,) = tmp_path.glob("hub/hub/models--*/snapshots/*")
    assert (stock_logits(tmp_path / "model") - stock_logits(source)).abs().max() < 1e-3
    assert f"base_model: {NAME}" in (tmp_path / "model/README.md").read_text()
    for model in (tmp_path / "model", NAME):
        assert "Paris" in nexa("chat", model, "--max-new-tokens", 16, input="What is the capital of France?").stdout
    nexa("export", tmp_path / "run", "--out", tmp_path / "model.gguf", "--format", "gguf")
    assert_same_ids(tmp_path / "model.gguf", source)
    generator = Generator(tmp_path / "run", "float32")
    # conda-forge's build has no AVX, and takes half a minute for each chunk.
    theirs, ours = perplexities(tmp_path / "model.gguf", generator, "\n".join(documents()), chunks=3)
    assert theirs == pytest.approx(ours, rel=0.01)
