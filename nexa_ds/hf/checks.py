"""Compare Nexa's reading of a model with stock `transformers`, before training from it and after exporting it."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from nexa_ds.batching.packing import MicroBatch
from nexa_ds.checkpoint.tensors import RangeReader
from nexa_ds.config.nexa_section import Model
from nexa_ds.engine.moe import adapt_layers
from nexa_ds.errors import InputError, NexaError
from nexa_ds.hf.stored import StoredModel
from nexa_ds.model.attention import attention_named
from nexa_ds.model.build import decoder_layers, empty_model, training_model
from nexa_ds.model.families import is_tested
from nexa_ds.model.loss import Head
from nexa_ds.model.objective import Objective
from nexa_ds.model.spec import parameter_shapes
from nexa_ds.telemetry.probes import device_bytes
from nexa_ds.tokenizer.chat import EXCHANGE

_EXPORT_ERROR = 1e-4  # of the largest logit, or of 1 if that is smaller
# A near tie between two experts can go either way on one text. A wrong tensor shows on every text.
_PROBES = (
    "The energy E = 0.5 m v² of 12 DNA molecules is conserved.\n\nSo is their momentum.",
    "Theorem 3: every finite integral domain is a field. Proof: count the multiples of x.",
)
_SOURCE_ERROR = 1e-3  # of the largest logit, or of 1 if that is smaller
_LAST_POSITION = 8192
_WINDOW = 8  # in place of a source's own, which no probe would outgrow
_PACKABLE_LAYERS = {"full_attention", "sliding_attention"}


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
    model, report = AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if problems := {kind: sorted(keys)[:3] for kind, keys in report.items() if keys}:
        raise failure(str(problems))
    for ids in probes:
        tokens = torch.tensor(ids[: stored.model.longest_chunk])
        expected = _training_logits(stored.model, stored.weights, [tokens], dtype)
        difference = float((model(tokens[None], use_cache=False).logits[0] - expected).abs().max())
        if difference <= _EXPORT_ERROR * max(1.0, float(expected.abs().max())):
            return difference
    raise failure(f"logits differ by {difference:.2g}")


@torch.no_grad()
def check_source(source: StoredModel, model: Model, weights: RangeReader) -> tuple[bool, str]:
    """Raise unless `model` with `weights` predicts what the source does, for a document packed after another.

    Returns whether its documents may be packed, and what to tell the user. Both sides round the weights to bf16 and
    compute in fp32, a layer at a time, so no whole fp32 copy exists.
    """
    if is_tested(model) and (needed := check_bytes(source.model)) > device_bytes(torch.device("cpu"), 1) / 2:
        return (
            True,
            f"Its logits are not compared with stock transformers', which would take {needed / 2**30:,.0f} GiB.",
        )
    stock = _stock_model(source.path)
    unless = ", before your change to RoPE" if model.rope_parameters != source.model.rope_parameters else ""
    model = model.model_copy(update={"rope_parameters": source.model.rope_parameters})
    probes = [torch.tensor(source.tokenizer.prompt_ids(text)[: source.model.longest_chunk]) for text in _PROBES]
    ways = [True] if is_tested(model) else [True, False]
    if not set(getattr(stock.config.get_text_config(), "layer_types", None) or ()) <= _PACKABLE_LAYERS:
        ways = [False]
    for packed in ways:
        for documents in (probes, probes[::-1]):
            try:
                difference, allowed = _difference(
                    stock, model.model_copy(update={"packed": packed}), weights, documents
                )
            except Exception as error:  # a class that Nexa has not tested may raise anything
                if is_tested(model):
                    raise
                problem = f"cannot be computed ({type(error).__name__}: {' '.join(str(error).split()):.120})"
                break
            if difference <= allowed:
                return packed, f"Its logits are within {difference:.1g} of stock transformers'{unless}."
            problem = f"differ from stock transformers' by {difference:.2g}"
    raise InputError(
        f"Nexa's logits for {source.path} {problem}. Its weights are damaged, or {model.architecture} has a part that "
        "Nexa does not compute. Choose another model."
    )


def check_bytes(model: Model) -> int:
    """The host memory that `check_source` takes."""
    sizes = list(map(math.prod, parameter_shapes(model).values()))
    return 2 * sum(sizes) + 16 * max(sizes)


def _difference(stock: Any, model: Model, weights: RangeReader, documents: list[Tensor]) -> tuple[float, float]:
    """How far the last document's logits are from stock's, and how far they may be."""
    tokens, stride = documents[-1][None], 1
    given = {"attention_mask": torch.ones_like(tokens)}
    if is_tested(model):  # far apart, since RoPE's scaling changes little between neighbours
        stride = min(_LAST_POSITION, model.longest_chunk) // max(map(len, documents))
        given["position_ids"] = stride * torch.arange(tokens.shape[1])[None]
    expected = stock(tokens, **given, use_cache=False).logits[0]
    ours = _training_logits(_with_short_window(model), weights, documents, torch.bfloat16, stride)
    return float((ours - expected).abs().max()), _SOURCE_ERROR * max(1.0, float(expected.abs().max()))


def _with_short_window(model: Model) -> Model:
    window = {"sliding_window": _WINDOW} if model.sliding_window else {}
    return model.model_copy(update=window | {"hf_config": model.hf_config and model.hf_config | window})


def _training_logits(
    shape: Model, stored: RangeReader, documents: list[Tensor], dtype: torch.dtype, stride: int = 1
) -> Tensor:
    """The last document's logits, by the training code, with the weights rounded to `dtype`."""
    model, shapes = training_model(shape, torch.float32), parameter_shapes(shape)
    names = {param: name for name, param in model.named_parameters()}
    for name, buffer in model.named_buffers():
        if name in shapes:
            buffer.copy_(stored.read(name, shapes[name]))
    _one_layer_at_a_time(
        model, lambda param: stored.read(names[param], shapes[names[param]]).to(dtype).float(), lambda _: torch.empty(0)
    )
    objective = Objective(model, attention_named("sdpa").bind if shape.packed else None, torch.ones(1, 1))
    adapt_layers(objective, recompute=False)
    tokens, lengths = torch.cat(documents), tuple(map(len, documents))
    positions = stride * torch.cat([torch.arange(length) for length in lengths])
    hidden = objective.hidden_states(MicroBatch(tokens, tokens, positions, tokens, lengths))
    return Head.of(model.config).logits(objective.parts.head, hidden[-lengths[-1] :])


def _stock_model(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if hasattr(type(text := config.get_text_config()), "sliding_window") and text.sliding_window:
        text.sliding_window = _WINDOW
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.bfloat16, use_safetensors=True, trust_remote_code=False, **plain
    )
    for name, exact in empty_model(model.config, torch.float32, "meta").named_buffers():
        if name not in model.state_dict():  # such as Gemma's embedding scale, which bf16 has rounded
            model.get_buffer(name).data = exact
    _one_layer_at_a_time(model, lambda param: param.data.bfloat16().float(), lambda param: param.data.bfloat16())
    return model


def _one_layer_at_a_time(model: Any, load: Callable[[Tensor], Tensor], put_away: Callable[[Tensor], Tensor]) -> None:
    """Give each layer its weights only while it runs. Those outside the layers are loaded now."""

    def replace(params: Iterable[Tensor], make: Callable[[Tensor], Tensor], *_: Any) -> None:
        for param in params:
            param.data = make(param)

    outside = set(model.parameters())
    for layer in decoder_layers(model):
        outside -= set(own := list(layer.parameters()))
        layer.register_forward_pre_hook(partial(replace, own, load))
        layer.register_forward_hook(partial(replace, own, put_away))
    replace(outside, load)
