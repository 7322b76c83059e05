"""One launch that sums 256 micro-batches under many layouts. Rank 0 writes how far each sum is from one in fp64."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from nexa_ds.batching.packing import pack
from nexa_ds.cluster.launcher import placement
from nexa_ds.cluster.ranks import join
from nexa_ds.config import load_config
from nexa_ds.corpus.chunks import make_chunk
from nexa_ds.engine.kernel_choice import choose_kernels
from nexa_ds.model.build import InitialWeights

MICRO_BATCHES, TOKENS = 256, 32
BASE = [
    "nexa.model.vocab_size=64",
    "nexa.model.num_hidden_layers=1",
    "nexa.optimizer.name=adamw",
    "nexa.kernels.attention=sdpa",  # needs no start-up check
    "gradient_clipping=0",
    "fp16.loss_scale=1024",
]


def record_exact_sums(engine):
    """Whole, flat fp64 tensors by name, to which autograd adds each of this rank's gradients before ZeRO sees it."""
    sums = {name: torch.zeros(shape, dtype=torch.float64).flatten() for name, shape in engine.shapes.items()}

    def add(name, gradient):
        start = engine.objective.model.layers[0].mlp.ep_rank * gradient.numel() if ".experts." in name else 0
        sums[name][start : start + gradient.numel()] += gradient.flatten()

    for name, param in engine.objective.named_parameters():
        param.register_hook(partial(add, name))
    return sums


def measure(world, config_file, settings, precision):
    from deepspeed.accelerator import get_accelerator

    from nexa_ds.engine.engine import Engine

    get_accelerator().is_fp16_supported = lambda: True  # stands in for hardware that has it
    config = load_config(config_file, BASE + settings)
    engine = Engine(
        config, precision, world.device, 0, torch.ones(2, 8).bool(), choose_kernels(config, precision, world.device)
    )
    engine.load({"weight": InitialWeights(0, 0.02)}, 0)
    texts = np.random.default_rng(world.team.rank).zipf(1.3, (MICRO_BATCHES, TOKENS + 1)) % 64
    batches = [pack([make_chunk(0, text, np.zeros(len(text), np.uint8), TOKENS)], world.device) for text in texts]
    load, weights = torch.zeros(1, 8), torch.tensor([1 / texts.size, 0, 0, 0])
    engine.accumulate(batches[:8], load, weights)  # an earlier step, of which nothing may remain
    engine.update(1, 1e-3, lambda norm: False)
    exact = record_exact_sums(engine)
    engine.accumulate(batches, load, weights)
    engine.update(1, 1e-3, lambda norm: True)
    for total in exact.values():
        dist.all_reduce(total)
        total /= world.team.size * (1024 if precision == "fp16" else 1)
    errors = {name: torch.zeros_like(total) for name, total in exact.items()}
    for _, name, start, moment in engine.owned(["exp_avg"]):  # after one update it is a tenth of the raw gradient
        errors[name][start : start + len(moment)] += 10 * moment
    for name, error in errors.items():
        dist.all_reduce(error)
        error -= exact[name]
    relative = {name: float(errors[name].norm() / exact[name].norm()) for name in exact}
    return {
        "overall": float(torch.cat(list(errors.values())).norm() / torch.cat(list(exact.values())).norm()),
        "embedding": relative["model.embed_tokens.weight"],
        "worst": max(relative.values()),
    }


if __name__ == "__main__":
    config_file, cases, out = sys.argv[1:]
    world = join(placement(), 120)
    results = {name: measure(world, config_file, **case) for name, case in json.loads(cases).items()}
    if world.team.is_first:
        Path(out).write_text(json.dumps(results))
    world.team.gather(None)
    os._exit(0)
