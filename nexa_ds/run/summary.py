"""What a run prints: a few lines before its first step, and a verdict on its model after the last."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nexa_ds.checkpoint.choice import choose
from nexa_ds.checkpoint.manifest import read_manifest
from nexa_ds.cluster.datasheets import datasheet_flops
from nexa_ds.cluster.ranks import World
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.model.families import family_of
from nexa_ds.model.spec import model_sizes
from nexa_ds.planning.length import Epochs, count_epochs
from nexa_ds.run.position import Start
from nexa_ds.telemetry.logs import gain_and_forgetting, read_log

if TYPE_CHECKING:  # DeepSpeed must not be imported before the device is chosen
    from nexa_ds.engine.engine import Engine

_EXPERT_KERNELS = {
    "fused": "grouped matmuls in Triton, with the gather and SwiGLU inside",
    "grouped_mm": "PyTorch's grouped_mm",
    "triton": "DeepSpeed's grouped matmul, in Triton",
    "loop": "one matmul an expert",
}


def run_summary(start: Start, world: World, engine: "Engine", precision: str, unvalidated: list[str]) -> str:
    """Describe the model, corpus, recipe, layout and kernels. `unvalidated` lists domains without validation text."""
    config, nexa, corpus = start.config, start.config.nexa, start.corpus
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
        f"{run_epochs(start).overall:,.1f} epochs planned",
        "recipe": _recipe(nexa),
        "layout": f"{world.team.size} rank(s) on {device}; {', '.join(layout)}",
        "attention": f"{engine.attention.name}: {engine.attention.reason}",
        "experts": _EXPERT_KERNELS[engine.kernels.experts],
        "compile": engine.compilation,
    }
    if engine.kernel_seconds:
        lines["timed"] = "; ".join(_timed(engine, slot) for slot in engine.kernel_seconds)
    if not sizes.expert_layers:
        lines["model"] = f"{sizes.total / 1e6:,.1f}M parameters, as a {family_of(nexa.model.architecture).title}"
        del lines["experts"]
    if added := nexa.model.added:
        trained = [expert.domain for expert in added.experts if expert.is_trained]
        lines["model"] = f"{sizes.trained / 1e6:,.1f}M parameters to train, beside {sizes.frozen / 1e6:,.1f}M frozen"
        if share := nexa.data.general_share:
            lines["recipe"] += f"; {share:.0%} is general text, held to the parent"
        lines["experts"] = f"one for each of: {', '.join(trained[:12])}" if added.routed else "one, which is always on"
    if not nexa.model.packed:
        lines["attention"] = "the model's own, with a row for each document, since packed ones could see each other"
    if world.device.type == "cuda":
        peak = datasheet_flops(device)
        lines["MFU"] = "against " + (f"the datasheet's {peak / 1e12:,.0f} TFLOP/s" if peak else "a measured matmul")
    if phases := list(start.record.corpus.mixtures.phases):
        firsts = (f"{first:,} (past the run's end)" if first > nexa.steps else f"{first:,}" for first in phases)
        lines["phases"] = "from step " + ", ".join(firsts)
    if start.state.lowered_lr:
        lines["rollbacks"] = f"{start.state.rollbacks} so far; the peak rate is now {start.state.lowered_lr:g}"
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


def _timed(engine: "Engine", slot: str) -> str:
    times = ", ".join(f"{name} {1e3 * own:,.1f}" for name, own in engine.kernel_seconds[slot].items())
    return f"{slot}={getattr(engine.kernels, slot)} (ms a layer: {times})"


def run_epochs(start: Start) -> Epochs:
    """How often the run will have read its text by its end, with what it has read so far."""
    nexa, split = start.config.nexa, start.corpus.split("train", start.config.nexa.batch.seq_len)
    places = zip(start.state.cursor, split.slots, split.tokens, strict=True)
    read = [place.slot / max(1, slots) * tokens for place, slots, tokens in places]
    return count_epochs(nexa, start.record.corpus.mixtures, start.corpus.domains, split.tokens, start.state.step, read)


def _recipe(nexa: Nexa) -> str:
    optimizer, width = nexa.optimizer, nexa.reference_width
    name = optimizer.label + (" V2" if optimizer.name == "azure_sky" and optimizer.uses_muon else "")
    text = f"{nexa.steps:,} steps of {nexa.batch.tokens:,} tokens, {name} at {optimizer.lr:g}"
    if width and width != nexa.model.hidden_size:
        text += f" for width {width}, scaled to {nexa.model.hidden_size}"
    if nexa.recipe_version == 1:
        return f"{text}; recipe v1"
    return f"{text}; the new recipe v2 (tiny-v1, mini-v1 and so on have the old)"


def verdict(run: Path, has_parent: bool) -> list[str]:
    """Sentences on the model that the run has saved."""
    choice = choose(run)
    if not choice:
        return []
    sentences = [choice.reason] if choice.reason else []
    rows = {row["step"]: row for row in read_log(run, "evals")}
    step = read_manifest(choice.directory).step
    if has_parent and step and step in rows:
        sentences.append(_against_parent(rows.get(0), rows[step]))
        gain, forgetting = gain_and_forgetting(rows.get(0, {}), rows[step])
        figures = {"Gain on held-out text": gain, "Forgetting on general text": forgetting}
        sentences += [
            f"{name}: {share:z.1%} of the parent's loss." for name, share in figures.items() if share is not None
        ]
    return sentences


def _against_parent(parent: dict[str, Any] | None, own: dict[str, Any]) -> str:
    if own.get("recall") is not None:
        before = f", against the parent's {parent['recall']:.1%}" if parent and parent.get("recall") is not None else ""
        return (
            f"Recall of the papers' own words, on the study's held-out questions: {own['recall']:.1%}{before}. "
            "`nexa eval RUN --benchmark STUDY/exam.jsonl --sources STUDY` gives the exam."
        )
    if not own["val_loss_by_domain"]:
        return "No text is held out, so it is not known whether the model beats its parent."
    if not parent or parent.get("sample") != own.get("sample"):
        return "The parent was not evaluated on this validation text. `nexa eval RUN PARENT` compares the two."
    earlier, after = (row["val_loss"] if row["val_loss"] is not None else float("inf") for row in (parent, own))
    figures = f"validation loss {after:.3f} against {earlier:.3f}"
    if parent.get("bits_per_byte") and own.get("bits_per_byte"):
        figures += f", and {own['bits_per_byte']:.3f} bits per byte against {parent['bits_per_byte']:.3f}"
    if after < earlier:
        return f"Step {own['step']} beats its parent on held-out text: {figures}."
    return f"Step {own['step']} does not beat its parent on held-out text: {figures}."
