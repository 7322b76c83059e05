"""Read a Hugging Face model's config.json. Each setting that changes the result is honoured, or refused by name."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nexa_ds.config.nexa_section import Model, Rope
from nexa_ds.errors import InputError
from nexa_ds.model.spec import ARCHITECTURES

_SUPPORTED = "Nexa reads Llama, SmolLM2, Mistral, Mixtral, Qwen3 and Qwen3-MoE"
_FIXED: dict[str, tuple[Any, ...]] = {  # the values that Nexa's step computes
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "use_sliding_window": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "per_layer_config": ({},),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
_FIXED_IN_ROPE = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_TRAINING_NOISE = ("attention_dropout", "router_jitter_noise")


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        if not isinstance(settings, dict):
            raise ValueError("it is not an object")
    except ValueError as error:
        raise InputError(f"{folder}/config.json does not parse: {error}. Copy or download it again.") from None
    return settings


def is_dense(settings: dict[str, Any]) -> bool:
    return settings.get("model_type") not in ARCHITECTURES


def model_in(folder: Path) -> Model:
    """The model's shape. A dense model is one with a single expert."""
    try:
        return _as_model(read_settings(folder))
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc'])) or 'its shape'}: {first['msg'].removeprefix('Value error, ')}"
    except ValueError as error:
        problem = str(error)
    raise InputError(f"{folder}/config.json cannot be used: {problem}. Choose another model.")


def _as_model(given: dict[str, Any]) -> Model:
    kind = given.get("model_type")
    architecture = next((name for name, spec in ARCHITECTURES.items() if kind in spec.families), None)
    if architecture is None:
        raise ValueError(f"model_type is {kind!r}, and {_SUPPORTED}")
    if "AutoModelForCausalLM" in (given.get("auto_map") or ()):
        raise ValueError("auto_map names the model's own code, which Nexa never runs")
    for key, values in _FIXED.items():
        if given.get(key) is not None and given[key] not in values:
            raise ValueError(f"{key} is {given[key]!r:.60}, which Nexa does not compute")
    if kinds := set(given.get("layer_types") or ()) - {"full_attention"}:
        raise ValueError(f"layer_types holds {min(kinds)}, which Nexa does not compute")
    settings = _with_defaults(given)
    shape = {key: settings[key] for key in Model.model_fields if settings.get(key) is not None}
    shape |= {"architecture": architecture, "rope_parameters": _rope(settings)}
    if kind not in ("mistral", "mixtral") or (kind == "mistral" and "layer_types" in given):  # stock ignores it there
        shape.pop("sliding_window", None)
    if kind != "qwen3_moe":
        shape |= {"moe_intermediate_size": settings["intermediate_size"], "norm_topk_prob": True}
    if is_dense(given):
        return Model.model_validate(shape | {"num_experts": 1, "num_experts_per_tok": 1})
    return Model.model_validate(shape | {"num_experts": settings.get("num_local_experts") or settings["num_experts"]})


def _with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Have `transformers` fill in the family's defaults, and turn version 4's spelling into 5's."""
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[given["model_type"]].from_dict(dict(given)).to_dict()
    except Exception as error:  # its validators raise several unrelated classes
        raise ValueError(f"transformers refuses it ({' '.join(str(error).split()):.300})") from None


def _rope(settings: dict[str, Any]) -> dict[str, Any]:
    rope = {key: value for key, value in settings["rope_parameters"].items() if value is not None and key != "type"}
    if rope["rope_type"] not in ("default", "linear", "yarn", "llama3"):
        raise ValueError(f"rope_scaling (rope_parameters) is of type {rope['rope_type']}, which Nexa does not compute")
    if (original := rope.get(key := "original_max_position_embeddings")) and settings.get(key, original) != original:
        raise ValueError(f"{key} is {settings[key]}, but {original} in rope_scaling (rope_parameters)")
    for key in sorted(rope.keys() - Rope.model_fields.keys()):
        if (value := rope.pop(key)) != _FIXED_IN_ROPE.get(key):
            raise ValueError(f"rope_scaling (rope_parameters) has {key} {value!r}, which Nexa does not compute")
    return {key: rope[key] for key in ("rope_type", "rope_theta")} if rope["rope_type"] == "default" else rope


def unused_settings(folder: Path) -> list[str]:
    """The source's settings for noise in training. They change no logits, and Nexa applies none."""
    settings = read_settings(folder)
    return [key for key in _TRAINING_NOISE if settings.get(key)]
