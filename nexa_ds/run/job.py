"""One job's hold on a run: lock its folder, agree on the start, and log how the job ends."""

import shutil
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.manifest import TrainState
from nexa_ds.checkpoint.restore import newest_usable
from nexa_ds.checkpoint.tensors import RangeReader, RankFiles
from nexa_ds.cluster.precision import choose_precision, has_fast_bf16
from nexa_ds.cluster.process import Process, known_cause
from nexa_ds.cluster.ranks import World
from nexa_ds.cluster.stopping import Stop
from nexa_ds.cluster.watchdog import Watchdog
from nexa_ds.config import RunConfig
from nexa_ds.errors import InputError, Interrupted, NexaError
from nexa_ds.run import pending
from nexa_ds.run.corpora import Feedback
from nexa_ds.run.position import Start
from nexa_ds.run.request import Request
from nexa_ds.run.start import decide_start, take_directory
from nexa_ds.run.summary import verdict
from nexa_ds.storage.locks import exclusive
from nexa_ds.telemetry import logs
from nexa_ds.telemetry.recorder import Recorder
from nexa_ds.terminal import say

NOTES = ".notes"  # the folder where ranks leave word of a hang or an OOM
_LOCK_PATIENCE_SECONDS = 3.0  # a job that was just killed may still be dying
_REASONS = {Stop.SIGNAL: "a signal", Stop.TIME_LIMIT: "the time limit", Stop.LAUNCHER_GONE: "the launcher's exit"}


@dataclass(frozen=True)
class Job:
    """A locked run, and what is known before the model exists. A finished run needs no more than this."""

    out: Path
    start: Start
    last_step: int
    precision: str
    world: World
    process: Process
    recorder: Recorder
    watchdog: Watchdog
    files: RankFiles  # of the checkpoint, which stay open from their check until they are loaded


def open_job(request: Request, config: RunConfig, world: World, process: Process, resources: ExitStack) -> Job:
    """Lock the run's folder, and find its corpus and checkpoint. All ranks call it. Closing `resources` unlocks it."""
    out, team, nexa = request.out, world.team, config.nexa
    precision = choose_precision(config, world.device.type, all(team.gather(has_fast_bf16(world.device))))
    recorder = resources.enter_context(closing(Recorder(out, nexa.steps, team.is_first)))

    def lock() -> None:
        pending.check_run_directory(request)
        resources.enter_context(exclusive(out, _LOCK_PATIENCE_SECONDS))
        pending.record(request)
        shutil.rmtree(out / NOTES, ignore_errors=True)
        (out / NOTES).mkdir()

    def note_start_error(_: object, error: BaseException | None, __: object) -> None:
        if error and team.is_first:  # the logs stay as they were
            pending.note_failure(request, _cause(error), isinstance(error, InputError))

    def report_hang(message: str) -> None:
        say(message)
        logs.log_event(out, recorder.step, "hang", message)

    def check_stop(done: int, total: int) -> None:
        if process.stop.reason():
            raise Interrupted("Interrupted while preparing the corpus. The same command goes on from here.")

    team.from_first(lock)
    process.stop.set_time_limit(nexa.time_limit_minutes, ask_slurm=team.is_first)
    resources.push(note_start_error)
    watchdog = Watchdog(world, out / NOTES, nexa.guard.hang_seconds, report_hang, may_exit=process.is_ours)
    resources.callback(watchdog.close)
    was_saved = team.from_first(lambda: any(event["kind"] == "checkpoint" for event in logs.read_log(out, "events")))
    checkpoint = newest_usable(out, team, was_saved, partial(recorder.event, "damage"), files := RankFiles())
    with watchdog.paused():
        start = team.from_first(
            lambda: decide_start(request, config, checkpoint, world.device, Feedback(recorder.say, check_stop))
        )
        model = start.parent or start.weights
        if isinstance(model, RangeReader) and not all(team.gather((seen := min(model.paths)).exists())):
            raise InputError(
                f"Some nodes cannot see {seen.parent}. Put the model, or HF_HOME, on storage that all share."
            )
        team.from_first(lambda: take_directory(request, start))
    recorder.step, recorder.steps = start.state.step, start.config.nexa.steps
    if unchecked := [path for path, part in start.corpus.parts.items() if not part.has_checksums]:
        path = unchecked[0].parent if unchecked[0].name.startswith("part-") else unchecked[0]
        recorder.say(
            f"{path} has no checksums, so damage could go unseen. To add them: nexa verify {path} --add-checksums"
        )
    for kind, message in start.notices:
        recorder.event(kind, message)
    last_step = min(recorder.steps, request.stop_after or recorder.steps)
    return Job(out, start, last_step, precision, world, process, recorder, watchdog, files)


def announce_end(job: Job, state: TrainState, stop: Stop = Stop.NONE) -> str:
    """Log and print why training has ended, and what to do next. Returns that message."""
    step, nexa = state.step, job.start.config.nexa
    val_loss = None if job.start.record.questions else state.val_loss
    # A step's loss follows its share of general text, so the first step's is no measure of the last ones.
    health = state.health._replace(first=None) if nexa.data.general_share else state.health
    steps, worse = nexa.steps, health.worse_than_it_began(val_loss, job.start.corpus.tokenizer.size)
    if step < job.last_step:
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
        lines = job.world.team.from_first(lambda: verdict(job.out, bool(job.start.record.init_from)))
        message = "\n".join([message, *lines, *(text for own, text in job.start.notices if own == "parent")])
    if kind == "done" and not worse:
        message += f"\nNext: nexa export {job.out} --out MODEL"
    job.recorder.close()
    job.recorder.event(kind, message)
    return message


def log_failure(job: Job, error: BaseException) -> None:
    """Say in events.jsonl why training has ended. Nexa's own errors reach all ranks, and any other perhaps one."""
    team = job.world.team
    if team.is_first or not (isinstance(error, NexaError) or known_cause(error)):
        with suppress(NexaError):
            place = "" if team.is_first else f"On {job.world.name(team.rank)}: "
            logs.log_event(job.out, job.recorder.step, "failed", place + _cause(error))


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, NexaError) else known_cause(error) or f"{error!r:.2000}"


def latest_metrics(job: Job) -> dict[str, Any]:
    """Read back what `train_step` returned for the step that the run was saved at."""
    step = job.start.state.step

    def read() -> dict[str, Any]:
        lasts = (islice(logs.rows_backwards(job.out / f"{name}.jsonl"), 1) for name in ("metrics", "evals"))
        rows = (row for last in lasts for row, _ in last if row["step"] == step)
        return {key: value for row in rows for key, value in row.items() if key != "seconds_left"}

    return {"step": step} | job.world.team.from_first(read)
