"""Generation with `mini`: flat memory, int8 and batching."""

import json
import random
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from common import MINI, nexa, parser, sets, workspace
from transformers import AutoModelForCausalLM, AutoTokenizer

from nexa_ds import Generator, Sampling
from nexa_ds.corpus.store import Corpus

NEW_TOKENS = 32


def sample_prompts(corpus: Path, count: int) -> list[str]:
    source, rng = Corpus([corpus]), random.Random(0)
    documents = [tokens for _, tokens in source.documents("train") if len(tokens) > 128]
    return [source.tokenizer.decode(rng.choice(documents)[: rng.randint(8, 128)]) for _ in range(count)]


def flat_memory(model: Path, corpus: Path) -> None:
    generator, sizes = Generator(model), []
    for prompt in sample_prompts(corpus, 500):
        generator.generate([prompt], Sampling(max_new_tokens=4))
        sizes.append(torch.cuda.memory_reserved() if torch.cuda.is_available() else psutil.Process().memory_info().rss)
    print(
        f"memory: {sizes[9] / 1e6:.0f} MB at request 10, {sizes[-1] / 1e6:.0f} MB at 500; "
        f"at most {max(sizes[9:]) / sizes[9] - 1:+.2%} between"
    )


def stored_bytes(tensor: Any) -> int:
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def int8(model: Path, corpus: Path) -> None:
    half, small = (sum(map(stored_bytes, Generator(model, dtype).model.parameters())) for dtype in ("bfloat16", "int8"))
    print(f"weights: bf16 {half / 1e6:.0f} MB, int8 {small / 1e6:.0f} MB: {small / half:.3f}")
    run = model.with_name("tiny")
    nexa("pretrain", "--data", corpus, "--out", run, "--set=nexa.batch.tokens=2048")
    losses = [json.loads(nexa("eval", run, "--dtype", dtype, "--json"))["val_loss"] for dtype in ("bfloat16", "int8")]
    print(
        f"validation loss of a trained tiny: bf16 {losses[0]:.4f}, int8 {losses[1]:.4f}: "
        f"{losses[1] / losses[0] - 1:+.3%}"
    )


def batching(model: Path, corpus: Path) -> None:
    prompts, generator = sample_prompts(corpus, 64), Generator(model)
    stock: Any = AutoModelForCausalLM.from_pretrained(model, dtype=generator.model.dtype).to(generator.model.device)
    tokenizer: Any = AutoTokenizer.from_pretrained(model, padding_side="left")

    def stock_tokens(texts: list[str]) -> int:
        inputs = tokenizer(texts, return_tensors="pt", padding=True).to(stock.device)
        return stock.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[
            :, inputs.input_ids.shape[1] :
        ].numel()

    ways = {
        "Nexa": lambda: sum(len(one.token_ids) for one in generator.generate(prompts, Sampling(NEW_TOKENS))),
        "stock, one by one": lambda: sum(stock_tokens([prompt]) for prompt in prompts),
        "stock, one batch": lambda: stock_tokens(prompts),
    }
    stock_tokens(prompts[:2])
    rates = {}
    for name, way in ways.items():
        started = time.perf_counter()
        rates[name] = way() / (time.perf_counter() - started)
        print(f"{name:<18} {rates[name]:7.0f} tokens/s; Nexa is {rates['Nexa'] / rates[name]:.2f} times that")


if __name__ == "__main__":
    parts = {"memory": flat_memory, "batching": batching, "int8": int8}
    options = parser(__doc__, *parts).parse_args()
    with workspace(options.data, 4096) as (folder, prepared):
        settings = sets(MINI | {"nexa.batch.tokens": 512, "nexa.eval.tokens_per_domain": 1, "nexa.optimizer.lr": 1e-5})
        nexa("pretrain", "--config=mini", "--data", prepared, "--out", folder / "run", "--steps=1", *settings)
        nexa("export", folder / "run", "--out", folder / "model", "--dtype=bfloat16")
        for part in options.only:
            parts[part](folder / "model", prepared)
