"""Peak memory of one rank, from the config alone. benchmarks/memory.py compares it with measured runs."""

from dataclasses import dataclass

from nexa_ds.config import RunConfig
from nexa_ds.engine.settings import BUCKET_ELEMENTS, GROUP_ELEMENTS, reduces_in_fp32
from nexa_ds.model.spec import BLOCK_LOGITS, KEEP_UP_TO, may_take_blocks, model_sizes

_RUNTIME_BYTES = {"cpu": 0.55e9, "cuda": 1.5e9}  # interpreter and libraries; CUDA's context and NCCL's buffers
HOST_RUNTIME_BYTES = 3e9  # of a process that has loaded CUDA's libraries
_SLACK = {"cpu": 1.25, "cuda": 1.1}  # allocator fragmentation, as a factor on activations


@dataclass(frozen=True)
class Memory:
    """One rank's estimated memory by use, in bytes."""

    runtime: float
    weights: float
    optimizer: float  # fp32 weights and the optimizer's moments
    offloaded: float  # the same, in host memory, and stage 3's gradients
    gradients: float
    buffers: float  # of the loss and of communication
    per_token: float  # activations, for each token of a micro-batch
    update: float  # what the optimizer step adds, once activations are gone
    host: float  # beside a GPU: the process, what is offloaded, and the copy that a checkpoint is written from

    def peak(self, micro_tokens: float) -> float:
        passing = max(self.buffers + self.per_token * micro_tokens, self.update)
        return self.runtime + self.weights + self.optimizer + self.gradients + passing

    def tokens_within(self, spare_bytes: float) -> float:
        """Return the largest micro-batch, in tokens, for the memory that is free once the model is loaded."""
        return (0.9 * spare_bytes - self.gradients - self.buffers) / self.per_token

    def tokens_on(self, device_bytes: float) -> float:
        """Return the largest micro-batch, in tokens, for a device with this much memory in all."""
        return self.tokens_within(device_bytes - self.runtime - self.weights - self.optimizer)


def vocabulary(config: RunConfig) -> int:
    """Return the model's vocabulary size or, if that is not set yet, the size of the tokenizer to be trained."""
    return config.nexa.model.vocab_size or config.nexa.data.vocab_size


def estimate_memory(config: RunConfig, ranks: int, device: str, width: int) -> Memory:
    """Estimate one rank's memory. `width` is the bytes per working weight: 2, or 4 in fp32."""
    model, zero = config.nexa.model, config.zero_optimization
    sizes = model_sizes(model, vocabulary(config))
    dense = sizes.dense - sizes.frozen
    held, owned = dense + sizes.experts / config.expert_parallel.autoep_size, sizes.trained / ranks
    head = 0 if model.added else vocabulary(config) * model.hidden_size  # if it is trained
    bucket, slack = min(held, BUCKET_ELEMENTS[device]), _SLACK[device]
    offload = zero.offload_optimizer.device == "cpu"
    largest_group = max(dense / ranks if zero.stage < 3 else 0, min(owned, GROUP_ELEMENTS[device]))
    weights = width * (sizes.frozen + (owned if zero.stage == 3 else held))  # every rank holds a frozen parent
    gradients = 4 * (held if zero.stage == 1 else owned)  # their sum is in fp32
    if zero.stage == 2 and width == 4:  # in 16 bits, a micro-batch's gradients go straight from their bucket to the sum
        gradients += 4 * owned
    logits = min(BLOCK_LOGITS[device], config.nexa.batch.tokens * vocabulary(config))
    buffers = (4 + width) * head + 2 * width * logits + 2 * width * bucket
    if width < 4 and reduces_in_fp32(zero.stage, ranks):  # the bucket's fp32 copy
        buffers += 4 * bucket
    if zero.stage == 3:
        buffers += width * min(held, head + 4 * bucket)
    state, update = (16 if offload else 12) * owned, (4 + width) * largest_group
    if config.nexa.optimizer.uses_muon:  # matrices keep one moment, and a group's update is built beside its gradient
        state -= 4 * (sizes.trained - head * (1 if model.tie_word_embeddings else 2)) / ranks
        update += (4 + width) * min(owned, GROUP_ELEMENTS[device])
    on_host = offload and device == "cuda"
    if on_host and zero.stage == 3:
        state, gradients = state + gradients, 0
    reduced = 0.0  # stage 1 moves the sums into its partitions, and in 16 bits frees them as it goes
    if zero.stage == 1 and (ranks > 1 or offload):
        reduced = 4 * (owned if width == 4 else min(owned, largest_group + head))
    return Memory(
        runtime=_RUNTIME_BYTES[device],
        weights=weights,
        optimizer=0 if on_host else state,
        offloaded=state if on_host else 0,
        gradients=gradients,
        buffers=buffers,
        per_token=slack * _activation_bytes(config, device, width) / config.nexa.sequence_parallel,
        update=reduced + (0 if on_host else update),
        host=HOST_RUNTIME_BYTES + state if device == "cuda" else 0,
    )


def _activation_bytes(config: RunConfig, device: str, width: int) -> float:
    model, recompute = config.nexa.model, config.nexa.activation_checkpointing
    hidden, heads = model.hidden_size, model.num_attention_heads
    query, key = heads * model.head_size, model.num_key_value_heads * model.head_size
    routed, inner = model.num_experts_per_tok * hidden, model.num_experts_per_tok * model.moe_intermediate_size
    attention: float = width * (4 * hidden + 3 * query + 3 * key)
    if device == "cpu" and may_take_blocks(config.nexa, in_fp32=width == 4):
        attention += width * heads * 0.6 * min(config.nexa.batch.seq_len, KEEP_UP_TO)
    sizes = model_sizes(model, vocabulary(config))
    share = sizes.expert_layers / model.num_hidden_layers
    experts = width * share * (2 * inner + (2 * routed if config.expert_parallel.autoep_size > 1 else 0))
    experts += width * 4 * sizes.mlp_width  # a stock MLP keeps its gate, its activation, its up and their product
    if device == "cuda":  # a run may have to fall back on uncompiled kernels, which keep fp32 copies in each norm
        attention += 4 * (2 * hidden + query + key)
    if model.added:  # a frozen matrix does not keep its input
        attention -= width * (2 * hidden + query)
        experts += width * (4 * inner + hidden - sizes.mlp_width)
    kept = {False: attention + experts, "selective": attention, True: width * hidden}[recompute]
    in_backward = attention + experts - kept + width * (2 * routed + 4 * inner + 4 * hidden)
    layers = model.num_hidden_layers - (model.added.first_layer if model.added else 0)  # before those, nothing is kept
    return layers * (kept + 24 * model.num_experts) + in_backward
