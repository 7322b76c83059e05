"""`nexa plan`: estimate a run's time, from a datasheet or from a measured run, its disk space and its epochs."""

import json
from collections import deque
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from nexa_ds.arguments import split_step
from nexa_ds.cluster.datasheets import Gpu
from nexa_ds.config import RunConfig, parse_config
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.schedule import learned_domains, mixtures_of, step_sizes
from nexa_ds.errors import InputError
from nexa_ds.hf.hub import is_hub_name
from nexa_ds.ingest.locate import check_tokenizer, locate_corpus, passing_notice
from nexa_ds.ingest.prepare import Options
from nexa_ds.model.spec import model_sizes, pays_to_compile
from nexa_ds.planning.layout import FULL_SPEED_TOKENS
from nexa_ds.planning.length import count_epochs, fitted, repetition_warning, suggest_recipe, tokens_by_step
from nexa_ds.planning.memory import vocabulary
from nexa_ds.storage.scratch import scratch_folder
from nexa_ds.telemetry.logs import read_log
from nexa_ds.tokenizer.tokenizer import load_tokenizer

ASSUMED_MFU = 0.25
_FEWEST_STEPS, _WARM_UP_STEPS, _MOST_STEPS = 5, 25, 1000


class _Pace(NamedTuple):
    """What one rank computes in a second, and the seconds that a job spends outside its steps."""

    flops: float
    start_seconds: float = 0.0
    evaluation_seconds: float | None = None  # without a measurement, it is that of the forward passes


class _Measured(NamedTuple):
    """A run's settings and speed. Older logs do not say what it ran on or whether it compiled."""

    config: RunConfig
    pace: _Pace
    ranks: int
    steps: int
    mfu: float
    device: str | None
    compiled: bool | None


def data_report(
    config: RunConfig, name: str, data: Sequence[str], source: Path | None, open_keys: Collection[str]
) -> tuple[RunConfig, dict[str, Any]]:
    """Count the text, and return the config as fitted to it. Raw files are prepared in a temporary folder."""
    nexa = config.nexa
    tokenizer = str(source if is_hub_name(source) else split_step(source)[0].resolve()) if source else None
    with scratch_folder() as scratch:
        options = Options(tokenizer=tokenizer, vocab_size=nexa.data.vocab_size, benchmarks=tuple(nexa.eval.benchmarks))
        corpus = Corpus(locate_corpus(data, scratch, options, passing_notice))
        if tokenizer:
            check_tokenizer(corpus.paths, load_tokenizer(tokenizer), source)
        vocab_size, sizes = nexa.model.vocab_size or corpus.tokenizer.size, corpus.split("train", 1).tokens
        config = fitted(config, open_keys, corpus, bool(source))
    if (added := nexa.model.added) and added.routed and not added.parent.digest:  # each domain will have an expert
        names = learned_domains(nexa, corpus.domains, sizes)
        experts = [{"domain": name, "width": nexa.model.moe_intermediate_size} for name in names]
        config = config.updated({"nexa.model.added.experts": experts})
    nexa = config.nexa
    epochs = count_epochs(nexa, mixtures_of(nexa, corpus.domains, sizes), corpus.domains, sizes)
    report = {
        "corpus_tokens": sum(sizes),
        "epochs": epochs.overall,
        "epochs_by_domain": epochs.by_domain,
        "suggestion": suggest_recipe(nexa, epochs, name, bool(source), vocab_size)._asdict(),
        "warnings": list(filter(None, [repetition_warning(epochs, nexa.data.repeat)])),
    }
    return config.updated({"nexa.model.vocab_size": vocab_size}), report


