"""Run the real llama.cpp on a GGUF file."""

import json
import os
import random
import shutil
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
import torch
from helpers import ROOT, free_port, printed, run, sample_records, start, wait_until
from open_models import TURNS
from transformers import AutoModelForCausalLM, AutoTokenizer

_FOUND = shutil.which("llama-server", path=f"{ROOT}/.venv/llama.cpp/bin:{os.environ['PATH']}")
needs_llama_cpp = pytest.mark.skipif(not _FOUND and not os.environ.get("CI"), reason="needs `make .venv/llama.cpp`")


def documents(count=100):
    """Prose with formulas and proteins in it."""
    rng = random.Random(1)
    formulas = [r"$\int_0^{12} e^{-x^2}\,dx$", "H₂SO₄ + 2 NaOH → Na₂SO₄", "CC(=O)OC1=CC=CC=C1", "E = mc², 10⁻³ Å"]
    formulas += ["it's DNA's  1984\t2026.5%", "\n\n1. x\r\n  2. 酶 ", "RNase PCRs 🧬"]

    def protein():
        return "".join(rng.choices("ACDEFGHIKLMNPQRSTVWY", k=rng.randint(5, 90)))

    texts = [one["text"] for one in sample_records(count, seed=9)[:count]]
    return [" ".join(rng.sample([text, protein(), *rng.sample(formulas, 3)], 5)).strip() for text in texts]


@contextmanager
def served(file, *flags):
    """Yields a function that posts to the server, whose address is its `url`."""
    port = free_port()
    server = start(
        _FOUND,
        "--model",
        file,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--ctx-size",
        512,
        "--parallel",
        1,
        "--threads",
        1,
        "--jinja",
        *flags,
    )

    def post(path, **body):
        request = Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
        return json.load(build_opener(ProxyHandler({})).open(request, timeout=120))

    post.url = f"http://127.0.0.1:{port}"
    try:
        wait_until(
            lambda: (
                "listening" in printed(server).rpartition("model loaded")[2] * ("model loaded" in printed(server))
                or server.poll() is not None
            )
        )
        assert server.poll() is None, printed(server)[-3000:]
        yield post
    finally:
        server.kill()
        server.wait()


def saved_perplexity(file):
    """From llama-perplexity's file: three sizes, the tokens, and 16-bit log probabilities for each scored position."""
    with file.open("rb") as stream:
        assert stream.read(8) == b"_logits_"
        context, vocabulary, chunks = np.fromfile(stream, np.int32, 3)
        targets = np.fromfile(stream, np.int32, chunks * context).reshape(chunks, context)[:, context // 2 + 1 :]
        rows = np.fromfile(stream, [("scale", "f4"), ("least", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
    assert len(rows) == targets.size
    steps = rows["steps"][np.arange(len(rows)), targets.flatten()]
    return float(np.exp(-np.mean(rows["least"] + rows["scale"] * steps)))


@torch.no_grad()
def perplexities(file, generator, text, context=64, chunks=12):
    """Returns llama.cpp's and Nexa's. It scores the second half of each chunk, and starts each with any start token."""
    (source := file.with_suffix(".txt")).write_text(text)
    flags = "--ctx-size", context, "--batch-size", context, "--chunks", chunks, "--threads", 1, "--no-escape"
    command = _FOUND.replace("llama-server", "llama-perplexity"), "--model", file, "--file", source, *flags
    # What it prints goes through a thread, which may not get to the last lines before the exit. The file is whole.
    run(*command, "--save-all-logits", saved := file.with_suffix(".logits"))
    tokenizer, model = generator.tokenizer, generator.model
    ids = torch.tensor(tokenizer.prompt_ids(text)[: context * chunks]).view(chunks, context)
    if tokenizer.start_ids:
        ids[:, 0] = tokenizer.start_ids[0]
    model.config._attn_implementation = "sdpa"
    scores = model(ids).logits[:, context // 2 : -1].float().log_softmax(-1)
    scores = scores.maximum(scores.amax(-1, keepdim=True) - 16)  # the range of that file
    loss = torch.nn.functional.nll_loss(scores.flatten(0, 1), ids[:, context // 2 + 1 :].flatten())
    return saved_perplexity(saved), float(loss.exp())


def assert_same_ids(file, folder, with_turns=True):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with served(file) as post:
        for text in documents():
            assert post("tokenize", content=text, add_special=True)["tokens"] == tokenizer(text).input_ids
        expected = tokenizer.apply_chat_template(TURNS[:3], add_generation_prompt=True).input_ids
        asked = post("apply-template", messages=TURNS[:3])["prompt"]
        assert not with_turns or post("tokenize", content=asked, add_special=True)["tokens"] == expected


@torch.no_grad()
def largest_error(file, folder, text, length=60, prompts=4):
    """The most that a likely next token's log probability differs from stock's. A perplexity would average it out."""
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(text).input_ids[: length * prompts]).view(prompts, length)
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits[:, -1].log_softmax(-1)
    errors = []
    with served(file, "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off") as post:
        for prompt, row in zip(ids.tolist(), expected, strict=True):
            # The grammar makes the reply a whole character, without which the server reports nothing.
            reply = post(
                "completion", prompt=prompt, n_predict=1, n_probs=20, cache_prompt=False, grammar='root ::= "a"'
            )
            errors += [
                abs(one["logprob"] - row[one["id"]]) for one in reply["completion_probabilities"][0]["top_logprobs"]
            ]
    return float(max(errors))
