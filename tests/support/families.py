"""Small random models of each family, with unusual settings, and with biases and buffers that are not zero."""

import torch
from open_models import LLAMA3, YARN, tokenizer_of
from transformers import AutoConfig, AutoModelForCausalLM

WINDOW = 16
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = _MIXED | {"head_dim": 32, "query_pre_attn_scalar": 12, "final_logit_softcapping": 3.0}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.5}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 2.5, 3, 4], "long_factor": [9.0] * 6}
# By the name of a case: its model_type, and its settings.
TESTED = {
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}, "head_dim": 32}),
    "smollm2": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "ministral": ("ministral", _MIXED | {"head_dim": 16}),
    "smollm3": ("smollm3", _MIXED | {"no_rope_layers": [1, 0], "use_sliding_window": True}),
    "qwen2.5": ("qwen2", _MIXED | {"use_sliding_window": True, "rope_parameters": YARN | {"beta_fast": 8}}),
    "qwen3": ("qwen3", _MIXED | {"use_sliding_window": True, "head_dim": 32}),
    "gemma3": ("gemma3_text", _GEMMA | {"attn_logit_softcapping": 2.0, "tie_word_embeddings": True}),
    "gemma3-multimodal": ("gemma3", _GEMMA | {"final_logit_softcapping": None, "tie_word_embeddings": True}),
    "phi3": ("phi3", {"sliding_window": WINDOW, "resid_pdrop": 0.5}),
    "phi4": (
        "phi3",
        {"partial_rotary_factor": 0.75, "rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 192},
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", _MIXED),
    "granite": ("granite", _GRANITE),
    "granite-shared": ("granitemoeshared", _GRANITE | {"num_local_experts": 2, "shared_intermediate_size": 32}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": WINDOW}),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"num_experts": 4, "mlp_only_layers": [0], "attention_bias": True}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 1.5}),
    "glm4-moe": (
        "glm4_moe",
        _EXPERTS
        | {"n_routed_experts": 8, "n_group": 2, "n_shared_experts": 2, "routed_scaling_factor": 1.7}
        | {"attention_bias": True, "use_qk_norm": True, "num_hidden_layers": 3},
    ),
}
UNTESTED = {
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"tie_word_embeddings": True}),
    "pythia": ("gpt_neox", {}),
    "phi2": ("phi", {}),
    "qwen2-moe": ("qwen2_moe", _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "mamba": ("mamba", {"state_size": 4, "intermediate_size": 128}),
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def family_model(folder, kind, settings, tokenizer=None):
    tokenizer = tokenizer or tokenizer_of("qwen")
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"num_key_value_heads": 2, "max_position_embeddings": 256, "vocab_size": len(tokenizer) + 5}
    shape |= {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    shape |= {"tie_word_embeddings": False} | settings
    if kind == "gemma3":
        shape = {"text_config": shape, "vision_config": _VISION, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape))
    for name, tensor in model.state_dict().items():
        tensor.normal_(1 if "norm" in name and "gemma" not in kind else 0, 0.15)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
