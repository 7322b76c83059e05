"""The model card of an export."""

import html

from nexa_ds.checkpoint.stored import StoredModel
from nexa_ds.model.sizes import model_sizes

CARD_MARK = "Pretrained with Nexa"


def model_card(stored: StoredModel) -> str:
    """Render an export's README.md from the checkpoint's manifest."""
    model, manifest = stored.model, stored.manifest
    nexa, progress, corpus = manifest["config"]["nexa"], manifest["progress"], manifest["corpus"]
    sizes, optimizer = model_sizes(model, model.vocab_size or 0), nexa["optimizer"]
    name, width = optimizer.get("external") or optimizer["name"], nexa.get("reference_width")
    name += " V2 (on Muon)" * (name == "azure_sky" and optimizer.get("base") == "muon")
    scaled = f" at width {width}" if width not in (None, model.hidden_size) else ""
    facts = {
        "Parameters": f"{sizes.total:,}, of which {sizes.active:,} are active for a token",
        "Layers": model.num_hidden_layers,
        "Experts": f"{model.num_experts} a layer, {model.num_experts_per_tok} used",
        "Context": f"{model.max_position_embeddings:,} tokens; trained on chunks of up to {nexa['batch']['seq_len']:,}",
        "Training": f"step {manifest['step']:,} of {nexa['steps']:,}, {progress['tokens']:,} predicted tokens",
        "Optimizer": f"{name}, peak learning rate {optimizer['lr']}{scaled}",
        "Validation loss": "not measured at this step"
        if progress["val_loss"] is None
        else f"{progress['val_loss']:.4f}",
    }
    mixture = {name: f"{share:.1%}" for name, share in zip(corpus["domains"], corpus["shares"], strict=True)}
    experts = {
        str(expert): ", ".join(name for name, own in manifest["experts"].items() if expert in own) or "general"
        for expert in range(model.num_experts)
    }
    return f"""---
library_name: transformers
pipeline_tag: text-generation
tags: [moe, nexa]
---

# Nexa Mixture-of-Experts model

{CARD_MARK}. It is a stock Qwen3-MoE: load it with `AutoModelForCausalLM` and `AutoTokenizer`.
It has had no safety training, and what it writes may be false.

{_table("Property", "Value", facts)}

## Training mixture

{_table("Domain", "Share of tokens", mixture)}

## Experts

Training drew each domain's tokens to these experts, in every layer. At inference the router reads the text alone.

{_table("Expert", "Domain", experts)}
"""


def _table(left: str, right: str, rows: dict[str, object] | dict[str, str]) -> str:
    cells = [(left, right), ("---", "---"), *rows.items()]
    return "\n".join(
        "| " + " | ".join(html.escape(str(cell)).replace("|", "\\|") for cell in row) + " |" for row in cells
    )
