"""What the GPU report's parts share: the device, each model's settings there, and Markdown tables."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from common import nexa, sets

from nexa_ds.config import RunConfig, load_config
from nexa_ds.planning.memory import estimate_memory

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
_REHEARSAL = {
    "nexa.model.hidden_size": 64,
    "nexa.model.num_hidden_layers": 2,
    "nexa.model.num_attention_heads": 4,
    "nexa.model.num_key_value_heads": 2,
    "nexa.model.head_dim": 16,
    "nexa.model.moe_intermediate_size": 32,
    "nexa.batch.tokens": 1024,
    "nexa.batch.seq_len": 256,
    "nexa.batch.micro_tokens": 1024,
    "nexa.compile": False,
}
_BATCHES = {"mini": (262_144, 65_536), "cot": (131_072, 32_768), "ultramax": (24_576, 24_576)}  # step, micro-batch
_STEPS = 10_000  # whatever the corpus: no part reaches the end, and a run this long is compiled on a GPU


def settings_of(name: str, changes: dict[str, Any] | None = None) -> dict[str, Any]:
    """The shipped config on a GPU, in micro-batches that leave room for a resting rival; a small one on a CPU."""
    fixed = {"nexa.model.vocab_size": 32_768, "nexa.batch.adaptive": False, "nexa.eval.tokens_per_domain": 1}
    fixed["nexa.steps"] = _STEPS
    if not ON_GPU:
        return fixed | _REHEARSAL | (changes or {})
    (tokens, micro_tokens), config = _BATCHES[name], config_of(name, fixed)
    memory = estimate_memory(config, 1, "cuda", 2)
    room = memory.tokens_on(torch.cuda.get_device_properties(DEVICE).total_memory - memory.peak(0))
    while micro_tokens > max(room, config.nexa.batch.seq_len):
        micro_tokens //= 2
    return fixed | {"nexa.batch.tokens": tokens, "nexa.batch.micro_tokens": micro_tokens} | (changes or {})


def config_of(name: str, settings: dict[str, Any]) -> RunConfig:
    return load_config(name, [f"{key}={value}" for key, value in settings.items()])


def against_plan(name: str, settings: dict[str, Any], peak_bytes: float) -> str:
    """A measured peak beside `nexa plan`'s. PyTorch's count leaves out CUDA's context, so the estimate does too."""
    flags = [*sets(settings), *["--cpu"] * (not ON_GPU)]
    estimate = json.loads(nexa("plan", "--config", name, "--as-is", "--json", *flags))["estimates"]["peak_bytes"]
    if ON_GPU:
        estimate -= estimate_memory(config_of(name, settings), 1, "cuda", 2).runtime
    return f"{peak_bytes / 2**30:.2f} GiB; `nexa plan` says {estimate / 2**30:.2f} ({estimate / peak_bytes - 1:+.0%})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Each row is printed as it comes, so that a part that runs out of time keeps what it has."""
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print("|", " | ".join(" ".join(str(cell).replace("|", "/").split()) for cell in row), "|")
    print()
