"""What domain routing, Azure Sky and experts do for `tiny`, over three seeds."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from common import log, nexa, nexa_contender, parser, race, rate, ratio, sets, workspace

SEEDS, STEPS, TRIALS = (0, 1, 2), 400, 5
BASE = {
    "nexa.steps": STEPS,
    "nexa.batch.tokens": 2048,
    "nexa.batch.adaptive": False,
    "nexa.checkpoint.every": 0,
    "nexa.compile": True,
}
AZURE = {"nexa.optimizer.name": "azure_sky"}
DENSE = {"nexa.model.num_experts": 1, "nexa.model.num_experts_per_tok": 1, "nexa.model.moe_intermediate_size": 256}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
Variants = dict[str, tuple[object, dict[str, Any]]]


def compare(folder: Path, corpus: Path, variants: Variants) -> None:
    def train(job: tuple[str, int]) -> dict[str, Any]:
        (config, settings), run = variants[job[0]], folder / f"{job[0]}-{job[1]}"
        flags = sets(
            BASE | settings | {"nexa.seed": job[1], "nexa.eval.tokens_per_domain": 10**6, "nexa.eval.every": 0}
        )
        nexa("pretrain", "--config", config, "--data", corpus, "--out", run, *flags, env=ONE_THREAD)
        return log(run, "evals")[-1]

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = pool.map(train, [(name, seed) for name in variants for seed in SEEDS])
        for name in variants:
            own = [next(results) for _ in SEEDS]
            columns = {key: [row[key] for row in own] for key in ("val_loss", "specialisation", "busiest_expert_load")}
            print(
                f"{name:<22}"
                + "  ".join(
                    f"{key} {mean(values):.3f} ± {np.std(values, ddof=1):.3f}" for key, values in columns.items()
                ),
                flush=True,
            )


def tuned(folder: Path, corpus: Path) -> Variants:
    """Each optimizer gets the same number of half-length trials."""

    def search(name: str) -> tuple[str, tuple[object, dict[str, Any]]]:
        flags = sets(BASE | {"nexa.optimizer.name": name, "nexa.eval.tokens_per_domain": 4096})
        print(
            nexa(
                "tune",
                "--data",
                corpus,
                "--out",
                folder / name,
                "--trials",
                TRIALS,
                "--steps",
                STEPS // 2,
                *flags,
                env=ONE_THREAD,
            ).split(" Next")[0]
        )
        return f"{name}, tuned", (folder / name / "best.json", {})

    with ThreadPoolExecutor(2) as pool:
        return dict(pool.map(search, ("adamw", "azure_sky")))


def step_times(folder: Path, corpus: Path) -> float:
    """Returns how much faster the dense model is. Azure Sky is timed while it explores, when it costs most."""
    variants: dict[str, dict[str, Any]] = {"default": {}, "azure_sky": AZURE, "dense": DENSE}
    rows = race(
        {name: nexa_contender("tiny", corpus, folder / f"time-{name}", BASE | own) for name, own in variants.items()},
        80,
    )
    for name, own in rows.items():
        print(
            f"{name:<10} {rate(own[10:]):,.0f} tokens/s; "
            f"step time {ratio(rows['default'][10:], own[10:]):.3f} of the default's"
        )
    return ratio(rows["dense"][10:], rows["default"][10:])


if __name__ == "__main__":
    options = parser(__doc__, "defaults", "dense", "tuned").parse_args()
    with workspace(options.data, 4096) as places:
        if "defaults" in options.only:
            compare(
                *places,
                {
                    "default": ("tiny", {}),
                    "domain_weight 0": ("tiny", {"nexa.routing.domain_weight": 0}),
                    "azure_sky": ("tiny", AZURE),
                },
            )
        if "dense" in options.only:
            longer = {"nexa.steps": round(STEPS * step_times(*places))}
            compare(
                *places,
                {
                    "experts": ("tiny", {}),
                    "dense, equal tokens": ("tiny", DENSE),
                    f"dense, {longer['nexa.steps']} steps": ("tiny", DENSE | longer),
                },
            )
        if "tuned" in options.only:
            compare(*places, tuned(*places))
