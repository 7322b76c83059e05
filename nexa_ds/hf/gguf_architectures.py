"""What llama.cpp computes for each of its architectures. A model that asks for anything else is refused."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gguf import Keys

from nexa_ds.config.nexa_section import Model
from nexa_ds.errors import InputError
from nexa_ds.model.families import family_of


class Architecture(NamedTuple):
    """How llama.cpp runs an architecture. Settings have their names in the config of `transformers`."""

    fixed: Callable[[Any], dict[str, Any]] = lambda config: {}  # the settings that it cannot change, with its values
    keys: Mapping[str, str] = {}  # the setting for each key that it reads beyond the usual ones
    rope_factors: tuple[str, ...] = ()  # the tensors that slow each frequency, which can express any scaling
    pairs_neighbours: bool = False  # in RoPE, where `transformers` pairs a head's two halves
    slides: bool = False  # in all layers but every nth
    norm_offset: float = 0  # what the stock class adds to a norm's weights, and llama.cpp does not
    ties_head: bool = True


_NO_BIAS = {"attention_bias": False}


def _square_attention(config: Any) -> dict[str, Any]:
    return {"head_dim": config.hidden_size // config.num_attention_heads}


def _smollm3(config: Any) -> dict[str, Any]:
    with_rope = [int(layer % 4 != 3) for layer in range(config.num_hidden_layers)]
    return _NO_BIAS | {"mlp_bias": False, "no_rope_layers": with_rope}


def _gemma3(config: Any) -> dict[str, Any]:
    is_27b = config.num_hidden_layers == 62  # which is how llama.cpp tells
    return _NO_BIAS | {
        "query_pre_attn_scalar": config.hidden_size // config.num_attention_heads if is_27b else config.head_dim,
        "hidden_activation": "gelu_pytorch_tanh",
        "use_bidirectional_attention": False,
    }


def _qwen3_moe(config: Any) -> dict[str, Any]:
    routing = {"norm_topk_prob": True} if config.num_local_experts > 1 else {}
    return _NO_BIAS | routing | {"mlp_only_layers": [], "decoder_sparse_step": 1}


def _olmoe(config: Any) -> dict[str, Any]:
    attention = _NO_BIAS | _square_attention(config) | {"num_key_value_heads": config.num_attention_heads}
    return attention | {"clip_qkv": None, "norm_topk_prob": False}


_LLAMA = Architecture(rope_factors=("rope_freqs",), pairs_neighbours=True)
_GRANITE = _LLAMA._replace(
    keys={
        Keys.Attention.SCALE: "attention_multiplier",
        Keys.LLM.EMBEDDING_SCALE: "embedding_multiplier",
        Keys.LLM.RESIDUAL_SCALE: "residual_multiplier",
        Keys.LLM.LOGIT_SCALE: "logits_scaling",
    }
)
_ARCHITECTURES = {
    "llama": _LLAMA,
    "smollm3": Architecture(_smollm3, pairs_neighbours=True),
    "qwen2": Architecture(),
    "qwen3": Architecture(lambda config: _NO_BIAS),
    "qwen3moe": Architecture(_qwen3_moe),
    "gemma3": Architecture(
        _gemma3, {Keys.LLM.FINAL_LOGIT_SOFTCAPPING: "final_logit_softcapping"}, slides=True, norm_offset=1
    ),
    "phi3": Architecture(_square_attention, rope_factors=("rope_factors_short", "rope_factors_long")),
    "olmo2": Architecture(lambda config: _NO_BIAS | _square_attention(config), slides=True),
    "olmoe": Architecture(_olmoe, ties_head=False),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "glm4moe": Architecture(
        lambda config: {"n_shared_experts": max(config.n_shared_experts, 1)},
        {Keys.LLM.EXPERT_WEIGHTS_SCALE: "routed_scaling_factor"},
    ),
}


def architecture_of(model: Model, config: Any) -> Architecture:
    """Raises if llama.cpp would compute something other than the stock class does with `config`."""
    family = family_of(model.architecture)
    if not family.gguf:
        raise InputError(f"GGUF is for the families that Nexa has tested, and this is {family.title}. Use --format hf.")
    architecture = _ARCHITECTURES[family.gguf]
    fixed = architecture.fixed(config)
    if "hidden_activation" not in fixed and config.hidden_act not in ("silu", "swish"):
        raise refusal(model, "hidden_act", config.hidden_act, "silu")
    for setting, theirs in fixed.items():
        if ((own := getattr(config, setting, theirs)) or None) != (theirs or None):
            raise refusal(model, setting, own, theirs)
    return architecture


def refusal(model: Model, setting: str, own: Any, theirs: Any) -> InputError:
    return InputError(
        f"llama.cpp would compute something else: {setting} is {own!s:.200}, and for "
        f"{family_of(model.architecture).title} it has only {theirs!s:.200}. Nothing was written. Use --format hf."
    )
