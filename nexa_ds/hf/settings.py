"""Read a Hugging Face model's config.json. The stock class honours its settings, and what cannot train is refused."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nexa_ds.config.nexa_section import Model, Rope
from nexa_ds.errors import InputError
from nexa_ds.model.build import plain_rope, stock_config
from nexa_ds.model.families import FAMILIES, family_of
from nexa_ds.model.router import Router

ADDED = "nexa_added"  # in an export's config.json
_FIXED: dict[str, tuple[Any, ...]] = {  # the only values that Nexa can train
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "quantization_config": (),
    "per_layer_config": ({},),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
_SWIGLU = {"hidden_act": ("silu", "swish")}  # what Nexa's kernels for experts compute
_FIXED_IN_OWN: dict[str, tuple[Any, ...]] = _SWIGLU | {  # and what its own architectures have
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1,),
}
_NOT_OF_THE_MODEL = re.compile(
    r"^(_|nexa_|transformers_)|^(architectures|auto_map|(torch_)?dtype|model_type)$|(path|dir)$"
)
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
_UNSTATED_CONTEXT = 4096
_NOISE = ("dropout", "pdrop", "jitter_noise", "layerdrop")


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        text = (folder / "config.json").read_bytes()
        settings = json.loads(text, parse_constant=lambda name: {"__float__": name})  # as `transformers` writes it
        if not isinstance(settings, dict):
            raise ValueError("it is not an object")
    except ValueError as error:
        raise InputError(f"{folder}/config.json does not parse: {error}. Copy or download it again.") from None
    return settings


def has_stock_settings(folder: Path) -> bool:
    """Whether its config.json is a Hugging Face model's, and not a run's."""
    with suppress(OSError, InputError):
        return "model_type" in read_settings(folder)
    return False


def model_in(folder: Path) -> Model:
    """The model's shape. A dense model has one expert, and of a multimodal one this is the language model.

    An export of added experts gives the parent with those experts, and not the class that carries them.
    """
    try:
        given = read_settings(folder)
        model = _as_model(folder, given)
        if recorded := given.get(ADDED):
            context = {key: getattr(model, key) for key in ("max_position_embeddings", "rope_parameters")}  # if edited
            return Model.model_validate(recorded | context)
    except ValueError as error:
        raise InputError(f"{folder}/config.json cannot be used: {_cause(error)}. Choose another model.") from None
    if family_of(model.architecture).autoep:
        with suppress(ValueError):
            return _in_own_architecture(model)
    return model


def upcyclable(model: Model) -> Model:
    """A dense model in one of Nexa's own architectures, whose one expert can be copied. Raises if none can hold it."""
    try:
        return _in_own_architecture(model)
    except ValueError as error:
        raise InputError(
            f"This model cannot be upcycled, since no stock MoE class that Nexa knows can hold it: {_cause(error)}. "
            "Set nexa.model.num_experts=1 to train it as it is, or start from a Llama, Mistral or Qwen3."
        ) from None


def context_of(config: Any) -> int:
    return next(filter(None, (getattr(config, key, None) for key in _CONTEXT_KEYS)), _UNSTATED_CONTEXT)


def unused_settings(settings: dict[str, Any]) -> list[str]:
    """The model's settings for noise in training. They change no logits, and Nexa applies none."""
    return [key for key, value in settings.items() if key.endswith(_NOISE) and value]


def _cause(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc'])) or 'its shape'}: {first['msg'].removeprefix('Value error, ')}"


def _as_model(folder: Path, given: dict[str, Any]) -> Model:
    whole = _stock_config_in(folder, given)
    config = whole.get_text_config()
    family = family_of(config.model_type)
    _check_values(given, _FIXED)
    if config is not whole:
        config.tie_word_embeddings = whole.tie_word_embeddings
        given = given.get("text_config", {}) | {"tie_word_embeddings": whole.tie_word_embeddings}
    heads = getattr(config, "num_attention_heads", 1)
    shape = {
        "architecture": config.model_type,
        "hf_config": {key: value for key, value in given.items() if not _NOT_OF_THE_MODEL.search(key)},
        "packed": config.model_type in FAMILIES,  # for any other, the check at the start decides
        "num_attention_heads": heads,
        "num_key_value_heads": getattr(config, "num_key_value_heads", None) or heads,
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": _width(config),
        "max_position_embeddings": context_of(config),
        "position_limit": _position_limit(config),
        "rope_parameters": plain_rope(config) or Rope(),
        "tie_word_embeddings": getattr(config, "tie_word_embeddings", False),
    }
    copied = ["hidden_size", "num_hidden_layers", "head_dim", "vocab_size", "rms_norm_eps", "initializer_range"]
    if family.autoep:
        _check_values(config.to_dict(), _SWIGLU)
        shape["num_experts"] = config.num_local_experts
        copied += ["num_experts_per_tok", "moe_intermediate_size"]
        shape["norm_topk_prob"] = Router.of(config).normalise
    if hasattr(type(config), "sliding_window"):  # any other class ignores the key
        copied.append("sliding_window")
    return Model.model_validate(shape | {key: value for key in copied if (value := getattr(config, key, None))})


def _stock_config_in(folder: Path, given: dict[str, Any]) -> Any:
    """Have `transformers` fill in the family's defaults, and turn version 4's spelling into 5's."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    kind = str(given.get("model_type"))
    if (given.get("auto_map") or {}).get("AutoModelForCausalLM", "").rpartition("--")[2] not in (
        "",
        family_of(kind).own_code,
    ):
        raise ValueError("auto_map names the model's own code, which Nexa never runs")
    if kind not in CONFIG_MAPPING:
        raise ValueError(f"model_type is {kind!r}, which this version of transformers does not know")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise several unrelated classes
        raise ValueError(f"transformers refuses it ({' '.join(str(error).split()):.300})") from None
    if type(config.get_text_config()) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"model_type is {kind!r}, which is not a causal language model")
    return config


def _width(config: Any) -> int:
    width = getattr(config, "intermediate_size", None)
    return width if isinstance(width, int) else 4 * config.hidden_size


def _position_limit(config: Any) -> int | None:
    """Learned positions end. Past a length, `longrope` and `dynamic` take their angles from the batch's longest row."""
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        return context_of(config) if any(hasattr(config, key) for key in _CONTEXT_KEYS) else None
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return context_of(config) if rope.get("rope_type") == "dynamic" else None


def _in_own_architecture(model: Model) -> Model:
    family, config = family_of(model.architecture), stock_config(model)
    if not family.upcycles_to:
        raise ValueError(f"it is a {family.title}")
    _check_values(config.to_dict(), _FIXED_IN_OWN)
    if not plain_rope(config):
        raise ValueError(f"rope_scaling (rope_parameters) is {config.rope_parameters!r:.120}")
    if "sliding_attention" in (kinds := getattr(config, "layer_types", None) or ()) and len(set(kinds)) > 1:
        raise ValueError("layer_types mixes sliding and full layers")
    window = None if "full_attention" in kinds else model.sliding_window
    changes = {"architecture": family.upcycles_to, "hf_config": None, "sliding_window": window}
    return Model.model_validate(model.model_dump() | changes)


def _check_values(settings: dict[str, Any], allowed: dict[str, tuple[Any, ...]]) -> None:
    for key, values in allowed.items():
        if (value := settings.get(key)) is not None and value not in values:
            raise ValueError(f"{key} is {value!r:.60}")
