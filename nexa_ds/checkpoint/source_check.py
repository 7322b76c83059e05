"""Before training from an open model, compare Nexa's reading of it with that of stock `transformers`."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from nexa_ds.checkpoint.export_check import _PROBES, _training_logits
from nexa_ds.checkpoint.stored import StoredModel
from nexa_ds.checkpoint.tensors import RangeReader
from nexa_ds.config.nexa_section import Model
from nexa_ds.errors import InputError
from nexa_ds.model.architectures import _parameter_shapes
from nexa_ds.telemetry.probes import device_bytes

_TOLERANCE = 1e-3  # of the largest logit, or of 1 if that is smaller
_LAST_POSITION = 8192


@torch.no_grad()
def _check_source(source: StoredModel, model: Model, weights: RangeReader) -> str:
    """Raise unless `model` with `weights` predicts what the source does. Returns what to tell the user.

    Both sides round the weights to bf16 and compute in fp32, a module at a time, so no whole fp32 copy exists.
    """
    largest = max(map(math.prod, _parameter_shapes(model).values()))
    needed = 2 * source.parameters + 16 * largest
    if needed > device_bytes(torch.device("cpu"), 1) / 2:
        return f"Its logits are not compared with stock transformers', which would take {needed / 2**30:,.0f} GiB."
    stock = _stock_model(source.path)
    unless = ", before your change to RoPE" * (model.rope_parameters != source.model.rope_parameters)
    model = model.model_copy(update={"rope_parameters": source.model.rope_parameters})
    for text in _PROBES:
        tokens = torch.tensor([source.tokenizer._prompt_ids(text)[: source.model._longest_chunk]])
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
