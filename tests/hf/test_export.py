import json
import sys

import pytest
import torch
from helpers import free_port, log, nexa, run, sample_records, sets, start, state, wait_until, write_jsonl
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from nexa_ds import evaluate
from nexa_ds.errors import InputError, NexaError
from nexa_ds.hf import export as exporting
from nexa_ds.hf.stored import open_model


def test_it_loads_and_generates_without_nexa(exported):
    script = """
import sys
sys.modules["nexa_ds"] = sys.modules["deepspeed"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
assert model.generation_config.eos_token_id == model.config.eos_token_id == tokenizer.eos_token_id == 0
print(tokenizer.decode(model.generate(**tokenizer("The cell", return_tensors="pt"), max_new_tokens=4)[0]))
"""
    assert run(sys.executable, "-c", script, exported).stdout.startswith("The cell")
    assert "| 0 | " in (exported / "README.md").read_text() and "general" in (exported / "README.md").read_text()


def test_every_element_is_exported_once_and_reads_back(exported, expert_parallel, tmp_path):
    weights = {name[7:]: value for name, value in state(expert_parallel, 20).items() if name.startswith("weight/")}
    tensors = load_file(exported / "model.safetensors")
    assert torch.equal(tensors.pop("lm_head.weight"), tensors["model.embed_tokens.weight"])
    assert sum(map(torch.numel, tensors.values())) == sum(value.size for value in weights.values())
    AutoModelForCausalLM.from_pretrained(exported).save_pretrained(tmp_path, save_original_format=False)
    open_model(exported).tokenizer.save(tmp_path)
    for folder in (exported, tmp_path):
        assert all(
            (open_model(folder).weights.read(name, value.shape).numpy() == value).all()
            for name, value in weights.items()
        )


@pytest.mark.parametrize("fault", ["swaps", "drops"])
def test_a_wrong_mapping_is_caught_before_success(reference, tmp_path, monkeypatch, fault):
    swapped, right = {"w1": "w3", "w3": "w1"}, exporting.hub_tensors

    def wrong(model):
        for tensor in right(model):
            if fault == "swaps":
                yield tensor._replace(name=tensor.name[:-2] + swapped.get(tensor.name[-2:], tensor.name[-2:]))
            elif not tensor.name.endswith("w2"):
                yield tensor

    monkeypatch.setattr(exporting, "hub_tensors", wrong)
    with pytest.raises(NexaError, match="failed its check"):
        exporting.export(reference, tmp_path / "model")
    assert not any(tmp_path.iterdir())


def test_bfloat16_and_what_may_be_replaced(reference, tmp_path):
    exporting.export(reference, tmp_path / "model")
    exporting.export(reference, tmp_path / "model", torch.bfloat16)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").dtype == torch.bfloat16
    (tmp_path / "model/notes.txt").touch()
    with pytest.raises(InputError, match="other than an earlier export"):
        exporting.export(reference, tmp_path / "model")


def test_eval_of_a_run_or_an_export_equals_training_s(expert_parallel, exported, corpus):
    last = log(expert_parallel, "evals")[-1]
    for result in (
        json.loads(nexa("eval", exported, "--data", corpus, "--json").stdout),
        evaluate(expert_parallel),
    ):
        assert result["val_loss_by_domain"] == pytest.approx(last["val_loss_by_domain"], abs=1e-4)
        assert result["specialisation"] == pytest.approx(last["specialisation"], abs=1e-3)


def test_init_from_fine_tunes_and_extends_the_context(exported, reference, tmp_path):
    raw = write_jsonl(
        tmp_path / "chat.jsonl", [{"prompt": "The cell?", "response": one["text"]} for one in sample_records(seed=5)]
    )
    flags = sets(nexa__batch__seq_len=512, nexa__model__rope_parameters="{rope_type: yarn, factor: 4}")
    nexa("pretrain", "--init-from", exported, "--data", raw, "--out", tmp_path / "run", "--steps", 2, *flags)
    assert log(tmp_path / "run")[0]["loss"] < log(reference)[0]["loss"] - 0.5
    exporting.export(tmp_path / "run", tmp_path / "model")
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "model").config
    assert (config.hidden_size, config.max_position_embeddings) == (32, 512)
    assert config.rope_parameters == {
        "rope_type": "yarn",
        "factor": 4,
        "rope_theta": 10_000,
        "original_max_position_embeddings": 128,
    }


@pytest.mark.slow
def test_transformers_serve(lively):
    from urllib.request import ProxyHandler, Request, build_opener

    from helpers import printed

    from nexa_ds import Generator, Sampling

    replies = Generator(lively).generate(["The cell", "Acid?", "A wave", "Why", "12 ions"], Sampling(8), chat=True)
    expected, port = max(replies, key=lambda reply: len(reply.completion)), free_port()
    server = start("transformers", "serve", lively, "--host", "127.0.0.1", "--port", port, env={"HF_HUB_OFFLINE": "1"})
    try:
        wait_until(lambda: "Uvicorn running" in printed(server) or server.poll() is not None)
        assert server.poll() is None, printed(server)
        body = {
            "model": str(lively),
            "messages": [{"role": "user", "content": expected.prompt}],
            "max_tokens": 8,
            "temperature": 0,
        }
        request = Request(
            f"http://127.0.0.1:{port}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        answer = json.load(build_opener(ProxyHandler({})).open(request, timeout=60))["choices"][0]["message"]["content"]
    finally:
        server.kill()
        server.wait()
    assert answer.strip() == expected.completion.strip() != ""
