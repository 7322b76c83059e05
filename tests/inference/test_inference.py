import json
import re

import pytest
import torch
from helpers import nexa, sample_records
from transformers import AutoModelForCausalLM, AutoTokenizer

from nexa_ds import Generator, Sampling, evaluate
from nexa_ds.errors import InputError
from nexa_ds.inference import generator as generating
from nexa_ds.inference.sampling import pick

PROMPTS = [record["text"][: 3 + 23 * index] for index, record in enumerate(sample_records(4))]


@pytest.fixture(scope="module")
def generator(lively):
    return Generator(lively, "float32", cache_tokens=500)


def test_greedy_equals_stock_alone_and_in_any_batch(generator, lively, monkeypatch):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(lively), AutoTokenizer.from_pretrained(lively)
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    stock = [model.generate(**one, max_new_tokens=20)[0, one.input_ids.shape[1] :].tolist() for one in inputs]
    assert len(set(map(len, stock))) > 1
    assert [generator.generate([prompt], Sampling(20))[0].token_ids for prompt in PROMPTS] == stock
    assert [one.token_ids for one in generator.generate(PROMPTS, Sampling(20))] == stock
    monkeypatch.setattr(generating, "_PASS_TOKENS", 16)
    assert [one.token_ids for one in generator.generate(PROMPTS[::-1], Sampling(20))] == stock[::-1]


def test_seeds_streams_and_stop_strings(generator):
    def sampled(prompts, **options):
        return generator.generate(prompts, Sampling(30, temperature=1, **options))[0]

    seed = max(range(8), key=lambda seed: len(sampled(PROMPTS[:1], seed=seed).completion))
    text = sampled(PROMPTS[:1], seed=seed).completion
    assert text == sampled(PROMPTS, seed=seed).completion != sampled(PROMPTS[:1], seed=9).completion
    stop = re.findall("[a-z]{3}", text)[-1]
    stopped = sampled(PROMPTS[:1], seed=seed, stop=(stop,))
    assert (stopped.completion, stopped.finish_reason) == (text[: text.index(stop)], "stop")
    pieces = list(generator.stream(PROMPTS[0], Sampling(30, temperature=1, seed=seed, stop=(stop,))))
    assert "".join(pieces) == stopped.completion
    pieces = list(generator.stream(PROMPTS[0], Sampling(30, temperature=1, seed=seed)))
    assert "".join(pieces) == text and len(pieces) > 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.4]),
        ({"top_k": 2}, [0, 5 / 9, 4 / 9]),
        ({"top_p": 0.45}, [0, 1, 0]),
        ({"temperature": 0.5}, [1 / 42, 25 / 42, 16 / 42]),
    ],
)
def test_sampling_distributions(options, expected):
    chosen = pick(
        torch.tensor([0.1, 0.5, 0.4]).log().expand(1000, 3),
        Sampling(**{"temperature": 1} | options),
        torch.arange(1000) / 1000,
    )
    assert (chosen.bincount(minlength=3) / 1000).tolist() == pytest.approx(expected, abs=0.003)


def test_a_prompt_that_is_too_long(generator):
    with pytest.raises(InputError, match="Prompt 2 is too long.*context of 128"):
        generator.generate(["a", "The cell " * 200], Sampling(4))


def test_the_command(reference, tmp_path):
    (tmp_path / "prompts.txt").write_text("The cell\r\n\r\nAcid", "utf-16")
    rows = [
        json.loads(line)
        for line in nexa(
            "generate", reference, "--prompts", tmp_path / "prompts.txt", "--json", "--max-new-tokens", 5
        ).stdout.splitlines()
    ]
    assert [(row["prompt"], len(row["token_ids"])) for row in rows] == [("The cell", 5), ("Acid", 5)]
    assert (
        nexa("generate", reference, "--prompt", "Acid", "--max-new-tokens", 5).stdout
        == f"Acid{rows[1]['completion']}\n"
    )


def test_int8_keeps_the_loss(reference):
    assert evaluate(reference, dtype="int8")["val_loss"] == pytest.approx(evaluate(reference)["val_loss"], rel=0.005)
    assert Generator(reference, "int8").generate(["The cell"], Sampling(3))[0].token_ids
