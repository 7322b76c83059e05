"""Estimate a run's time, from a GPU's datasheet or from a measured run, and the disk space of its checkpoints."""

import json
from collections import deque
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from nexa_ds.batching.schedules import step_sizes
from nexa_ds.config import RunConfig, parse_config
from nexa_ds.errors import InputError
from nexa_ds.model.sizes import model_sizes
from nexa_ds.planning.epochs import _tokens_by_step
from nexa_ds.planning.memory import vocabulary
from nexa_ds.telemetry.logs import read_log

_ASSUMED_MFU = 0.25
_FEWEST_STEPS, _WARM_UP_STEPS, _MOST_STEPS = 5, 25, 1000


class _Pace(NamedTuple):
    """What one rank computes in a second, and the seconds that a job spends outside its steps."""

    flops: float
    start_seconds: float = 0.0
    evaluation_seconds: float | None = None  # without a measurement, it is that of the forward passes


class _Measured(NamedTuple):
    """A run's settings and speed. Logs of release abcf490 do not say what it ran on or whether it compiled."""

    config: RunConfig
    pace: _Pace
    ranks: int
    steps: int
    mfu: float
    device: str | None
    compiled: bool | None


def _token_flops(config: RunConfig, seq_len: int | None = None) -> int:
    return model_sizes(config.nexa.model, vocabulary(config)).flops(1, seq_len or config.nexa.batch.seq_len)


def _seconds(config: RunConfig, pace: _Pace, ranks: int, domains: int = 1) -> float:
    nexa, token_seconds = config.nexa, _token_flops(config) / (pace.flops * ranks)
    evaluations = -(-nexa.steps // nexa.eval.every) if nexa.eval.every else 1
    forward = domains * nexa.eval._sample_tokens(domains) * token_seconds / 3
    training = _tokens_by_step(nexa.batch, nexa.steps) * token_seconds
    return pace.start_seconds + training + evaluations * (pace.evaluation_seconds or forward)


def _measured(run: Path) -> _Measured:
    """Read the speed of a run's latest job. What its first steps take beyond that counts as start-up.

    Those still compile kernels for new shapes and try micro-batch sizes, so a short job is judged by its fastest third.
    """
    try:
        config = parse_config(json.loads((run / "config.json").read_bytes()), source=f"{run}/config.json")
    except (OSError, ValueError):
        raise InputError(f"{run} has no config.json that can be read. Give the --out of `nexa pretrain`.") from None
    events = list(read_log(run, "events"))
    metrics = deque(read_log(run, "metrics"), _MOST_STEPS)
    last = metrics[-1]["step"] if metrics else 0
    for start in reversed([event for event in events if event["kind"] == "start"]):
        if len(steps := [row for row in metrics if start["step"] < row["step"] <= last]) >= _FEWEST_STEPS:
            break
        last = min(last, start["step"])
    else:
        raise InputError(
            f"The logs of {run} show no job of {_FEWEST_STEPS} steps, so its speed is not known. Measure it with "
            "`nexa pretrain --stop-after 20` and the run's flags."
        )
    by_step = {row["step"]: len(row["tokens"]) for row in read_log(run, "ranks")} if "ranks" not in start else {}
    ranks = start.get("ranks") or by_step.get(max((step for step in by_step if step <= last), default=0), 1)

    def work(rows: list[dict]) -> int:
        sizes = (step_sizes(config.nexa.batch, row["step"]) for row in rows)
        return sum(tokens * _token_flops(config, seq_len) for tokens, seq_len in sizes)

    by_speed = sorted(steps, key=lambda row: row["step_seconds"] / work([row]))
    steady = steps[_WARM_UP_STEPS:] if len(steps) >= 2 * _WARM_UP_STEPS else by_speed[: len(steps) // 3]
    rate = work(steady) / sum(row["step_seconds"] for row in steady)
    warming = max(0, sum(row["step_seconds"] for row in steps) - work(steps) / rate)
    timed = [event["seconds"] for event in events if event["kind"] == "evaluation" and event["step"] <= last]
    pace = _Pace(rate / ranks, start["time"] - start.get("launched", start["time"]) + warming, *timed[-1:])
    mfu = mean(row.get("mfu") or 0 for row in steady)
    return _Measured(config, pace, ranks, len(steps), mfu, start.get("device"), start.get("compiled"))


def _checkpoint_bytes(config: RunConfig) -> int:
    """A weight and its two moments take 12 bytes. Muon keeps one moment for the layers' matrices."""
    model, vocab_size = config.nexa.model, vocabulary(config)
    total = model_sizes(model, vocab_size).total
    embeddings = vocab_size * model.hidden_size * (1 if model.tie_word_embeddings else 2)
    return 12 * total - 4 * (total - embeddings) * config.nexa.optimizer._uses_muon


def _checkpoints_at_most(config: RunConfig, seconds: float) -> int:
    """The latest, the one being written, milestones, the best, and the one from before the decay."""
    nexa, policy = config.nexa, config.nexa.checkpoint
    milestones, scheduled = (nexa.steps // every if every else 0 for every in (policy.milestone_every, policy.every))
    if policy.keep_best and nexa.eval.every:  # each evaluation may find a new best
        scheduled = max(scheduled, nexa.steps // nexa.eval.every)
    stable, timed = nexa.schedule.name == "wsd", int(seconds / 60 / policy.minutes) if policy.minutes else 0
    return min(policy.keep + 1 + policy.keep_best, scheduled + timed + 1) + milestones + stable
