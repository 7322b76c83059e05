"""The stock class that carries a frozen parent and its added experts, and where each tensor lies in it.

The parent's MLP is the shared expert. Half of the experts are zeros, and take the text of no domain. One
expert that is always on is a wider MLP of the parent's own class.
Whatever is narrower or missing is padded with zeros, which changes no output.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nexa_ds.checkpoint.tensors import RangeReader
from nexa_ds.config.nexa_section import Added, Model
from nexa_ds.errors import InputError
from nexa_ds.model.added import tie_breakers
from nexa_ds.model.build import stock_config
from nexa_ds.model.families import family_of
from nexa_ds.model.spec import parameter_shapes

_GLM, _GRANITE = "glm4_moe", "granitemoeshared"
_COMMON = "vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads hidden_act rms_norm_eps"
_COMMON += " max_position_embeddings tie_word_embeddings bos_token_id eos_token_id pad_token_id"
_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling")


def parent_of(model: Model) -> Model:
    """The dense model, without the experts that are added to it."""
    return model.model_copy(update={"added": None, "moe_intermediate_size": stock_config(model).intermediate_size})


def carrier_of(model: Model) -> Model:
    """The stock model that computes what `model` does. Raises, with the alternatives, if there is none."""
    added, config = model.added or Added(), stock_config(model)
    width = max((expert.width for expert in added.experts), default=model.moe_intermediate_size)
    if getattr(config, "mlp_bias", False):
        raise InputError(
            "No stock class has experts beside an MLP with biases. For full training, pass --config upcycle."
        )
    if not added.routed:
        wider = {"intermediate_size": config.intermediate_size + width}
        return parent_of(model.model_copy(update={"hf_config": (model.hf_config or {}) | wider}))
    kind, count = _routing_class(model, config), 2 * len(added.experts)
    rope = {"partial_rotary_factor": 1.0} | config.rope_parameters if kind == _GLM else config.rope_parameters
    settings = {key: getattr(config, key) for key in _COMMON.split()}
    settings |= {"head_dim": model.head_size, "rope_parameters": rope, "num_experts_per_tok": 2}
    if kind == _GLM:
        settings |= {
            "intermediate_size": config.intermediate_size,
            "moe_intermediate_size": width,
            "n_routed_experts": count,
            "n_shared_experts": -(-config.intermediate_size // width),
            "partial_rotary_factor": rope["partial_rotary_factor"],
            "attention_bias": model.architecture == "qwen2",
            "use_qk_norm": model.architecture == "qwen3",
            "first_k_dense_replace": 0,
            "num_nextn_predict_layers": 0,
        }
        if added.takes_one_domain:
            settings |= {"n_group": len(added.experts), "topk_group": 1}
    else:
        settings |= {key: getattr(config, key, 1.0) for key in _MULTIPLIERS} | {
            "intermediate_size": width,
            "shared_intermediate_size": config.intermediate_size,
            "num_local_experts": count,
            "attention_bias": config.attention_bias,
            "attention_multiplier": getattr(config, "attention_multiplier", model.head_size**-0.5),
        }
    shape = {"architecture": kind, "hf_config": settings, "moe_intermediate_size": width, "sliding_window": None}
    routing = {"num_experts": count, "num_experts_per_tok": 2} if kind == _GLM else {}
    return model.model_copy(update=shape | routing | {"added": None})


def weighing_of(model: Model) -> str:
    """How the carrier weighs a token's two experts."""
    return "softmax" if carrier_of(model).architecture == _GRANITE else "sigmoid"


def _routing_class(model: Model, config: Any) -> str:
    family, has_biases = family_of(model.architecture), getattr(config, "attention_bias", False)
    layers = getattr(config, "layer_types", None) or ["sliding_attention"]
    is_sliding = "sliding_attention" in layers and (model.sliding_window or model.longest_chunk) < model.longest_chunk
    # llama.cpp's GLM ignores Llama 3's RoPE, and GLM has no bias on attention's output.
    if model.architecture == "llama" and (has_biases or model.rope_parameters.rope_type == "llama3"):
        return _GRANITE
    if family.routed_as and not is_sliding and not (has_biases and family.routed_as == _GLM):
        return family.routed_as
    what = family.title + (" with a sliding window" if family.routed_as and is_sliding else "")
    raise InputError(
        f"No stock class can route between experts that are added to this {what}, so the result could not be "
        "exported. Choose one of the two that can:\n"
        "  --set nexa.model.added.routed=false   one expert that is always on, beside the frozen parent\n"
        "  --config upcycle                      full training"
    )


