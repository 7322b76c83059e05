"""Open a run directory before the model is built: lock it, find where training starts, and check the hardware."""

from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, cast

from nexa_ds.cluster.precision import DTYPES, choose_precision, has_fast_bf16
from nexa_ds.cluster.process import Process, known_cause
from nexa_ds.cluster.ranks import World
from nexa_ds.cluster.stopping import Stop
from nexa_ds.cluster.watchdog import Watchdog
from nexa_ds.config import RunConfig
from nexa_ds.engine.kernel_choice import KernelChoice, choose_kernels
from nexa_ds.errors import InputError, NexaError
from nexa_ds.planning.layout import Cluster, advice, assess
from nexa_ds.run import pending
from nexa_ds.run.ending import verdict
from nexa_ds.run.origin import NOTES, clear_notes, find_starting_point
from nexa_ds.run.progress import Progress
from nexa_ds.run.request import Request
from nexa_ds.run.starting_point import StartingPoint
from nexa_ds.storage.locks import exclusive
from nexa_ds.telemetry import logs
from nexa_ds.telemetry.probes import device_bytes
from nexa_ds.telemetry.recorder import Recorder
from nexa_ds.terminal import say

_LOCK_PATIENCE_SECONDS = 3.0  # a job that was just killed may still be dying
_REASONS = {Stop.SIGNAL: "a signal", Stop.TIME_LIMIT: "the time limit", Stop.LAUNCHER_GONE: "the launcher's exit"}


@dataclass(frozen=True)
class OpenRun:
    """A locked run directory, and what is known before the model exists. A finished run needs no more than this."""

    out: Path
    start: StartingPoint
    last_step: int
    precision: str
    world: World
    process: Process
    recorder: Recorder
    watchdog: Watchdog


def open_run(request: Request, config: RunConfig, world: World, process: Process, resources: ExitStack) -> OpenRun:
    """Lock the run directory, and find its corpus and checkpoint. Closing `resources` unlocks it."""
    out, team, nexa = request.out, world.team, config.nexa
    precision = choose_precision(config, world.device.type, all(team.gather(has_fast_bf16(world.device))))
    recorder = resources.enter_context(closing(Recorder(out, nexa.steps, team.is_first)))
    team.from_first(lambda: pending.check_run_directory(request))
    team.from_first(lambda: resources.enter_context(exclusive(out, _LOCK_PATIENCE_SECONDS)))
    team.from_first(lambda: pending.record(request))
    process.stop.set_time_limit(nexa.time_limit_minutes, ask_slurm=team.is_first)
    team.from_first(lambda: clear_notes(out))

    def note_start_error(_: object, error: BaseException | None, __: object) -> None:
        if error and team.is_first:  # the logs stay as they were
            pending.note_failure(out, _cause(error), isinstance(error, InputError))

    resources.push(note_start_error)

    def report_hang(message: str) -> None:
        say(message)
        logs.log_event(out, recorder.step, "hang", message)

    watchdog = Watchdog(world, out / NOTES, nexa.guard.hang_seconds, report_hang, may_exit=process.is_ours)
    resources.callback(watchdog.close)
    start = find_starting_point(request, config, team, recorder, lambda: bool(process.stop.reason()), watchdog)
    steps = start.config.nexa.steps  # annealing sets it from the parent's checkpoint
    last_step = min(steps, request.stop_after or steps)
    return OpenRun(out, start, last_step, precision, world, process, recorder, watchdog)


def check_kernels(run: OpenRun) -> KernelChoice:
    """Choose the kernels. The first rank on each node runs the start-up check, and the others there take its result."""
    world = run.world
    first = world.hosts.index(world.hosts[world.team.rank])
    with run.watchdog.paused():  # each trial has its own time limit
        own = choose_kernels(run.start.config, run.precision, world.device) if world.team.rank == first else None
        choices = world.team.gather(own)
    for notice in dict.fromkeys(notice for choice in choices if choice for notice in choice.notices):
        run.recorder.event("kernel", notice)
    return cast(KernelChoice, choices[first])


def check_memory(run: OpenRun) -> Cluster:
    """Describe the hardware by its smallest device, and warn if the run is not expected to fit."""
    world, config = run.world, run.start.config
    own = device_bytes(world.device, world.local_size), world.local_size
    memory, per_node = map(min, zip(*world.team.gather(own), strict=True))
    cluster = Cluster(world.team.size, memory, int(per_node), world.device.type, DTYPES[run.precision].itemsize)
    plan = assess(config, cluster)
    if not plan.fits:
        needs = f"This run is estimated to need {plan.peak_bytes / 2**30:.1f} GiB a device"
        run.recorder.event("memory", f"Warning: {needs}, of {memory / 2**30:.1f} GiB. {advice(config, cluster)}")
    return cluster


def announce_end(run: OpenRun, state: Progress, stop: Stop = Stop.NONE) -> str:
    """Log and print why training has ended, and what to do next. Returns that message."""
    step, nexa = state.step, run.start.config.nexa
    steps, worse = nexa.steps, state.health.worse_than_it_began(state.val_loss, run.start.corpus.tokenizer.size)
    if step < run.last_step:
        kind, message = "stop", f"Stopped by {_REASONS[stop]} and saved at step {step}. The same command resumes."
    elif step < steps:
        kind, message = "pause", f"Paused and saved at step {step} of {steps}. Resume without --stop-after."
    elif worse:
        kind, message = "done", f"Finished at step {step}. Warning: the run ends worse than it began: {worse}. "
        message += "Try a lower nexa.optimizer.lr, or fewer steps."
    else:
        kind, message = "done", f"Finished at step {step}."
    if state.health.has_diverged:
        message += f" Warning: it has diverged, and was last healthy at step {state.health.healthy_step}."
    if kind != "stop":
        lines = run.world.team.from_first(lambda: verdict(run.out, bool(run.start.init_from)))
        message = "\n".join([message, *lines, *filter(None, [run.start.parent_has_moved])])
    if kind == "done" and not worse:
        message += f"\nNext: nexa export {run.out} --out MODEL"
    run.recorder.close()
    run.recorder.event(kind, message)
    return message


def log_failure(run: OpenRun, error: BaseException) -> None:
    """Say in events.jsonl why training has ended. Nexa's own errors reach all ranks, and any other perhaps one."""
    team = run.world.team
    if team.is_first or not (isinstance(error, NexaError) or known_cause(error)):
        with suppress(NexaError):
            place = f"On {run.world.name(team.rank)}: " * (not team.is_first)
            logs.log_event(run.out, run.recorder.step, "failed", place + _cause(error))


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, NexaError) else known_cause(error) or f"{error!r:.2000}"


def latest_metrics(run: OpenRun) -> dict[str, Any]:
    """Read back what `train_step` returned for the step that the run was saved at."""
    step = run.start.progress.step

    def read() -> dict[str, Any]:
        lasts = (islice(logs.rows_backwards(run.out / f"{name}.jsonl"), 1) for name in ("metrics", "evals"))
        rows = (row for last in lasts for row, _ in last if row["step"] == step)
        return {key: value for row in rows for key, value in row.items() if key != "seconds_left"}

    return {"step": step} | run.world.team.from_first(read)
