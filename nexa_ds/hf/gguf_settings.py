"""Describe a model's shape, windows and RoPE in the keys of a GGUF file."""

import math
from typing import Any

import torch
from gguf import GGUFWriter, RopeScalingType

from nexa_ds.config.nexa_section import Model
from nexa_ds.hf.gguf_architectures import Architecture, refusal
from nexa_ds.hf.gguf_tensors import Tensor
from nexa_ds.model.build import empty_model

_SLIDING, _FULL = "sliding_attention", "full_attention"


def write_shape(
    writer: GGUFWriter, model: Model, config: Any, architecture: Architecture, tensors: list[Tensor]
) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(model.hidden_size)
    writer.add_block_count(model.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(model.num_attention_heads)
    writer.add_head_count_kv(model.num_key_value_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for key, setting in architecture.keys.items():
        if (value := getattr(config, setting)) == 0:  # which llama.cpp takes for unset
            raise refusal(model, setting, value, "other values")
        if value is not None:
            writer.add_float32(key.format(arch=writer.arch), value)
    shapes = {tensor.name.split(".")[-2]: tensor.shape for tensor in tensors}
    if experts := shapes.get("ffn_down_exps"):
        writer.add_expert_count(experts[0])
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(experts[-1])
    if shared := shapes.get("ffn_down_shexp"):
        writer.add_expert_shared_feed_forward_length(shared[-1])
    if "exp_probs_b" in shapes:
        _write_sigmoid_router(writer, config)


def _write_sigmoid_router(writer: GGUFWriter, config: Any) -> None:
    writer.add_leading_dense_block_count(config.first_k_dense_replace)
    writer.add_expert_shared_count(config.n_shared_experts)
    writer.add_expert_weights_norm(config.norm_topk_prob)
    if config.topk_group < config.n_group:
        writer.add_expert_group_count(config.n_group)
        writer.add_expert_group_used_count(config.topk_group)


def write_context(writer: GGUFWriter, model: Model, config: Any, architecture: Architecture) -> str:
    """Add the context length and the sliding layers. Returns a notice if the context is cut, or else ""."""
    context, cause, layers = model.longest_chunk, "This model's RoPE changes for longer texts", model.num_hidden_layers
    kinds = config.layer_types if hasattr(type(config), "layer_types") else [_SLIDING] * layers
    if (window := model.sliding_window) and _SLIDING in kinds:
        if architecture.slides:
            period = [*kinds, _FULL].index(_FULL) + 1
            if kinds != [_SLIDING if (layer + 1) % period else _FULL for layer in range(layers)]:
                raise refusal(model, "layer_types", kinds, "sliding layers with a full one at a fixed interval")
            writer.add_sliding_window(window)
            writer.add_sliding_window_pattern(period)
        elif window < context:
            context, cause = window, "llama.cpp ignores this family's sliding_window"
    writer.add_context_length(context)
    return f"{cause}, so the file's context is {context:,} tokens." if context < model.max_position_embeddings else ""


def write_rope(writer: GGUFWriter, model: Model, config: Any, architecture: Architecture) -> list[Tensor]:
    """Add RoPE's keys. Returns the tensors of a scaling that has no keys."""
    rotary = empty_model(config, torch.float32, "meta").model.rotary_emb
    rope, size = config.rope_parameters.get(_FULL, config.rope_parameters), 2 * len(next(rotary.buffers()))
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if sliding := config.rope_parameters.get(_SLIDING):
        theta = (rope if writer.arch == "olmo2" else sliding)["rope_theta"]
        if (sliding["rope_type"], sliding["rope_theta"]) != ("default", theta):
            raise refusal(model, f"rope_parameters.{_SLIDING}", sliding, f"the default type, with rope_theta {theta}")
        writer.add_rope_freq_base_swa(theta)
    if rope["rope_type"] in ("default", "dynamic"):  # within the context, they are the same
        return []
    if rope["rope_type"] == "linear" or _is_usual_yarn(rope):
        writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", model.longest_chunk))
        return []
    if not architecture.rope_factors:
        raise refusal(model, "rope_parameters", rope, "linear scaling, and YaRN with its usual settings")
    writer.add_rope_scaling_attn_factors(rotary.attention_scaling)
    slowdowns = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size) / rotary.inv_freq
    return [Tensor(f"{name}.weight", [size // 2], slowdowns.clone) for name in architecture.rope_factors]


def _is_usual_yarn(rope: dict[str, Any]) -> bool:
    if rope["rope_type"] != "yarn" or not rope.get("factor") or rope.get("mscale_all_dim"):
        return False
    usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": 1 + math.log(rope["factor"]) / 10}
    return all(rope.get(key) is None or math.isclose(rope[key], value, rel_tol=1e-4) for key, value in usual.items())
