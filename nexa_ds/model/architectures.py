"""The stock architectures that Nexa trains. They share one step, and differ only in what is listed here."""

from typing import Any, NamedTuple

from nexa_ds.config.nexa_section import Model


class _Architecture(NamedTuple):
    title: str
    classes: str  # how the names of its classes in `transformers` begin
    families: tuple[str, ...]  # the model types that train as this one
    has_qk_norm: bool
    block: str  # on the Hub, the name of a layer's MoE block
    experts: dict[str, str]  # DeepSpeed's name for each expert matrix, and the Hub's
    gguf: str  # llama.cpp's name for it

    def stock(self, kind: str) -> Any:
        """Return one of its classes, such as "Config" or "ForCausalLM"."""
        import transformers

        return getattr(transformers, self.classes + kind)


_MLP_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_ARCHITECTURES = {
    "qwen3_moe": _Architecture("Qwen3-MoE", "Qwen3Moe", ("qwen3", "qwen3_moe"), True, "mlp", _MLP_NAMES, "qwen3moe"),
    "mixtral": _Architecture(
        "Mixtral",
        "Mixtral",
        ("llama", "mistral", "mixtral"),
        False,
        "block_sparse_moe",
        {name: name for name in _MLP_NAMES},
        "llama",
    ),
}


def _architecture(model: Model) -> _Architecture:
    return _ARCHITECTURES[model.architecture]


def _parameter_shapes(model: Model) -> dict[str, list[int]]:
    """Each parameter's shape, by its name in a checkpoint."""
    hidden, width, experts = model.hidden_size, model.moe_intermediate_size, model.num_experts
    query, key = model.num_attention_heads * model.head_size, model.num_key_value_heads * model.head_size
    layer = {
        "input_layernorm.weight": [hidden],
        "self_attn.q_proj.weight": [query, hidden],
        "self_attn.k_proj.weight": [key, hidden],
        "self_attn.v_proj.weight": [key, hidden],
        "self_attn.o_proj.weight": [hidden, query],
        "post_attention_layernorm.weight": [hidden],
        "mlp.router.gate.weight": [experts, hidden],
        "mlp.experts.w1": [experts, width, hidden],
        "mlp.experts.w2": [experts, hidden, width],
        "mlp.experts.w3": [experts, width, hidden],
    }
    if _architecture(model).has_qk_norm:
        layer |= {f"self_attn.{kind}_norm.weight": [model.head_size] for kind in "qk"}
    embedding = [model.vocab_size or 0, hidden]
    shapes = {"model.embed_tokens.weight": embedding}
    for index in range(model.num_hidden_layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return (
        shapes | {"model.norm.weight": [hidden]} | ({} if model.tie_word_embeddings else {"lm_head.weight": embedding})
    )
