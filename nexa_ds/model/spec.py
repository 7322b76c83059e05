"""The architectures that Nexa trains, and their shapes and sizes. They differ only in what their `Spec` lists."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from nexa_ds.config.nexa_section import Model, Nexa

BLOCK_LOGITS = {"cpu": 2**25, "cuda": 2**27}  # the most that the loss holds at once
KEEP_UP_TO = 2048  # on a CPU, longer chunks recompute attention's probabilities, which keeps memory linear in length
_COMPILE_FROM_WORK = 2e12  # active parameters times tokens; a shorter run is over before compiling pays off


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


MLP_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
ARCHITECTURES = {
    "qwen3_moe": _Architecture("Qwen3-MoE", "Qwen3Moe", ("qwen3", "qwen3_moe"), True, "mlp", MLP_NAMES, "qwen3moe"),
    "mixtral": _Architecture(
        "Mixtral",
        "Mixtral",
        ("llama", "mistral", "mixtral"),
        False,
        "block_sparse_moe",
        {name: name for name in MLP_NAMES},
        "llama",
    ),
}


def spec_of(model: Model) -> _Architecture:
    return ARCHITECTURES[model.architecture]


def parameter_shapes(model: Model) -> dict[str, list[int]]:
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
    if spec_of(model).has_qk_norm:
        layer |= {f"self_attn.{kind}_norm.weight": [model.head_size] for kind in "qk"}
    embedding = [model.vocab_size or 0, hidden]
    shapes = {"model.embed_tokens.weight": embedding}
    for index in range(model.num_hidden_layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return (
        shapes | {"model.norm.weight": [hidden]} | ({} if model.tie_word_embeddings else {"lm_head.weight": embedding})
    )


@dataclass(frozen=True)
class Sizes:
    """A model's parameter counts (non-expert, expert, and active per token) and its attention FLOPs."""

    dense: int
    experts: int
    active: int
    attention_flops: int  # forward and backward, for a token, times the length of its chunk
    looked_up: int = 0  # active parameters that take part in no matmul: an embedding that is not also the head

    def flops(self, tokens: int, squared_lengths: int) -> int:
        """Model FLOPs of forward and backward, for MFU. Padding and recomputation do not count."""
        return 6 * (self.active - self.looked_up) * tokens + self.attention_flops * squared_lengths

    @property
    def total(self) -> int:
        return self.dense + self.experts

    @property
    def attention_tokens(self) -> float:
        """The chunk length at which attention costs as much as all else."""
        return 6 * self.active / self.attention_flops


def pays_to_compile(nexa: Nexa) -> bool:
    active = model_sizes(nexa.model, nexa.model.vocab_size or 0).active
    return active * nexa.batch.tokens * nexa.steps >= _COMPILE_FROM_WORK


def model_sizes(model: Model, vocab_size: int) -> Sizes:
    """Count a model's parameters without building it."""
    hidden, layers = model.hidden_size, model.num_hidden_layers
    attention = 2 * hidden * model.head_size * (model.num_attention_heads + model.num_key_value_heads)
    layer = attention + 2 * model.head_size * spec_of(model).has_qk_norm + 2 * hidden + model.num_experts * hidden
    dense = vocab_size * hidden * (1 if model.tie_word_embeddings else 2) + layers * layer + hidden
    expert = 3 * layers * hidden * model.moe_intermediate_size
    return Sizes(
        dense=dense,
        experts=model.num_experts * expert,
        active=dense + model.num_experts_per_tok * expert,
        attention_flops=6 * layers * model.num_attention_heads * model.head_size,
        looked_up=0 if model.tie_word_embeddings else vocab_size * hidden,
    )
