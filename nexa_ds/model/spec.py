"""A model's parameters: their names in a checkpoint, their shapes and their count."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache

import torch

from nexa_ds.config.nexa_section import Model, Nexa
from nexa_ds.model.added import is_added
from nexa_ds.model.build import training_model

BLOCK_LOGITS = {"cpu": 2**25, "cuda": 2**27}  # the most that the loss holds at once
KEEP_UP_TO = 2048  # on a CPU, longer chunks recompute attention's probabilities, which keeps memory linear in length
_COMPILE_FROM_WORK = 2e12  # active parameters times tokens; a shorter run is over before compiling pays off


def is_expert_matrix(name: str) -> bool:
    """Whether a parameter holds one matrix for each of a layer's experts, and is split by expert parallelism."""
    return bool(re.search(r"\.experts\.w[123]$", name))


def parameter_shapes(model: Model) -> dict[str, list[int]]:
    """The shape of each parameter and stored buffer, by its name in a checkpoint. A tied head has none of its own."""
    return _own_shapes(model) if model.hf_config is None else _stock_shapes(model.model_dump_json())


@lru_cache(8)
def _stock_shapes(shape: str) -> dict[str, list[int]]:
    model = training_model(Model.model_validate_json(shape), torch.float32, "meta")
    untied = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items() if name in untied}


def _own_shapes(model: Model) -> dict[str, list[int]]:
    """Nexa's own two architectures are listed, so that planning a run need not import `transformers`."""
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
    if model.architecture == "qwen3_moe":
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
    expert_layers: int
    mlp_width: float  # of the MLPs that every token passes, as a mean over the layers
    frozen: int = 0  # of the dense ones: a parent's, and its inherited experts'
    looked_up: int = 0  # active parameters that take part in no matmul: an embedding that is not also the head

    def flops(self, tokens: int, squared_lengths: int) -> int:
        """Model FLOPs of forward and backward, for MFU. Padding and recomputation do not count."""
        unlearned = max(0, min(self.frozen, self.active) - self.looked_up)  # they take no gradient of their own
        return (6 * (self.active - self.looked_up) - 2 * unlearned) * tokens + self.attention_flops * squared_lengths

    @property
    def total(self) -> int:
        return self.dense + self.experts

    @property
    def trained(self) -> int:
        return self.total - self.frozen

    @property
    def attention_tokens(self) -> float:
        """The chunk length at which attention costs as much as all else."""
        return 6 * self.active / self.attention_flops


def pays_to_compile(nexa: Nexa) -> bool:
    active = model_sizes(nexa.model, nexa.model.vocab_size or 0).active
    return active * nexa.batch.tokens * nexa.steps >= _COMPILE_FROM_WORK


def blocks_pay_in_fp32(nexa: Nexa) -> bool:
    """Blocked attention beats a CPU's SDPA by not recomputing, and saves a short run less than its check takes."""
    return nexa.batch.seq_len <= KEEP_UP_TO and (nexa.compile is True or pays_to_compile(nexa))


def may_take_blocks(nexa: Nexa, in_fp32: bool) -> bool:
    """Whether a run on a CPU may have blocked attention, which keeps its probabilities for the backward pass."""
    if nexa.kernels.attention in ("blocked", "sdpa"):
        return nexa.kernels.attention == "blocked"
    return not in_fp32 or blocks_pay_in_fp32(nexa)


def routing_shape(model: Model) -> tuple[int, int]:
    """The layers that have a router, and the experts in each."""
    if model.added and model.added.routed:
        return model.num_hidden_layers - model.added.first_layer, 1 + len(model.added.experts)
    return model_sizes(model, model.vocab_size or 0).expert_layers, model.num_experts


def has_expert_matrices(model: Model) -> bool:
    """Whether it has layers that DeepSpeed's expert parallelism and Nexa's kernels for experts take over."""
    return model_sizes(model, model.vocab_size or 0).expert_layers > 0


def stored_shapes(model: Model) -> dict[str, list[int]]:
    """Those of `parameter_shapes` that a checkpoint holds, which leaves out a frozen parent."""
    return {name: shape for name, shape in parameter_shapes(model).items() if is_added(name) or not model.added}


def model_sizes(model: Model, vocab_size: int) -> Sizes:
    """Count a model's parameters without allocating them."""
    return _sizes(model.model_dump_json(exclude={"vocab_size"}), vocab_size)


@lru_cache(8)
def _sizes(shape: str, vocab_size: int) -> Sizes:
    model = Model.model_validate_json(shape).model_copy(update={"vocab_size": vocab_size})
    shapes, layers = parameter_shapes(model), model.num_hidden_layers
    matrices = [math.prod(shape) for name, shape in shapes.items() if is_expert_matrix(name)]
    dense = sum(map(math.prod, shapes.values())) - sum(matrices)
    frozen = idle = 0
    if model.added:
        widths = [expert.width for expert in model.added.experts]
        per_width = 3 * (layers - model.added.first_layer) * model.hidden_size
        frozen = dense - per_width * sum(expert.width for expert in model.added.experts if expert.is_trained)
        idle = per_width * sum(sorted(widths)[:-2])
    return Sizes(
        frozen=frozen,
        dense=dense,
        experts=sum(matrices),
        active=dense - idle + sum(matrices) // model.num_experts * model.num_experts_per_tok,
        attention_flops=6 * layers * model.num_attention_heads * model.head_size,
        expert_layers=len(matrices) // 3,
        mlp_width=sum(shape[-1] for name, shape in shapes.items() if name.endswith("down_proj.weight")) / layers,
        looked_up=0 if model.tie_word_embeddings else vocab_size * model.hidden_size,
    )
