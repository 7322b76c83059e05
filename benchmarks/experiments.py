"""Train many small runs side by side, one a core, for the learning benchmarks."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from nexa_ds.cluster.environment import TUNABLES
from nexa_ds.config import load_config
from nexa_ds.corpus.store import Corpus
from nexa_ds.keys import key64

Variant = tuple[str, dict[str, Any]]  # a config, and what to change in its `nexa` section
Results = dict[str, list[dict[str, Any]]]  # each variant's last evaluation, by seed
_QUIET = {"batch.adaptive": False, "compile": True, "eval.every": 0, "checkpoint.every": 0, "checkpoint.minutes": 3}
_COLUMNS = {"val_loss": "loss", "specialisation": "specialisation", "busiest_expert_load": "load"}


def overrides(settings: dict[str, Any]) -> list[str]:
    return [f"nexa.{key}={value}" for key, value in (_QUIET | {"checkpoint.keep": 1} | settings).items()]


def run_folder(folder: Path, corpus: Path, config: str, settings: dict[str, Any]) -> Path:
    """A run is named by what it learns from, so that tables share it and an interrupted benchmark goes on."""
    recipe = load_config(config, overrides(settings)).recipe()
    return folder / f"{key64(sorted(recipe.items()), Corpus([corpus]).fingerprint):016x}"


def compare(folder: Path, corpus: Path, variants: dict[str, Variant], seeds: list[int]) -> Results:
    """Train each variant with each seed, and print the mean and standard deviation."""
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["GLIBC_TUNABLES"] = f"{TUNABLES}:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}"
    results: Results = {}
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as pool:
        jobs = {
            name: [pool.submit(_train, folder, corpus, config, own | {"seed": seed}) for seed in seeds]
            for name, (config, own) in variants.items()
        }
        for name, own in jobs.items():
            rows = results[name] = [job.result() for job in own]
            cells = (f"{label} {_spread([row[key] for row in rows])}" for key, label in _COLUMNS.items())
            highest = max(row["busiest_expert_load"] for row in rows)
            print(f"{name:<36}{'  '.join(cells)}  at most {highest:.2f}", flush=True)
    del os.environ["OMP_NUM_THREADS"]
    return results


def _spread(values: list[float]) -> str:
    return f"{mean(values):.3f}" + (f" ± {stdev(values):.3f}" if len(values) > 1 else "")


def _train(folder: Path, corpus: Path, config: str, settings: dict[str, Any]) -> dict[str, Any]:
    from nexa_ds import Trainer

    with redirect_stdout(sys.stderr):
        out = run_folder(folder, corpus, config, settings)
        return Trainer(config, corpus, out, overrides=overrides(settings)).train()
