"""Go back to an earlier checkpoint: which one, with which settings, and what becomes of the later ones."""

import json
import shlex
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.manifest import Manifest, TrainState, read_manifest
from nexa_ds.checkpoint.retention import is_rollback_point
from nexa_ds.checkpoint.store import checkpoints_of, delete_checkpoint, find_damage, has_diverged, mark_diverged
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.optim.guard import diagnosis, lower_rate
from nexa_ds.optim.schedule import warm_rate
from nexa_ds.run.position import Start, at_checkpoint
from nexa_ds.storage.files import unused_name
from nexa_ds.telemetry import logs

_STEP_SIZE = ("nexa.optimizer.", "gradient_clipping", "nexa.reference_width")


def last_healthy(run: Path, step: int, suits: Callable[[Manifest], bool] = lambda manifest: True) -> Path | None:
    """The newest intact checkpoint up to `step` that has not diverged."""
    for own, directory in reversed(checkpoints_of(run).items()):
        if (
            own <= step
            and not has_diverged(directory)
            and not find_damage(directory)
            and suits(read_manifest(directory))
        ):
            return directory
    return None


def is_lost(state: TrainState, nexa: Nexa) -> bool:
    """Whether training cannot go on from here: it has skipped too many steps in a row, or has diverged for too long."""
    guard, health = nexa.guard, state.health
    is_beyond_hope = health.has_diverged and (health.bad_steps >= guard.max_skips or state.step == nexa.steps)
    return len(state.history.skips) >= guard.max_skips or bool(guard.loss_spike and is_beyond_hope)


def rolled_back(run: Path, start: Start, state: TrainState) -> Start | None:
    """Go back to a healthy checkpoint, if a rollback is left, and delete the checkpoints and log lines after it.

    Saves by the clock or a signal do not count, as other jobs lack them.
    """
    if state.rollbacks >= start.config.nexa.guard.max_rollbacks:
        return None
    if not (point := last_healthy(run, state.health.healthy_step, lambda own: is_rollback_point(own, start.record))):
        return None
    rate = _safer_rate(start, state, read_manifest(point))
    earlier = at_checkpoint(point, start.config, start.corpus, run, start.record.corpus.names, rate)
    for step, directory in reversed(checkpoints_of(run).items()):
        if step > earlier.state.step:
            delete_checkpoint(directory)
    logs.rewind(run, earlier.state.step)
    return replace(earlier, state=replace(earlier.state, rollbacks=state.rollbacks + 1))


def _safer_rate(start: Start, state: TrainState, healthy: Manifest | None) -> float:
    """The peak rate for another try from the checkpoint `healthy`: its own if that was lower."""
    nexa, step = state.in_effect(start.config.nexa), state.health.healthy_step
    if healthy and healthy.step:
        own = healthy.progress.in_effect(healthy.config.nexa).optimizer.lr
        if own < nexa.optimizer.lr:
            return own
    planned = warm_rate(nexa, step)
    reached = min(1.0, state.rate(nexa, step) / planned) if planned else 1.0  # below 1 in a warm-up
    return lower_rate(nexa.optimizer.lr, reached or 1.0, step)


def give_up(run: Path, start: Start, state: TrainState) -> str:
    """Mark the spoilt checkpoints, and say why the run has stopped. The last line is a command that recovers it."""
    health, nexa = state.health, start.config.nexa
    if health.has_diverged:
        mark_diverged(run, health.healthy_step)
    if len(state.history.skips) >= nexa.guard.max_skips and not health.has_diverged:
        cause = diagnosis(state.history, state.step)
    else:
        loss = "is not finite" if state.history.skips[-1:] == ("the loss is not finite",) else "has stayed far too high"
        cause = f"Stopped at step {state.step}: the run has diverged. Its loss {loss} since step "
        cause += f"{state.step - health.bad_steps + 1}. If you expect that, set nexa.guard.loss_spike=0."
    checkpoint = last_healthy(run, state.step)
    healthy = read_manifest(checkpoint) if checkpoint else None
    settings = _settings_that_worked(start, healthy) or {"nexa.optimizer.lr": _safer_rate(start, state, healthy)}
    sets = [word for key, value in settings.items() for word in ("--set", f"{key}={_as_typed(value)}")]
    if healthy:
        remedy = f"The last healthy checkpoint is step {healthy.step}. To go on from it:"
        flags = ["--out", str(run), *sets, "--allow-changes"]
    elif not checkpoints_of(run):
        remedy, flags = "No checkpoint has been saved. To start again:", ["--out", str(run), *sets]
    else:
        remedy = "No checkpoint is healthy. To start again:"
        flags = ["--config", str(run / "config.json"), *(f"--data={path}" for path in start.corpus.paths)]
        flags += [f"--init-from={source}" for source in start.record.init_from[1:]] + ["--out", f"{run}-again", *sets]
    if nexa.optimizer.external or nexa.extra_losses:
        remedy = remedy.removesuffix(":") + ", give your script's Trainer the arguments of:"
    return f"{cause}\n{remedy}\n  {shlex.join(['nexa', 'pretrain', *flags])}"


def supersede(run: Path, step: int) -> Path:
    """Move the checkpoints after `step` out of the run's way, with a copy of its logs, into a folder like a run."""
    later = [directory for own, directory in checkpoints_of(run).items() if own > step]
    folder = unused_name(run / "superseded" / later[-1].name)
    (folder / "checkpoints").mkdir(parents=True)
    for file in (*run.glob("*.jsonl"), *run.glob("config.json")):
        shutil.copy(file, folder)
    for directory in later:  # the newest last, so that after a kill the next job decides the same
        directory.rename(folder / "checkpoints" / directory.name)
    return folder


def _settings_that_worked(start: Start, healthy: Manifest | None) -> dict[str, Any]:
    """The optimizer's settings at the checkpoint, where they have been changed since. A lowered rate stays."""
    old, new = healthy.config.recipe() if healthy else {}, start.config.recipe()
    changed = {key: value for key, value in old.items() if key.startswith(_STEP_SIZE) and value != new[key]}
    if changed.get("nexa.optimizer.lr", 0) > new["nexa.optimizer.lr"]:
        del changed["nexa.optimizer.lr"]
    return changed


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