class _ByLayer(RangeReader):
    """Weights that `convert` makes from those of another model, a layer at a time. All others keep their names."""

    def __init__(self, model: Model, source: RangeReader, convert: Callable[..., dict[str, Tensor]]) -> None:
        self._model, self._source, self._convert = model, source, convert
        self._layer: dict[str, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _ByLayer, (self._model, self._source, self._convert)

    def read_into(self, name: str, start: int, out: Tensor) -> None:
        if not (layer := re.match(r"model\.layers\.\d+\.", name)):
            self._source.read_into(name, start, out)
            return
        if name not in self._layer:
            self._layer = {
                layer[0] + own: one for own, one in self._convert(self._model, self._source, layer[0]).items()
            }
        out.copy_(self._layer[name].flatten()[start : start + len(out)])

    @property
    def paths(self) -> set[Path]:
        return self._source.paths

    def close(self) -> None:
        self._layer = {}
        self._source.close()


def carried(model: Model, weights: RangeReader) -> RangeReader:
    """The weights of `model`, as those of its carrier."""
    return _ByLayer(model, weights, _into_carrier)


def taken_apart(model: Model, weights: RangeReader) -> RangeReader:
    """The weights of the carrier of `model`, as its own."""
    return _ByLayer(model, weights, _out_of_carrier)


def _into_carrier(model: Model, weights: RangeReader, layer: str) -> dict[str, Tensor]:
    tensors = {name: torch.zeros(shape) for name, shape in _shapes(carrier_of(model), layer).items()}
    places = _places(model, tensors)
    for name, shape in _shapes(model, layer).items():
        parts = weights.read(layer + name, shape).split([len(place) for place in places[name]])
        for place, part in zip(places[name], parts, strict=True):
            place.copy_(part)
    if (bias := tensors.get("mlp.router.e_score_correction_bias")) is not None:
        bias.copy_(tie_breakers(len(bias)))
    return tensors


def _out_of_carrier(model: Model, weights: RangeReader, layer: str) -> dict[str, Tensor]:
    tensors = {name: weights.read(layer + name, shape) for name, shape in _shapes(carrier_of(model), layer).items()}
    places = _places(model, tensors)
    return {name: torch.cat(places[name]) for name in _shapes(model, layer)}


def _shapes(model: Model, layer: str) -> dict[str, list[int]]:
    return {
        name.removeprefix(layer): shape for name, shape in parameter_shapes(model).items() if name.startswith(layer)
    }


def _places(model: Model, carrier: dict[str, Tensor]) -> dict[str, list[Tensor]]:
    """For each tensor in a layer of `model`, the views of the `carrier`'s that hold its rows, in order."""
    size, added = parent_of(model).moe_intermediate_size, model.added or Added()
    if "mlp.experts.w1" in carrier:  # GLM
        gate, up, down = (carrier[f"mlp.shared_experts.{name}_proj.weight"] for name in ("gate", "up", "down"))
        *stacked, router = (
            carrier[f"mlp.{name}"] for name in ("experts.w1", "experts.w3", "experts.w2", "router.gate.weight")
        )
        experts = _with_their_rows(stacked, router, added.takes_one_domain)
    elif "shared_mlp.input_linear.weight" in carrier:  # Granite
        (gate, up), down = (
            carrier["shared_mlp.input_linear.weight"].chunk(2),
            carrier["shared_mlp.output_linear.weight"],
        )
        gate_up, downs, router = (
            carrier[f"block_sparse_moe.{name}"]
            for name in ("experts.gate_up_proj", "experts.down_proj", "router.weight")
        )
        experts = _with_their_rows([*gate_up.chunk(2, 1), downs], router, in_pairs=False)
    else:
        fused, down = carrier.get("mlp.gate_up_proj.weight"), carrier["mlp.down_proj.weight"]
        gate, up = (carrier["mlp.gate_proj.weight"], carrier["mlp.up_proj.weight"]) if fused is None else fused.chunk(2)
        experts = [(gate[size:], up[size:], down[:, size:], torch.zeros(0))]
    places = {
        "self_attn.qkv_proj.weight": [carrier.get(f"self_attn.{name}_proj.weight", gate) for name in "qkv"],  # Phi's
        **{name: [tensor] for name, tensor in carrier.items()},
        "mlp.gate_proj.weight": [gate[:size]],
        "mlp.up_proj.weight": [up[:size]],
        "mlp.gate_up_proj.weight": [gate[:size], up[:size]],
        "mlp.down_proj.weight": [down[:, :size]],
    }
    widths = [expert.width for expert in added.experts]
    for index, (width, (gate, up, down, router)) in enumerate(zip(widths, experts, strict=True)):
        own = {"gate": gate[:width], "up": up[:width], "down": down[:, :width], "router": router}
        places |= {f"mlp.added.{index}.{name}": [view] for name, view in own.items()}
    return places


def _with_their_rows(matrices: list[Tensor], router: Tensor, in_pairs: bool) -> list[tuple[Tensor, ...]]:
    """Each domain's gate, up and down matrices, and its two rows of the router as [2, hidden].

    The experts of zeros come first or, `in_pairs`, each before its domain's.
    """
    if in_pairs:
        return list(zip(*(one[1::2] for one in matrices), router.split(2), strict=True))
    rows = router.unflatten(0, (2, -1)).unbind(1)
    return list(zip(*(one[len(rows) :] for one in matrices), rows, strict=True))
