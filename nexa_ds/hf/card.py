"""The model card of an export."""

import html
import math
import re
from collections.abc import Mapping

from nexa_ds.checkpoint.lineage import Stage
from nexa_ds.checkpoint.manifest import Manifest
from nexa_ds.checkpoint.store import has_diverged
from nexa_ds.config.nexa_section import Added, Model
from nexa_ds.dispatch.schedule import shares_text
from nexa_ds.hf.carrier import carrier_of
from nexa_ds.hf.stored import StoredModel, public_lineage, with_origins
from nexa_ds.model.families import family_of
from nexa_ds.model.spec import model_sizes
from nexa_ds.privacy import Redactor
from nexa_ds.terminal import printable

CARD_MARK = "Pretrained with Nexa"
_TUNED_MARK = "Fine-tuned with Nexa"
_DIVERGED = "\n**Training had diverged at this step, so the model is likely to be useless.**"
_KINDS = {
    "unrecorded": "Starting model",
    "open": "Open model",
    "pretrain": "Pretraining",
    "change": "Continued with changes",
    "branch": "Branch",
    "init": "Fine-tuning",
}


def model_card(stored: StoredModel, manifest: Manifest) -> str:
    """Render an export's README.md from the checkpoint's manifest."""
    if stored.model.added:
        return added_experts_card(with_origins(stored), public_lineage(stored), has_diverged(stored.path))
    model, nexa, progress = stored.model, manifest.config.nexa, manifest.progress
    sizes, optimizer, width = model_sizes(model, model.vocab_size or 0), nexa.optimizer, nexa.reference_width
    name = Redactor([stored.path]).text(optimizer.external or optimizer.name)  # it lists its arguments
    if name == "azure_sky" and optimizer.uses_muon:
        name += " V2 (on Muon)"
    scaled = f" at width {width}" if width not in (None, model.hidden_size) else ""
    facts = {
        "Parameters": f"{sizes.total:,}, of which {sizes.active:,} are active for a token",
        "Layers": model.num_hidden_layers,
        "Experts": f"{model.num_experts} a layer, {model.num_experts_per_tok} used",
        "Context": f"{model.max_position_embeddings:,} tokens; trained on chunks of up to {nexa.batch.seq_len:,}",
        "Training": f"step {manifest.step:,} of {nexa.steps:,}, {progress.tokens:,} predicted tokens",
        "Optimizer": f"{name}, peak learning rate {optimizer.lr}{scaled}",
        "Validation loss": "not measured at this step" if progress.val_loss is None else f"{progress.val_loss:.4f}",
    }
    if not sizes.expert_layers:
        facts["Parameters"] = f"{sizes.total:,}"
        del facts["Experts"]
    lineage = public_lineage(stored)
    if len(lineage) > 1:
        facts["All stages" if all("tokens" in stage for stage in lineage) else "Recorded stages"] = (
            f"{sum(stage.get('tokens', 0) for stage in lineage):,} predicted tokens"
        )
    mark = _TUNED_MARK if any(stage["kind"] == "init" for stage in lineage) else CARD_MARK
    warning = ""
    if has_diverged(stored.path):
        warning = _DIVERGED
    stages = "\n\n".join(_stage(number, stage) for number, stage in enumerate(lineage, 1))
    warning += "".join(f"\n\n**{caveat}**" for caveat in server_caveats(model))
    return f"""{_front_matter(lineage, is_moe=bool(sizes.expert_layers))}

# Nexa {"Mixture-of-Experts model" if sizes.expert_layers else "model"}

{mark}. It is a stock {family_of(model.architecture).title}: load it with `AutoModelForCausalLM` and `AutoTokenizer`.
It has had no safety training, and what it writes may be false.{warning}

{_table("Property", "Value", facts)}

## Training

{stages}
{_experts(manifest) if sizes.expert_layers else ""}"""


