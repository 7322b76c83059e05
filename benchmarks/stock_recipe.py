"""Contenders for the speed benchmarks: the stock recipe as an expert would tune it, and a bare matmul.

Stock is the same `transformers` model with its own loss, DeepSpeed ZeRO-1 and fused `torch.optim.AdamW`. In its first
turn it times each choice that `transformers` offers, one setting at a time, and keeps the fastest.
"""

import logging
import math
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from turns import await_turn

from nexa_ds.cluster.precision import has_fast_bf16
from nexa_ds.config import RunConfig, load_config
from nexa_ds.corpus.store import Corpus
from nexa_ds.telemetry.probes import matmul_rate

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_TRIALS = 2  # timed passes for each choice; the faster counts


class _Stock:
    def __init__(self, corpus: Corpus, nexa: Any, in_bf16: bool) -> None:
        import deepspeed
        from transformers import Qwen3MoeForCausalLM

        from nexa_ds.model.build import stock_config

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.tokens, self.length = nexa.batch.tokens, nexa.batch.seq_len
        text = np.concatenate([tokens for _, tokens in corpus.documents("train")]).astype(np.int64)
        self._rows = torch.from_numpy(text[: len(text) // self.length * self.length]).view(-1, self.length).to(DEVICE)
        with DEVICE:
            self._model = Qwen3MoeForCausalLM(stock_config(nexa.model, corpus.tokenizer.end_id))
        self._engine, *_ = deepspeed.initialize(
            model=self._model,
            optimizer=torch.optim.AdamW(self._model.parameters(), lr=1e-4, fused=True),
            config={
                "train_micro_batch_size_per_gpu": 1,
                "managed_gradient_accumulation": False,
                "gradient_clipping": 1.0,
                "zero_optimization": {"stage": 1},
                "bf16": {"enabled": in_bf16},
                "timers": {"throughput": {"enabled": False}},
            },
        )
        # Compiled a block at a time, with the loss, so that all layers share one graph.
        plain = [*(layer.forward for layer in self._model.model.layers), self._model.loss_function]
        self._functions = {False: plain, True: [torch.compile(function, dynamic=False) for function in plain]}

    def backward(self, recipe: dict[str, Any]) -> None:
        """Forward and backward over one micro-batch."""
        self._model.config._experts_implementation = recipe["experts"]
        self._model.config._attn_implementation = recipe["attention"]
        *forwards, self._model.loss_function = self._functions[recipe["compile"]]
        for layer, forward in zip(self._model.model.layers, forwards, strict=True):
            layer.forward = forward
        tokens = self._rows[torch.randint(len(self._rows), (recipe["micro-batch"] // self.length,), device=DEVICE)]
        loss = self._engine(tokens, labels=tokens, use_cache=False).loss
        self._engine.backward(loss * recipe["micro-batch"] / self.tokens, scale_wrt_gas=False)

    def step(self, recipe: dict[str, Any]) -> None:
        for _ in range(self.tokens // recipe["micro-batch"]):
            self.backward(recipe)
        self._engine.step()


def _choices(tokens: int, length: int) -> dict[str, list[Any]]:
    """The likeliest first. `batched_mm` is left out: it copies an expert's weights for every token."""
    on_gpu = DEVICE.type == "cuda"
    flash = {"flash_attention_3": "flash_attn_interface", "flash_attention_2": "flash_attn"}
    sizes = [size for size in (2**power for power in range(7, 18)) if length <= size <= tokens]
    likeliest = min(sizes, key=lambda size: abs(size - (16_384 if on_gpu else 4096)))
    return {
        "experts": ["grouped_mm", "eager"],
        "attention": ["sdpa", *(name for name in flash if find_spec(flash[name]))] if on_gpu else ["sdpa", "eager"],
        "micro-batch": [size for size in (likeliest, likeliest // 2, 2 * likeliest, 4 * likeliest) if size in sizes],
        "compile": [False, True],
    }


def _seconds_a_token(stock: _Stock, recipe: dict[str, Any]) -> float:
    started = time.perf_counter()
    try:
        stock.backward(recipe)
        float(torch.zeros((), device=DEVICE))  # waits for the device
    except Exception as error:  # a choice that does not fit, or does not work here, loses
        print(f"stock with {recipe}: {error!r:.200}", file=sys.stderr)
        return math.inf
    return (time.perf_counter() - started) / recipe["micro-batch"]


def _tune(stock: _Stock) -> tuple[dict[str, Any], list[str]]:
    """The fastest recipe, and for each setting a line with its choices' speeds."""
    choices, lines = _choices(stock.tokens, stock.length), []
    recipe = {setting: values[0] for setting, values in choices.items()}
    _seconds_a_token(stock, recipe)
    for setting, values in choices.items():
        seconds = dict.fromkeys(values, math.inf)
        for trial in range(_TRIALS + (setting == "compile")):
            for value in values:
                if not trial or seconds[value] < math.inf:
                    seconds[value] = min(seconds[value], _seconds_a_token(stock, recipe | {setting: value}))
        recipe[setting] = best = min(values, key=seconds.__getitem__)
        speeds = (f"{v} {seconds[best] / s:.2f}" if s < math.inf else f"{v} failed" for v, s in seconds.items())
        lines.append(f"{setting}: {', '.join(speeds)}")
    return recipe, lines


def _takes_bf16(config: RunConfig) -> bool:
    return has_fast_bf16(DEVICE) and config.bf16.enabled is not False


def stock(corpus_path: str, name: str, *settings: str) -> None:
    logging.disable(logging.WARNING)
    config = load_config(name, settings)
    contender = _Stock(Corpus([Path(corpus_path)]), config.nexa, _takes_bf16(config))
    started = await_turn()
    recipe, lines = _tune(contender)
    while True:
        contender.step(recipe)
        started = await_turn(contender.tokens // contender.length * (contender.length - 1), started, lines)


def matmul(*settings: str) -> None:
    """Reports FLOP/s in place of tokens."""
    dtype = torch.bfloat16 if _takes_bf16(load_config("mini", settings)) else torch.float32
    started = await_turn()
    while True:
        size = 8192 if DEVICE.type == "cuda" else 2048
        started = await_turn(matmul_rate(DEVICE, dtype, size, 8), started)


if __name__ == "__main__":
    matmul(*sys.argv[2:]) if sys.argv[1] == "matmul" else stock(*sys.argv[1:])
