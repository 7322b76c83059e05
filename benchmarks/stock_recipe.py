"""Contenders for speed.py: the stock recipe, and a bare matmul.

Stock is the same `transformers` model with its own loss, DeepSpeed ZeRO-1 and `torch.optim.AdamW`.
"""

import logging
import sys
from pathlib import Path

import numpy as np
import torch
from turns import await_turn

from nexa_ds.config import load_config
from nexa_ds.corpus.store import Corpus
from nexa_ds.engine.precision import has_fast_bf16
from nexa_ds.telemetry.probes import matmul_rate

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BF16 = has_fast_bf16(DEVICE)


def stock(corpus_path: str, name: str, micro_tokens: str, *settings: str) -> None:
    logging.disable(logging.WARNING)
    import deepspeed
    from transformers import Qwen3MoeForCausalLM

    from nexa_ds.model.build import stock_config

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    nexa, corpus = load_config(name, settings).nexa, Corpus([Path(corpus_path)])
    text = np.concatenate([tokens for _, tokens in corpus.documents("train")]).astype(np.int64)
    sequences = torch.from_numpy(text[: len(text) // nexa.batch.seq_len * nexa.batch.seq_len]).view(
        -1, nexa.batch.seq_len
    )
    rows, micro_batches = int(micro_tokens) // nexa.batch.seq_len, nexa.batch.tokens // int(micro_tokens)
    model = Qwen3MoeForCausalLM(stock_config(nexa.model, corpus.tokenizer.end_id))
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4),
        config={
            "train_micro_batch_size_per_gpu": rows,
            "gradient_accumulation_steps": micro_batches,
            "gradient_clipping": 1.0,
            "zero_optimization": {"stage": 1},
            "bf16": {"enabled": BF16},
        },
    )
    started = await_turn()
    while True:
        for _ in range(micro_batches):
            tokens = sequences[torch.randint(len(sequences), (rows,))].to(DEVICE)
            engine.backward(engine(tokens, labels=tokens, use_cache=False).loss)
            engine.step()
        started = await_turn(micro_batches * rows * (nexa.batch.seq_len - 1), started)


def matmul() -> None:
    """Reports FLOP/s in place of tokens."""
    started = await_turn()
    while True:
        size = 8192 if DEVICE.type == "cuda" else 2048
        started = await_turn(matmul_rate(DEVICE, torch.bfloat16 if BF16 else torch.float32, size, 8), started)


if __name__ == "__main__":
    stock(*sys.argv[1:]) if sys.argv[1:] else matmul()
