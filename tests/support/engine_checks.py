"""One launch that tries many layouts of the engine against plain PyTorch. Rank 0 writes what it measured."""

import json
import os
import sys
from pathlib import Path

import plain
import torch
from data_order import plan_step

from nexa_ds.batching.packing import pack
from nexa_ds.batching.shaper import Shaper
from nexa_ds.cluster.launcher import placement
from nexa_ds.cluster.ranks import join
from nexa_ds.config import load_config
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.order import Position, Shuffled
from nexa_ds.engine.kernel_choice import choose_kernels
from nexa_ds.hf.stored import open_model
from nexa_ds.model.routing import ownership

OWN = [[0, 4], [2, 6], [1]]
BASE = [
    "nexa.model.vocab_size=400",
    "gradient_clipping=0",
    "nexa.optimizer.name=adamw",
    "nexa.routing.domain_weight=0.1",
]


class IdleExperts:
    """Initial weights with routers of zeros: every token then goes to the same two experts, on one rank."""

    def __init__(self, weights):
        self.weights = weights

    def read_into(self, name, start, out):
        out.zero_() if "router" in name else self.weights.read_into(name, start, out)


def measure(world, config_file, corpus, settings, precision="fp32", idle=False, one_chunk=False, run=None):
    from deepspeed.accelerator import get_accelerator

    from nexa_ds.engine.engine import Engine

    get_accelerator().is_fp16_supported = lambda: True  # stands in for hardware that has it
    config = load_config(config_file, BASE + settings)
    nexa, team = config.nexa, world.team
    owned = ownership(corpus.domains, dict(zip(corpus.domains, OWN, strict=True)), 8)
    engine = Engine(config, precision, world.device, 0, owned, choose_kernels(config, precision, world.device))
    step = plan_step(
        1, [Position()] * 3, [1 / 3] * 3, 64 if one_chunk else 512, 64, Shuffled(corpus.split("train", 64), 0)
    )
    if run:
        engine.load({"weight": open_model(Path(run)).weights}, 0)
        with torch.no_grad():
            hidden = engine.objective.hidden_states(pack(step.chunks[:1], world.device))[: len(step.chunks[0].tokens)]
            return {
                "tokens": step.chunks[0].tokens.tolist(),
                "logits": (hidden @ engine.objective.lm_head.weight.T).tolist(),
            }
    model, weights = plain.initial_model(nexa), plain.InitialWeights(0, 0.02)
    for layer in model.model.layers if idle else ():
        layer.mlp.gate.weight.data.zero_()
    engine.load({"weight": IdleExperts(weights) if idle else weights}, 0)
    load = torch.linspace(1, 3, 16).view(2, 8) / 16
    loss, counts = plain.backward(model, step.chunks, nexa.routing, load, OWN)
    expected, parts = plain.training_names(model, "grad"), nexa.sequence_parallel
    shaper = Shaper(nexa.batch, ["worker"] * (team.size // parts), team.rank // parts, 1e3, 512, 512)
    batches = [pack(chunks, world.device, team.rank % parts, parts) for chunks in shaper.micro_batches(step.chunks)]
    router = (nexa.routing.balance_weight, nexa.routing.z_weight, nexa.routing.domain_weight)
    scales = torch.tensor([1 / step.predicted_tokens, *(weight / step.tokens for weight in router)])

    before = [values.clone() for *_, values in engine.owned()]
    engine.accumulate(batches, load, scales)
    engine.update(1, 1e-3, lambda norm: False)
    engine.accumulate(batches, load, scales * torch.nan)
    broken_norm = engine.update(1, 1e-3, lambda norm: norm < 1e9)
    untouched = all(torch.equal(old, new) for old, (*_, new) in zip(before, engine.owned(), strict=True))

    sums = engine.accumulate(batches, load, scales)
    norm = engine.update(1, 1e-3, lambda norm: True)
    covered, errors = (
        {name: torch.zeros(value.numel()) for name, value in expected.items()},
        dict.fromkeys(expected, 0.0),
    )
    for _, name, start, moment in engine.owned(["exp_avg"]):  # after one update it is a tenth of the raw gradient
        covered[name][start : start + len(moment)] += 1
        errors[name] += float(
            (10 * moment.cpu() - expected[name].flatten()[start : start + len(moment)]).square().sum()
        )
    covered, errors = team.gather(covered), team.gather(errors)
    return {
        "loss": abs(float(sums.losses.sum()) / step.predicted_tokens - loss),
        "norm": abs(norm / float(torch.cat([value.flatten() for value in expected.values()]).norm()) - 1),
        "gradient": max(
            sum(own[name] for own in errors) ** 0.5 / float(value.norm() + 1e-9) for name, value in expected.items()
        ),
        "counts": float((sums.choices.sum(0) - counts).abs().sum()),
        "idle_experts": int((counts == 0).sum()),
        "owned_once": all(bool((sum(own[name] for own in covered) == 1).all()) for name in expected),
        "untouched": all(team.gather(untouched)) and broken_norm == float("inf"),
    }


if __name__ == "__main__":
    config_file, corpus_path, cases, out = sys.argv[1:]
    world, corpus = join(placement(), 120), Corpus([Path(corpus_path)])
    results = {}
    for name, case in json.loads(cases).items():
        print("case", name, flush=True)
        results[name] = measure(world, config_file, corpus, **case)
    if world.team.is_first:
        Path(out).write_text(json.dumps(results))
    world.team.gather(None)
    os._exit(0)