def cost_report(
    config: RunConfig, ranks: int, speed: _Measured | tuple[Gpu, float] | None, domains: int
) -> dict[str, Any]:
    """`speed` is a measured run, or a GPU and the MFU to assume. Without either, the time is unknown."""
    seconds, mfu, basis = None, None, "To learn a CPU's speed, train with --stop-after 20, and pass --from-run RUN."
    if isinstance(speed, _Measured):
        seconds, mfu, basis = _seconds(config, speed.pace, ranks), speed.mfu, _basis(config, ranks, speed)
    elif speed:
        gpu, mfu = speed
        if not 0.0001 <= mfu <= 1:
            raise InputError(f"--mfu is {mfu:g}. Give a fraction from 0.0001 to 1, such as 0.3.")
        seconds = _seconds(config, _Pace(mfu * gpu.flops), ranks, domains)
        basis = (
            f"This assumes {mfu:.0%} MFU of the {gpu.name}'s {gpu.flops / 1e12:,.0f} TFLOP/s, which is a guess: small "
            "models and batches reach less. To measure it, train with --stop-after 20, and pass --from-run RUN."
        )
        if (share := config.nexa.batch.tokens // ranks) < FULL_SPEED_TOKENS:
            basis += f" Warning: a GPU gets only {share:,} tokens a step, so expect far less than that MFU."
    each, count = _checkpoint_bytes(config), _checkpoints_at_most(config, seconds or 0)
    return {
        "steps": config.nexa.steps,
        "tokens": round(tokens_by_step(config.nexa.batch, config.nexa.steps)),
        "hours": seconds and seconds / 3600,
        "gpu_hours": seconds and seconds / 3600 * ranks,
        "mfu": mfu,
        "basis": basis,
        "checkpoint_bytes": each,
        "checkpoint_space_bytes": each * count,
    }


def _basis(config: RunConfig, ranks: int, measured: _Measured) -> str:
    """Say what was measured, and where the planned run differs in a way that changes its speed."""
    old, new = measured.config.nexa, config.nexa
    text = f"This is the pace of {measured.steps:,} steps on {measured.ranks} rank(s), at {measured.mfu:.0%} MFU"
    text += ", in that run's layout, with one start-up and every evaluation."
    others = {
        "number of ranks": ranks != measured.ranks,
        "model": old.model.model_dump(exclude={"vocab_size"}) != new.model.model_dump(exclude={"vocab_size"}),
        "batch": (old.batch.tokens, old.batch.seq_len) != (new.batch.tokens, new.batch.seq_len),
    }
    if changed := " and ".join(name for name in others if others[name]):
        text += f" It assumes the same MFU with another {changed}."
    if new.compile is not False and not measured.compiled and pays_to_compile(new) and not pays_to_compile(old):
        text += " The longer run will compile, and so be faster. To measure that, use --stop-after 20, not --steps 20."
    return text


def _token_flops(config: RunConfig, seq_len: int | None = None) -> int:
    return model_sizes(config.nexa.model, vocabulary(config)).flops(1, seq_len or config.nexa.batch.seq_len)


def _seconds(config: RunConfig, pace: _Pace, ranks: int, domains: int = 1) -> float:
    nexa, token_seconds = config.nexa, _token_flops(config) / (pace.flops * ranks)
    evaluations = -(-nexa.steps // nexa.eval.every) if nexa.eval.every else 1
    forward = domains * nexa.eval.sample_tokens(domains) * token_seconds / 3
    training = tokens_by_step(nexa.batch, nexa.steps) * token_seconds
    return pace.start_seconds + training + evaluations * (pace.evaluation_seconds or forward)


def measure_run(run: Path) -> _Measured:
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
    total = model_sizes(model, vocab_size).trained
    embeddings = 0 if model.added else vocab_size * model.hidden_size * (1 if model.tie_word_embeddings else 2)
    return 12 * total - 4 * (total - embeddings) * config.nexa.optimizer.uses_muon


def _checkpoints_at_most(config: RunConfig, seconds: float) -> int:
    """The latest, the one being written, milestones, the best, and the one from before the decay."""
    nexa, policy = config.nexa, config.nexa.checkpoint
    milestones, scheduled = (nexa.steps // every if every else 0 for every in (policy.milestone_every, policy.every))
    if policy.keep_best and nexa.eval.every:  # each evaluation may find a new best
        scheduled = max(scheduled, nexa.steps // nexa.eval.every)
    stable, timed = nexa.schedule.name == "wsd", int(seconds / 60 / policy.minutes) if policy.minutes else 0
    return min(policy.keep + 1 + policy.keep_best, scheduled + timed + 1) + milestones + stable
