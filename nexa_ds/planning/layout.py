"""Choose the fastest parallel layout that fits: ZeRO stage, expert and sequence parallelism, recomputation, offload."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from nexa_ds.config import RunConfig, parse_config
from nexa_ds.engine.settings import reduces_in_fp32
from nexa_ds.model.spec import model_sizes
from nexa_ds.planning.memory import Memory, estimate_memory, vocabulary

FULL_SPEED_TOKENS = 8192  # on a GPU, smaller micro-batches make the experts' matmuls inefficient
# Assumed rates, which only rank layouts against each other: sustained FLOP/s, then bytes/s in a node, between
# nodes, and to the host.
_FLOPS, _LINK, _NETWORK, _PCIE = 150e12, 150e9, 20e9, 12e9


@dataclass(frozen=True)
class Cluster:
    """The hardware to plan for. `width` is the bytes per working weight: 2, or 4 in fp32."""

    ranks: int
    device_bytes: float
    ranks_per_node: int = 8
    device: str = "cuda"
    width: int = 2


@dataclass(frozen=True)
class Plan:
    """A parallel layout, with its estimated memory and communication per rank."""

    config: RunConfig
    memory: Memory
    micro_tokens: int
    fits: bool
    traffic: dict[str, float]  # bytes that a rank sends in a step, by purpose

    @property
    def peak_bytes(self) -> float:
        return self.memory.peak(self.micro_tokens)

    @property
    def flags(self) -> str:
        """The `--set` flags that select this layout."""
        config = self.config
        settings = _settings(
            config.zero_optimization.stage,
            config.expert_parallel.autoep_size,
            config.nexa.sequence_parallel,
            config.nexa.activation_checkpointing,
            config.zero_optimization.offload_optimizer.device,
        )
        return " ".join(f"--set {setting}" for setting in settings)


def assess(config: RunConfig, cluster: Cluster) -> Plan:
    """Estimate the layout in `config`, at its micro-batch size or, for "auto", the largest that fits."""
    nexa, batch = config.nexa, config.nexa.batch
    memory = estimate_memory(config, cluster.ranks, cluster.device, cluster.width)
    share = batch.tokens * nexa.sequence_parallel / cluster.ranks
    room = memory.tokens_on(cluster.device_bytes)
    micro = batch.seq_len
    while micro < share and 2 * micro <= room:
        micro *= 2
    micro = min(batch.tokens, micro if batch.micro_tokens == "auto" else batch.micro_tokens)
    fits = memory.peak(micro) <= 0.95 * cluster.device_bytes
    return Plan(config, memory, micro, fits, _traffic(config, cluster, math.ceil(share / micro)))


def recommend(config: RunConfig, cluster: Cluster) -> Plan:
    """Return the fastest layout that fits or, if none does, the one that needs the least memory."""
    plans = [assess(candidate, cluster) for candidate in _candidates(config, cluster)]
    if fitting := [plan for plan in plans if plan.fits]:
        return min(fitting, key=lambda plan: _seconds(plan, cluster))
    return min(plans, key=lambda plan: plan.peak_bytes)


def advice(config: RunConfig, cluster: Cluster) -> str:
    """Describe the recommended layout for a memory warning or an OOM error."""
    best = recommend(config, cluster)
    if best.fits:
        return f"This layout should fit (an estimate): {best.flags}"
    return (
        f"No layout is estimated to fit; the leanest needs {best.peak_bytes / 2**30:.1f} GiB a device. "
        "Use more ranks or a shorter nexa.batch.seq_len."
    )


def _settings(stage: int, experts: int, sequence: int, recompute: bool | str, offload: str) -> list[str]:
    return [
        f"zero_optimization.stage={stage}",
        f"expert_parallel.autoep_size={experts}",
        f"nexa.sequence_parallel={sequence}",
        f"nexa.activation_checkpointing={str(recompute).lower()}",
        f"zero_optimization.offload_optimizer.device={offload}",
    ]


def _candidates(config: RunConfig, cluster: Cluster) -> Iterator[RunConfig]:
    """Expert and sequence groups stay within a node, whose links are fast enough for their all-to-alls."""
    node, model = math.gcd(cluster.ranks, cluster.ranks_per_node), config.nexa.model
    experts, sequences = (
        [n for n in range(1, node + 1) if node % n == 0 == size % n]
        for size in (model.num_experts, model.num_key_value_heads)
    )
    offloads = ("none", "cpu") if cluster.device == "cuda" else ("none",)
    recomputations: tuple[bool | str, ...] = (False, "selective", True)
    for choice in product((1, 2, 3), experts, sequences, recomputations, offloads):
        yield parse_config(config.model_dump(), _settings(*choice))


def _traffic(config: RunConfig, cluster: Cluster, micro_batches: int) -> dict[str, float]:
    nexa, model, ranks = config.nexa, config.nexa.model, cluster.ranks
    sizes, groups = model_sizes(model, vocabulary(config)), config.expert_parallel.autoep_size
    stage = config.zero_optimization.stage
    elements = (sizes.dense - sizes.frozen) * (1 - 1 / ranks) + sizes.experts / groups * (1 - groups / ranks)
    # Gradients take two passes (an all-reduce) under stages 1 and 2, and weights one.
    gradient_passes = {1: 2, 2: 2 * micro_batches, 3: micro_batches}[stage]
    weight_passes = 2 * micro_batches if stage == 3 else 1
    gradient_width = 4 if reduces_in_fp32(stage, ranks) else cluster.width
    rows = cluster.width * model.num_hidden_layers * nexa.batch.tokens / ranks
    heads = 2 * model.head_size * (model.num_attention_heads + model.num_key_value_heads)
    return {
        "ZeRO": elements * (gradient_passes * gradient_width + weight_passes * cluster.width),
        "experts": rows
        * model.num_experts_per_tok
        * model.hidden_size
        * (1 - 1 / groups)
        * (6 if nexa.activation_checkpointing else 4),
        "sequence": rows
        * heads
        * (1 - 1 / nexa.sequence_parallel)
        * (3 if nexa.activation_checkpointing is True else 2),
    }


def _seconds(plan: Plan, cluster: Cluster) -> float:
    nexa = plan.config.nexa
    sizes = model_sizes(nexa.model, vocabulary(plan.config))
    workers = cluster.ranks / nexa.sequence_parallel
    share = nexa.batch.tokens / workers + nexa.batch.seq_len / 2 * (workers > 1)  # whole chunks never split evenly
    share = max(share, nexa.batch.seq_len) / nexa.sequence_parallel
    flops = (6 * sizes.active + sizes.attention_flops * nexa.batch.seq_len) * share
    recompute = {False: 1, "selective": 1.15, True: 1.33}[nexa.activation_checkpointing]
    short = max(1, FULL_SPEED_TOKENS * nexa.sequence_parallel / plan.micro_tokens) ** 0.25
    wire = _LINK if cluster.ranks <= cluster.ranks_per_node else _NETWORK
    moving = plan.traffic["ZeRO"] / wire + (plan.traffic["experts"] + plan.traffic["sequence"]) / _LINK
    return flops * recompute * short / _FLOPS + moving + plan.memory.offloaded / _PCIE
