"""`nexa plan` against the measured peak memory of a rank."""

import json
from typing import Any

import torch
from common import MINI, nexa, nexa_contender, parser, race, sets, workspace

STAGE, EXPERTS, RECOMPUTE = "zero_optimization.stage", "expert_parallel.autoep_size", "nexa.activation_checkpointing"


def batch(seq_len: int, micro_tokens: int, ranks: int = 1) -> dict[str, Any]:
    return {
        "nexa.batch.seq_len": seq_len,
        "nexa.batch.micro_tokens": micro_tokens,
        "nexa.batch.tokens": 2 * ranks * micro_tokens,
    }


RUNS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "tiny, fp32": ("tiny", 1, batch(256, 8192) | {"bf16.enabled": False, "nexa.model.vocab_size": 4096}),
    "mini": ("mini", 1, batch(512, 4096)),
    "mini, recomputed": ("mini", 1, batch(2048, 4096) | {RECOMPUTE: True}),
    "mini, offloaded": ("mini", 1, batch(512, 1024) | {STAGE: 2, "zero_optimization.offload_optimizer.device": "cpu"}),
    "mini, 2 ranks, ZeRO-2, 2-way experts": ("mini", 2, batch(512, 1024, 2) | {STAGE: 2, EXPERTS: 2}),
    "mini, 2 ranks, ZeRO-3": ("mini", 2, batch(512, 1024, 2) | {STAGE: 3}),
    "cot, 6 layers": ("cot", 1, batch(1024, 1024) | {"nexa.model.num_hidden_layers": 6}),
}

if __name__ == "__main__":
    with workspace(parser(__doc__).parse_args().data, 4096) as (folder, corpus):
        for index, (name, (config, ranks, own)) in enumerate(RUNS.items()):
            if 0 < torch.cuda.device_count() < ranks:
                continue
            settings = MINI | own | {"nexa.batch.adaptive": False}
            peak = race({name: nexa_contender(config, corpus, folder / str(index), settings, ranks=ranks)}, 3)[name][
                -1
            ]["peak_bytes"]
            flags = [*sets(settings), *["--cpu"] * (not torch.cuda.is_available())]
            estimate = json.loads(nexa("plan", "--config", config, "--gpus", ranks, "--as-is", "--json", *flags))[
                "estimates"
            ]["peak_bytes"]
            print(
                f"{name:<38} measured {peak / 2**30:5.2f} GiB  estimated {estimate / 2**30:5.2f} GiB  "
                f"{estimate / peak - 1:+.0%}",
                flush=True,
            )
