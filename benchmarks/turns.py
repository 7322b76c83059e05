"""The contender's side of `common.race`. As a script, it is `nexa pretrain` taking a step for each line read."""

import json
import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch


def await_turn(tokens: float = 0, started: float = 0, notes: Sequence[str] = ()) -> float:
    """Report the step that began at `started`, wait for the next turn, and return when that began."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_reserved()
    row = {"tokens": tokens, "seconds": time.perf_counter() - started, "peak_bytes": peak, "notes": list(notes)}
    print("TURN", json.dumps(row), flush=True)
    while (line := sys.stdin.readline()) == "rest\n":  # the next contender gets the GPU's memory
        torch.cuda.empty_cache()
        print("TURN {}", flush=True)
    if not line:
        sys.exit()
    return time.perf_counter()


def train_in_turns(trainer: Any) -> None:
    started = await_turn()
    while not trainer.done:
        started = await_turn(trainer.train_step()["tokens"], started)


def run_with(loop: Callable[[Any], None]) -> None:
    """`nexa pretrain`, with `loop(trainer)` in place of `Trainer.train`."""
    from nexa_ds.terminal import quiet_libraries

    quiet_libraries()
    from nexa_ds.cli import main
    from nexa_ds.trainer import Trainer

    Trainer.train = loop  # type: ignore[method-assign, assignment]
    main(["pretrain", *sys.argv[1:]])


if __name__ == "__main__":
    run_with(train_in_turns)
