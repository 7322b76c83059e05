"""A contender that runs one layer and the head with given kernels, on `mini`'s shapes and `cot`'s in turn."""

import sys
from collections.abc import Callable
from itertools import cycle

import numpy as np
import torch
from report_sizes import DEVICE, ON_GPU, config_of, settings_of
from turns import await_turn

from nexa_ds.batching.packing import pack
from nexa_ds.cluster.precision import DTYPES
from nexa_ds.corpus.chunks import make_chunk
from nexa_ds.engine.kernel_trial import KernelSet, _with_kernels
from nexa_ds.model.blocks import CompiledBlocks
from nexa_ds.model.build import training_model
from nexa_ds.model.kernels import compiled_kernels

_TOKENS = 16_384 if ON_GPU else 1024


def _micro_batch_of(name: str, precision: str, kernels: KernelSet) -> Callable[[], object]:
    nexa = config_of(name, settings_of(name, {"nexa.model.num_hidden_layers": 1})).nexa
    model = training_model(nexa.model, DTYPES[precision], DEVICE.type).to(DEVICE)
    for param in model.parameters():
        param.data.fill_(1) if param.ndim == 1 else param.data.normal_(0, 0.02)
    blocks, length = CompiledBlocks() if kernels.fusion == "blocks" else None, nexa.batch.seq_len
    objective = _with_kernels(model, kernels, length, blocks)
    texts = np.random.default_rng(0).integers(nexa.model.vocab_size or 0, size=(_TOKENS // length, length + 1))
    chunks = [make_chunk(0, text, np.zeros(len(text), np.uint8), length) for text in texts]
    batch = pack(chunks, DEVICE, round_up=blocks.padded_length if blocks else None)
    load, weights = torch.zeros(1, nexa.model.num_experts, device=DEVICE), torch.ones(4, device=DEVICE)
    return lambda: objective(batch, load, weights)[0].backward()


if __name__ == "__main__":
    chosen = KernelSet(*sys.argv[2:])
    passes = [_micro_batch_of(name, sys.argv[1], chosen) for name in ("mini", "cot")]
    with compiled_kernels(chosen.fusion != "off"):
        for run in passes:  # compiled before the race, beside the other contenders
            run()
        started = await_turn()
        for run in cycle(passes):
            run()
            started = await_turn(_TOKENS, started)
