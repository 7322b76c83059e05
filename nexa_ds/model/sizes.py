"""Parameter and FLOP counts of a model, from its config alone."""

from dataclasses import dataclass

from nexa_ds.config.nexa_section import Model, Nexa
from nexa_ds.model.architectures import _architecture

BLOCK_LOGITS = {"cpu": 2**25, "cuda": 2**27}  # the most that the loss holds at once
KEEP_UP_TO = 2048  # on a CPU, longer chunks recompute attention's probabilities, which keeps memory linear in length
_COMPILE_FROM_WORK = 2e12  # active parameters times tokens; a shorter run is over before compiling pays off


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


def _pays_to_compile(nexa: Nexa) -> bool:
    active = model_sizes(nexa.model, nexa.model.vocab_size or 0).active
    return active * nexa.batch.tokens * nexa.steps >= _COMPILE_FROM_WORK


def model_sizes(model: Model, vocab_size: int) -> Sizes:
    """Count a model's parameters without building it."""
    hidden, layers = model.hidden_size, model.num_hidden_layers
    attention = 2 * hidden * model.head_size * (model.num_attention_heads + model.num_key_value_heads)
    layer = attention + 2 * model.head_size * _architecture(model).has_qk_norm + 2 * hidden + model.num_experts * hidden
    dense = vocab_size * hidden * (1 if model.tie_word_embeddings else 2) + layers * layer + hidden
    expert = 3 * layers * hidden * model.moe_intermediate_size
    return Sizes(
        dense=dense,
        experts=model.num_experts * expert,
        active=dense + model.num_experts_per_tok * expert,
        attention_flops=6 * layers * model.num_attention_heads * model.head_size,
        looked_up=0 if model.tie_word_embeddings else vocab_size * hidden,
    )
