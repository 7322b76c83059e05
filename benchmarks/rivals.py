"""The rivals of added experts, in stock `transformers`: `peft`'s LoRA on every matrix, and full training.

As a script, `rivals.py PARENT CORPUS PARAMETERS TOKENS SEQ_LEN MICRO_TOKENS` is LoRA as a contender of `common.race`.
"""

import sys
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from turns import await_turn

from nexa_ds.cluster.precision import has_fast_bf16
from nexa_ds.corpus.chunks import IGNORED, Chunk
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.order import Shuffled

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if has_fast_bf16(DEVICE) else torch.float32
_ROW_TOKENS = 256
Row = list[Chunk]


def load(model: str | Path, dtype: torch.dtype = DTYPE) -> Any:
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(DEVICE)


def lora(parent: str | Path, parameters: int) -> Any:
    """With about so many trained parameters. They are in fp32, beside a parent in the working precision."""
    model = load(parent)
    matrices = [module for module in model.model.modules() if isinstance(module, torch.nn.Linear)]
    rank = max(1, round(parameters / sum(one.in_features + one.out_features for one in matrices)))
    adapted: Any = get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))
    for module in adapted.modules():
        module.cast_input_dtype_enabled = False  # autocast does that, with one copy less
    return adapted


def _packed(chunks: Sequence[Chunk]) -> list[Row]:
    """Short chunks share a row, the longest first."""
    rows: list[Row] = []
    for chunk in sorted(chunks, key=lambda chunk: -len(chunk.tokens)):
        with_room = (row for row in rows if _length([*row, chunk]) <= _ROW_TOKENS)
        if (row := next(with_room, None)) is None:
            rows.append(row := [])
        row.append(chunk)
    return rows


def _length(row: Row) -> int:
    return sum(len(chunk.tokens) for chunk in row)


def _summed_loss(model: Any, rows: Sequence[Row]) -> torch.Tensor:
    """`transformers` tells a row's chunks apart by their positions. A CPU generates code for each new width."""
    shape = len(rows), -(-max(map(_length, rows)) // 32) * 32
    tokens, labels, positions = np.zeros(shape, np.int64), np.full(shape, IGNORED), np.indices(shape)[1]
    for at, row in enumerate(rows):
        own = at, slice(_length(row))
        tokens[own] = np.concatenate([chunk.tokens for chunk in row])
        labels[own] = np.concatenate([chunk.labels for chunk in row])
        positions[own] = np.concatenate([np.arange(len(chunk.tokens)) for chunk in row])
    ids, wanted, position_ids = (torch.tensor(one, device=DEVICE) for one in (tokens, labels, positions))
    logits = model(ids, position_ids=position_ids, use_cache=False).logits.flatten(0, 1).float()
    return torch.nn.functional.cross_entropy(logits, wanted.flatten(), reduction="sum")


def predicted(chunks: Sequence[Chunk]) -> int:
    return sum(int((chunk.labels != IGNORED).sum()) for chunk in chunks)


@torch.no_grad()
def mean_loss(model: Any, chunks: Sequence[Chunk]) -> float:
    """Every model is scored with its weights in the working precision."""
    for param in model.parameters():
        param.data = param.data.to(DTYPE)
    rows = _packed(chunks)
    return sum(float(_summed_loss(model, rows[at : at + 4])) for at in range(0, len(rows), 4)) / predicted(chunks)


def optimizer_of(model: Any, lr: float) -> torch.optim.Optimizer:
    trained = [param for param in model.parameters() if param.requires_grad]
    return torch.optim.AdamW(trained, lr, (0.9, 0.95), weight_decay=0, fused=True)


def take_step(model: Any, optimizer: torch.optim.Optimizer, chunks: Sequence[Chunk], rows: int) -> None:
    """`rows` rows make a micro-batch."""
    packed = _packed(chunks)
    for at in range(0, len(packed), rows):
        with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
            loss = _summed_loss(model, packed[at : at + rows])
        (loss / predicted(chunks)).backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


def chunks_in_order(corpus: Corpus, seq_len: int, seed: int, domain: int = 0) -> Iterator[Chunk]:
    """A domain's training text, in the order in which a run of Nexa with this seed reads it."""
    read = Shuffled(corpus.split("train", seq_len), seed)
    return (chunk for slot in count() for chunk in read(domain, slot))


if __name__ == "__main__":
    parameters, tokens, seq_len, micro_tokens = map(int, sys.argv[3:])
    model, text = lora(sys.argv[1], parameters), chunks_in_order(Corpus([Path(sys.argv[2])]), seq_len, 0)
    optimizer, started = optimizer_of(model, 1e-4), await_turn()
    while True:
        step = [next(text) for _ in range(tokens // seq_len)]
        take_step(model, optimizer, step, micro_tokens // seq_len)
        started = await_turn(predicted(step), started)
