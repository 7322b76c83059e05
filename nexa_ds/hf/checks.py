"""Compare Nexa's reading of a model with stock `transformers`, before training from it and after exporting it."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from nexa_ds.checkpoint.tensors import RangeReader
from nexa_ds.config.nexa_section import Model
from nexa_ds.errors import InputError, NexaError
from nexa_ds.hf.stored import StoredModel
from nexa_ds.model.attention import choose_attention
from nexa_ds.model.build import empty_model, stock_config
from nexa_ds.model.experts import routed_experts
from nexa_ds.model.spec import parameter_shapes
from nexa_ds.telemetry.probes import device_bytes
from nexa_ds.tokenizer.chat import EXCHANGE

TOLERANCE = 1e-4  # of the largest logit, or of 1 if that is smaller
# A near tie between two experts can go either way on one text. A wrong tensor shows on every text.
_PROBES = (
    "The energy E = 0.5 m v² of 12 DNA molecules is conserved.\n\nSo is their momentum.",
    "Theorem 3: every finite integral domain is a field. Proof: count the multiples of x.",
)
_TOLERANCE = 1e-3  # of the largest logit, or of 1 if that is smaller
_LAST_POSITION = 8192


@torch.no_grad()
def check_export(stored: StoredModel, directory: Path, dtype: torch.dtype) -> float:
    """Raise unless the export tokenizes and predicts like the checkpoint. Returns the largest logit difference."""

    def failure(cause: str) -> NexaError:
        return NexaError(f"The export failed its check: {cause}. Nothing was written.")

    tokenizer, probes = AutoTokenizer.from_pretrained(directory), list(map(stored.tokenizer.prompt_ids, _PROBES))
    if tokenizer(list(_PROBES)).input_ids != probes or tokenizer.eos_token_id != stored.tokenizer.end_id:
        raise failure("transformers tokenizes differently")
    if (sample := stored.tokenizer.chat_template.sample()) and sample != tokenizer.apply_chat_template(
        EXCHANGE, tokenize=False
    ):
        raise failure("transformers formats a conversation differently")
    model, report = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    if problems := {kind: sorted(keys)[:3] for kind, keys in report.items() if keys}:
        raise failure(str(problems))
    for ids in probes:
        tokens = torch.tensor([ids[: stored.model.longest_chunk]])
        expected = _training_logits(stored.model, stored.weights, tokens, dtype)
        difference = float((model(tokens).logits - expected).abs().max())
        if difference <= TOLERANCE * max(1.0, float(expected.abs().max())):
            return difference
    raise failure(f"logits differ by {difference:.2g}")


def _training_logits(
    shape: Model, stored: RangeReader, tokens: Tensor, dtype: torch.dtype, positions: Tensor | None = None
) -> Tensor:
    """Compute logits with the training code, loading each weight on demand and rounding it to `dtype`."""
    shapes = parameter_shapes(shape)

    def read(name: str) -> Tensor:
        name = name if name in shapes else "model.embed_tokens.weight"  # a tied head
        return stored.read(name, shapes[name]).to(dtype).float()

    def run_module(name: str, module: Any, forward: Any, x: Tensor) -> Tensor:
        module.weight = torch.nn.Parameter(read(f"{name}.weight"))
        result, module.weight = forward(x), None
        return result

    def run_experts(name: str, hidden: Tensor) -> Tensor:
        weights, chosen = (hidden[0] @ read(f"{name}.router.gate.weight").T).softmax(-1).topk(shape.num_experts_per_tok)
        weights = weights / weights.sum(-1, keepdim=True) if shape.norm_topk_prob else weights
        return routed_experts(hidden[0], chosen, weights, *(read(f"{name}.experts.w{n}") for n in (1, 2, 3)))[None]

    model = empty_model(stock_config(shape, 0), torch.float32, "meta")
    model.config._attn_implementation = "nexa"
    for name, module in model.named_modules():
        if name.endswith(".mlp"):
            module.forward = partial(run_experts, name)
        elif hasattr(module, "weight"):
            module.forward = partial(run_module, name, module, module.forward)
    attend = choose_attention(tokens.device, torch.float32).bind([tokens.shape[1]], tokens.device)
    return model(tokens, position_ids=positions, use_cache=False, attend=attend).logits


@torch.no_grad()
def check_source(source: StoredModel, model: Model, weights: RangeReader) -> str:
    """Raise unless `model` with `weights` predicts what the source does. Returns what to tell the user.

    Both sides round the weights to bf16 and compute in fp32, a module at a time, so no whole fp32 copy exists.
    """
    largest = max(map(math.prod, parameter_shapes(model).values()))
    needed = 2 * source.parameters + 16 * largest
    if needed > device_bytes(torch.device("cpu"), 1) / 2:
        return f"Its logits are not compared with stock transformers', which would take {needed / 2**30:,.0f} GiB."
    stock = _stock_model(source.path)
    unless = ", before your change to RoPE" if model.rope_parameters != source.model.rope_parameters else ""
    model = model.model_copy(update={"rope_parameters": source.model.rope_parameters})
    for text in _PROBES:
        tokens = torch.tensor([source.tokenizer.prompt_ids(text)[: source.model.longest_chunk]])
        # Far apart, since RoPE's scaling changes little between neighbours.
        stride = min(_LAST_POSITION, source.model.max_position_embeddings) // tokens.shape[1]
        positions = stride * torch.arange(tokens.shape[1])[None]
        expected = stock(tokens, attention_mask=torch.ones_like(tokens), position_ids=positions, use_cache=False).logits
        difference = float((_training_logits(model, weights, tokens, torch.bfloat16, positions) - expected).abs().max())
        if difference <= _TOLERANCE * max(1.0, float(expected.abs().max())):
            return f"Its logits are within {difference:.1g} of stock transformers'{unless}."
    raise InputError(
        f"Nexa's logits for {source.path} differ from stock transformers' by {difference:.2g}. Its weights are "
        "damaged, or config.json has a setting that Nexa does not compute. Choose another model."
    )


def _stock_model(folder: Path) -> Any:
    def convert(module: Any, dtype: torch.dtype) -> None:
        for param in module.parameters(recurse=False):
            param.data = param.data.to(dtype)

    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, use_safetensors=True, trust_remote_code=False, experts_implementation="eager"
    )
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, *_: convert(module, torch.float32))
        module.register_forward_hook(lambda module, *_: convert(module, torch.bfloat16))
    return model
