"""What the start-up check adds to a run of `mini`: the time to the end of the first step, with an empty compile cache.

A run compiles the same kernels as the check, so one start has to check them, and the other finds the result on file.
"""

import os
import shutil
import time
from pathlib import Path
from statistics import median

import torch
from common import ADAMW, nexa_contender, parser, race, workspace

from nexa_ds.cluster.precision import has_fast_bf16
from nexa_ds.config import load_config
from nexa_ds.engine.kernel_choice import choose_kernels

# The config's own length, and a step short enough that its noise does not hide the check.
SETTINGS = {"nexa.batch.tokens": 2048, "nexa.model.vocab_size": 32_768, **ADAMW}


def seconds_to_first_step(corpus: Path, cache: Path) -> float:
    run, started = nexa_contender("mini", corpus, cache / "run", SETTINGS), time.perf_counter()
    run.env["NEXA_CACHE"] = str(cache)
    race({"Nexa": run}, 1)
    return time.perf_counter() - started


def seconds_to_recall(cache: Path) -> float:
    os.environ["NEXA_CACHE"] = str(cache)
    config = load_config(str(cache / "run/config.json"))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    started = time.perf_counter()
    choose_kernels(config, "bf16" if has_fast_bf16(device) else "fp32", device)
    return time.perf_counter() - started


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--turns", type=int, default=3)
    options = flags.parse_args()
    with workspace(options.data, 32_768) as (folder, corpus):
        added = []
        for turn in range(options.turns):
            first, known = folder / f"first-{turn}", folder / f"known-{turn}"
            checked = seconds_to_first_step(corpus, first)
            shutil.copytree(first / "kernel-checks", known / "kernel-checks")
            unchecked = seconds_to_first_step(corpus, known)
            added.append(checked - unchecked)
            print(f"{checked:.0f} s with the check, {unchecked:.0f} s without", flush=True)
        print(f"It adds {median(added):.0f} s to a first start, and {seconds_to_recall(first):.2f} s to a later one.")
