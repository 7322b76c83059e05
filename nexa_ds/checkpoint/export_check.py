"""Compare an export, as stock `transformers` loads it, with the checkpoint, as training computes it."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from nexa_ds.checkpoint.stored import StoredModel
from nexa_ds.errors import NexaError
from nexa_ds.model.attention import choose_attention
from nexa_ds.model.build import empty_model, stock_config
from nexa_ds.model.experts import routed_experts

TOLERANCE = 1e-4  # of the largest logit, or of 1 if that is smaller
_PROBE = (
    "The energy E = 0.5 m v² of 12 DNA molecules is conserved.\n\nTheorem 3: every finite integral domain is a field."
)


@torch.no_grad()
def check_export(stored: StoredModel, directory: Path, dtype: torch.dtype) -> float:
    tokenizer = AutoTokenizer.from_pretrained(directory)
    ids = stored.tokenizer.encode(_PROBE)
    if tokenizer(_PROBE).input_ids != ids or tokenizer.eos_token_id != stored.tokenizer.end_id:
        raise NexaError("The export failed its check: transformers tokenizes differently. Nothing was written.")
    tokens = torch.tensor([ids[: stored.model.max_position_embeddings]])
    expected = _training_logits(stored, tokens, dtype)
    model, report = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    if problems := {kind: sorted(keys)[:3] for kind, keys in report.items() if keys}:
        raise NexaError(f"The export failed its check: {problems}. Nothing was written.")
    difference = float((model(tokens).logits - expected).abs().max())
    if not difference <= TOLERANCE * max(1.0, float(expected.abs().max())):
        raise NexaError(f"The export failed its check: logits differ by {difference:.2g}. Nothing was written.")
    return difference


def _training_logits(stored: StoredModel, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """Reads each weight under its training name as it is needed, rounded as in the export."""

    def read(name: str) -> Tensor:
        name = name if name in stored.manifest["shapes"] else "model.embed_tokens.weight"  # a tied head
        return stored.weights.read(name, stored.manifest["shapes"][name]).to(dtype).float()

    def run_module(name: str, module: Any, forward: Any, x: Tensor) -> Tensor:
        module.weight = torch.nn.Parameter(read(f"{name}.weight"))
        result, module.weight = forward(x), None
        return result

    def run_experts(name: str, hidden: Tensor) -> Tensor:
        weights, chosen = (
            (hidden[0] @ read(f"{name}.router.gate.weight").T).softmax(-1).topk(stored.model.num_experts_per_tok)
        )
        weights = weights / weights.sum(-1, keepdim=True) if stored.model.norm_topk_prob else weights
        return routed_experts(hidden[0], chosen, weights, *(read(f"{name}.experts.w{n}") for n in (1, 2, 3)))[None]

    model = empty_model(stock_config(stored.model, stored.tokenizer.end_id), torch.float32, "meta")
    model.config._attn_implementation = "nexa"
    for name, module in model.named_modules():
        if name.endswith(".mlp"):
            module.forward = partial(run_experts, name)
        elif hasattr(module, "weight"):
            module.forward = partial(run_module, name, module, module.forward)
    attend = choose_attention(tokens.device, torch.float32).bind([tokens.shape[1]], tokens.device)
    return model(tokens, use_cache=False, attend=attend).logits
