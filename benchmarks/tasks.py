"""The recipes of docs/tasks.md, from data to score."""

import argparse
import tempfile
import time
from pathlib import Path

from common import HERE, nexa

if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("tasks", nargs="+", choices=["protein", "physics", "symbolic", "reasoning"])
    flags.add_argument("--proteins", help="a labelled table, such as CB513")
    options = flags.parse_args()
    for task in options.tasks:
        with tempfile.TemporaryDirectory() as folder:
            data, run = Path(folder, "data"), Path(folder, "run")
            nexa("task", "make", task, "--out", data, *(["--source", options.proteins] if task == "protein" else []))
            started = time.perf_counter()
            nexa(
                "pretrain", "--config", HERE.parent / "examples/task.yaml", "--data", data / "train.jsonl", "--out", run
            )
            print(f"{task}: trained in {time.perf_counter() - started:.0f} s")
            print(nexa("task", "score", task, run, "--data", data), flush=True)
