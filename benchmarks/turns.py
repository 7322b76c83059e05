"""The contender's side of `common.race`. As a script, it is `nexa pretrain` taking a step for each line read."""

import json
import resource
import sys
import time
from collections.abc import Iterator, Sequence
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


def train_in_turns(session: Any, train: Any) -> Any:
    def steps(feed: Any) -> Iterator[Any]:
        started = await_turn()
        session.steering.restart_clock()
        for step in feed:
            yield step
            started = await_turn(step.predicted_tokens, started)
            session.steering.restart_clock()

    session.feed = steps(session.feed)
    return train(session)


def run_with(loop: Any) -> None:
    """`nexa pretrain`, with `loop(session, train)` in place of its loop."""
    from nexa_ds.telemetry.terminal import quiet_libraries

    quiet_libraries()
    from nexa_ds import train
    from nexa_ds.cli import main

    own = train.train
    train.train = lambda session: loop(session, own)
    main(["pretrain", *sys.argv[1:]])


if __name__ == "__main__":
    run_with(train_in_turns)