def added_experts_card(model: Model, lineage: list[Stage], is_diverged: bool = False) -> str:
    """The card of a frozen parent with added experts, from one run or merged."""
    added, sizes = model.added or Added(), model_sizes(model, model.vocab_size or 0)
    facts = {
        "Parent": f"{added.parent.name} {added.parent.revision}",
        "Hash of the parent's weights": added.parent.digest,
        "Parameters": f"{sizes.total:,}, of which {sizes.active:,} are active for a token",
        "Context": f"{model.max_position_embeddings:,} tokens",
    }
    domains = {expert.domain: f"Width {expert.width}, from {expert.origin}" for expert in added.experts}
    kind, warning = carrier_of(model).architecture, _DIVERGED if is_diverged else ""
    how = "One expert, which is always on, widens each MLP."
    if added.routed:
        how = "Each layer's router gives a token the experts of up to two domains or, for text of no domain, none."
    return f"""{_front_matter(lineage, is_moe=True)}

# Nexa experts on a frozen parent

{_TUNED_MARK}. It is a stock `{kind}`: load it with `AutoModelForCausalLM` and `AutoTokenizer`.
The parent's weights are unchanged, and its licence applies. What the model writes may be false.{warning}

{_table("Property", "Value", facts)}

## Domains

{how}

{_table("Domain", "Expert", domains)}
"""


def _front_matter(lineage: list[Stage], is_moe: bool) -> str:
    parent = f"\nbase_model: {lineage[0]['run']}" if lineage[0].get("on_hub") else ""
    return f"""---
library_name: transformers
pipeline_tag: text-generation
tags: {"[moe, nexa]" if is_moe else "[nexa]"}{parent}
---"""


def _experts(manifest: Manifest) -> str:
    experts = {
        str(expert): ", ".join(name for name, own in manifest.experts.items() if expert in own) or "general"
        for expert in range(manifest.config.nexa.model.num_experts)
    }
    return f"""
## Experts

Training drew each domain's tokens to these experts, in every layer. Any other domain had none of its own.
At inference the router reads the text alone.

{_table("Expert", "Domain", experts)}
"""


def server_caveats(model: Model) -> list[str]:
    """Say which servers would run the model wrongly."""
    ignored = {
        "RoPE scaling": model.rope_parameters.rope_type != "default",
        "head_dim": model.head_size * model.num_attention_heads != model.hidden_size,
        "sliding_window": (model.sliding_window or math.inf) < model.max_position_embeddings,
    }
    names = " and ".join(name for name in ignored if ignored[name] and model.architecture == "mixtral")
    if not names:
        return []
    vllm = "a current vLLM (0.11 ignores the scaling too)" if ignored["RoPE scaling"] else "vLLM"
    return [f"SGLang's Mixtral ignores this model's {names}. Serve it with transformers, llama.cpp or {vllm}."]


def _stage(number: int, stage: Stage) -> str:
    """Describe one stage of the lineage: its steps, data, recipe changes and mixtures."""
    title = f"### {number}. {_KINDS[stage['kind']]}: {_as_text(stage['run'])}"
    if stage["kind"] == "open":
        return f"{title}\n\nTraining began from this model, whose licence applies to the result."
    if stage["kind"] == "unrecorded":
        return f"{title}\n\nHow this model was trained is not recorded."
    first, last = stage["first_step"], stage["last_step"]
    facts = {
        "Steps": f"{first:,} to {last:,}, {stage['tokens']:,} predicted tokens" if last >= first else "none",
        "Data": ", ".join(stage["data"]),
        "Optimizer": f"{stage['optimizer']}, peak learning rate {stage['lr']}",
    }
    if stage["changes"]:
        facts["Changes"] = "; ".join(stage["changes"])
    if stage.get("lowered_lr"):
        facts["Rollbacks"] = f"{stage['rollbacks']} so far, which lowered the peak rate to {stage['lowered_lr']}"
    ends = [*(begins - 1 for begins, _ in stage["mixtures"][1:]), last]
    for (begins, shares), end in zip(stage["mixtures"], ends, strict=True):
        if max(begins, first) <= min(end, last):
            text = shares_text(list(shares), list(shares.values()))
            facts["Mixture" if begins <= first else f"Mixture from step {begins:,}"] = text
    return f"{title}\n\n{_table('Property', 'Value', facts)}"


def _table(left: str, right: str, rows: Mapping[str, object]) -> str:
    cells = [(left, right), ("---", "---"), *rows.items()]
    return "\n".join("| " + " | ".join(_as_text(str(cell)) for cell in row) + " |" for row in cells)


def _as_text(name: str) -> str:
    """Keep Markdown, HTML and a terminal from obeying a name that came with the data."""
    return re.sub(r"[\\`*~$|\[\]]|\b_|_\b|:(?=//)", r"\\\g<0>", html.escape(printable(" ".join(name.split()))))
