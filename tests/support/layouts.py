"""The parallel layouts to compare with one process, and the launch that measures them."""

import json
import sys

from helpers import OFFLOAD, ROOT, case, finish, start_ranks

MUON = "nexa.optimizer={name: muon, momentum: 0.9, rates: {embedding: 8}}"


EXACT = {
    **{f"zero{stage}-ep{experts}": case(stage, experts) for stage in (1, 2, 3) for experts in (1, 2)},
    **{f"zero{stage}-offload": case(stage, 2, OFFLOAD, "nexa.batch.micro_tokens=128") for stage in (1, 2, 3)},
    **{f"zero{stage}-small-micro": case(stage, 2, "nexa.batch.micro_tokens=70") for stage in (1, 2, 3)},
    **{f"zero{stage}-recompute": case(stage, 2, "nexa.activation_checkpointing=true") for stage in (1, 3)},
    **{f"zero{stage}-selective": case(stage, 2, "nexa.activation_checkpointing=selective") for stage in (2, 3)},
    **{
        f"zero{stage}-ulysses": case(stage, 2, "nexa.sequence_parallel=2", "nexa.batch.micro_tokens=200")
        for stage in (1, 2, 3)
    },
    **{f"zero{stage}-idle": case(stage, 2, idle=True) for stage in (1, 2, 3)},
    "ulysses-recompute": case(3, 1, "nexa.sequence_parallel=2", "nexa.activation_checkpointing=true"),
    **{f"zero{stage}-muon": case(stage, 2, MUON, idle=True) for stage in (1, 3)},
    "zero1-overlap": case(1, 1, "zero_optimization.overlap_comm=true"),
    "a-rank-without-chunks": case(2, 2, one_chunk=True),
    "untied": case(3, 1, "nexa.model.tie_word_embeddings=false"),
    "compiled": case(3, 2, "nexa.compile=true", "nexa.activation_checkpointing=true", "nexa.batch.micro_tokens=128"),
}


HALF = {
    **{
        f"{kind}-zero{stage}": case(stage, 2, "fp16.initial_scale_power=10", precision=kind)
        for stage in (1, 2, 3)
        for kind in ("bf16", "fp16")
    },
    "bf16-fp32-sums": case(2, 2, "data_types.grad_accum_dtype=fp32", "nexa.batch.micro_tokens=128", precision="bf16"),
    "bf16-muon": case(3, 1, MUON, OFFLOAD, precision="bf16"),
    "fp16-muon": case(2, 1, MUON, "fp16.initial_scale_power=10", precision="fp16"),
    "bf16-offload": case(2, 1, OFFLOAD, precision="bf16"),
}


def measure(ranks, config, corpus, cases, out, env=None):
    command = [sys.executable, ROOT / "tests/support/engine_checks.py", config, corpus, json.dumps(cases), out]
    statuses, outputs = finish(start_ranks(ranks, *command, env=env), timeout=800)
    assert statuses == [0] * ranks, "\n".join(output[-3000:] for output in outputs)
    return json.loads(out.read_text())
