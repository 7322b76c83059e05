"""The few lines that a run prints before its first step."""

import torch

from nexa_ds.cluster.datasheets import datasheet_flops
from nexa_ds.cluster.ranks import World
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.engine.engine import Engine
from nexa_ds.model.spec import model_sizes
from nexa_ds.planning.length import Epochs, count_epochs
from nexa_ds.run.starting_point import StartingPoint

_EXPERT_KERNELS = {
    "grouped_mm": "PyTorch's grouped_mm",
    "triton": "DeepSpeed's grouped matmul, in Triton",
    "loop": "one matmul an expert",
}


def run_summary(origin: StartingPoint, world: World, engine: Engine, precision: str, unvalidated: list[str]) -> str:
    """Describe the model, corpus, recipe, layout and kernels. `unvalidated` lists domains without validation text."""
    config, nexa, corpus = origin.config, origin.config.nexa, origin.corpus
    sizes = model_sizes(nexa.model, nexa.model.vocab_size or 0)
    device = (
        torch.cuda.get_device_name(world.device)
        if world.device.type == "cuda"
        else f"CPU, {torch.get_num_threads()} thread(s) each"
    )
    extras = {
        f"{config.expert_parallel.autoep_size}-way experts": config.expert_parallel.autoep_size > 1,
        f"{nexa.sequence_parallel}-way sequences": nexa.sequence_parallel > 1,
        "optimizer offload": config.zero_optimization.offload_optimizer.device == "cpu",
        "recomputation": nexa.activation_checkpointing,
    }
    layout = [f"ZeRO-{config.zero_optimization.stage}", precision, *(name for name, used in extras.items() if used)]
    lines = {
        "model": f"{sizes.total / 1e6:,.1f}M parameters, {sizes.active / 1e6:,.1f}M active; "
        f"{nexa.model.num_experts_per_tok} of {nexa.model.num_experts} experts",
        "corpus": f"{corpus.tokens:,} tokens in {len(corpus.domains)} domain(s); "
        f"{run_epochs(origin).overall:,.1f} epochs planned",
        "recipe": _recipe(nexa),
        "layout": f"{world.team.size} rank(s) on {device}; {', '.join(layout)}",
        "attention": f"{engine.attention.name}: {engine.attention.reason}",
        "experts": _EXPERT_KERNELS[engine.kernels.experts],
        "compile": engine.compilation,
    }
    if world.device.type == "cuda":
        peak = datasheet_flops(device)
        lines["MFU"] = "against " + (f"the datasheet's {peak / 1e12:,.0f} TFLOP/s" if peak else "a measured matmul")
    if phases := list(origin.reading.phases):
        unreached = " (past the run's end)"
        lines["phases"] = "from step " + ", ".join(f"{first:,}{unreached * (first > nexa.steps)}" for first in phases)
    if origin.progress.lowered_lr:
        lines["rollbacks"] = f"{origin.progress.rollbacks} so far; the peak rate is now {origin.progress.lowered_lr:g}"
    if unvalidated:
        lines["notice"] = (
            f"too little text, or too much alike, to hold some out for validation in: {', '.join(unvalidated[:8])}"
        )
    for group in (config.expert_parallel.autoep_size, nexa.sequence_parallel):
        if world.device.type == "cuda" and world.local_size % group:
            lines["warning"] = (
                f"groups of {group} ranks cross nodes of {world.local_size}, which is slow; see `nexa plan`"
            )
    return "\n".join(f"{name:<10}{text}" for name, text in lines.items())


def run_epochs(start: StartingPoint) -> Epochs:
    """How often the run will have read its text by its end, with what it has read so far."""
    nexa, split = start.config.nexa, start.corpus.split("train", start.config.nexa.batch.seq_len)
    places = zip(start.progress.cursor, split.slots, split.tokens, strict=True)
    read = [place.slot / max(1, slots) * tokens for place, slots, tokens in places]
    return count_epochs(nexa, start.mixtures, start.corpus.domains, split.tokens, start.progress.step, read)


def _recipe(nexa: Nexa) -> str:
    optimizer, width = nexa.optimizer, nexa.reference_width
    name = optimizer.label + " V2" * (optimizer.name == "azure_sky" and optimizer.uses_muon)
    text = f"{nexa.steps:,} steps of {nexa.batch.tokens:,} tokens, {name} at {optimizer.lr:g}"
    if width and width != nexa.model.hidden_size:
        text += f" for width {width}, scaled to {nexa.model.hidden_size}"
    if nexa.recipe_version == 1:
        return f"{text}; recipe v1"
    return f"{text}; the new recipe v2 (tiny-v1, mini-v1 and so on have the old)"
