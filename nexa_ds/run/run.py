"""Build the parts that `Trainer.train_step` calls: the dataloader, engine, shaper and checkpoint writer."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from nexa_ds.batching.packing import MicroBatch, pack
from nexa_ds.checkpoint.choice import intact_manifests
from nexa_ds.checkpoint.restore import resumed_state
from nexa_ds.checkpoint.retention import comparable_losses
from nexa_ds.checkpoint.saver import Saver
from nexa_ds.checkpoint.store import checkpoints_of, mark_diverged, read_manifest
from nexa_ds.checkpoint.tensors import RangeReader, RankFiles
from nexa_ds.cluster.ranks import Ranks
from nexa_ds.cluster.stopping import Stop
from nexa_ds.corpus.chunks import Chunk
from nexa_ds.dispatch.dataloader import DataLoader
from nexa_ds.dispatch.order import Shuffled, Step
from nexa_ds.dispatch.schedule import shares_text, step_sizes
from nexa_ds.engine.engine import Engine
from nexa_ds.engine.monitor import Monitors
from nexa_ds.errors import NexaError
from nexa_ds.model.routing import ownership
from nexa_ds.optim.schedule import decay_start
from nexa_ds.planning.length import repetition_warning
from nexa_ds.run.autotune import Autotuner
from nexa_ds.run.continuation import continued_start, with_its_stage
from nexa_ds.run.extensions import Extensions, measure_probe, run_scorers
from nexa_ds.run.out_of_memory import OutOfMemory
from nexa_ds.run.progress import Progress
from nexa_ds.run.recovery import discard_after, divergence_message, rollback_point, safer_rate
from nexa_ds.run.starting_point import StartingPoint
from nexa_ds.run.startup import OpenRun, check_kernels, check_memory
from nexa_ds.run.summary import run_epochs, run_summary
from nexa_ds.run.validation import Validation
from nexa_ds.telemetry.logs import read_log
from nexa_ds.telemetry.probes import profiled


class _Agreement(NamedTuple):
    """A step's metrics with its timings, and what all ranks do next."""

    metrics: dict[str, Any]
    stop: Stop
    save_is_due: bool
    roll_back_to: Path | None = None


class Run:
    """The parts of a run in progress on one rank, and its `state`. Closing `resources` ends their threads."""

    def __init__(self, opened: OpenRun, extensions: Extensions, resources: ExitStack) -> None:
        self.opened, self.start, self._evaluations = opened, opened.start, extensions.evaluations
        start, world, recorder = opened.start, opened.world, opened.recorder
        config, nexa, corpus = start.config, start.config.nexa, start.corpus
        self._nexa, self._recorder = nexa, recorder
        self._save_is_owed, self._evaluation_seconds = False, 0.0
        if restarts := int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
            recorder.event("restart", f"Restart {restarts}, after a rank failed.")
        cluster = check_memory(opened)

        self._resources = resources
        self._open_dataloader()
        self._validation = Validation(opened)

        owned, kernels = ownership(corpus.domains, start.experts, nexa.model.num_experts), check_kernels(opened)
        added = extensions.optimizer, extensions.extra_losses
        self.engine = Engine(config, opened.precision, world.device, corpus.tokenizer.end_id, owned, kernels, *added)
        opened.watchdog.tick()
        self.state = _load_state(self.engine, start)

        recorder.monitor = resources.enter_context(closing(Monitors(config, opened.out))).write
        saving, description = Ranks("saving"), start.description(opened.out) | {"shapes": self.engine.shapes}
        description["skipped_validation"] = self._validation.skipped
        self.saver = Saver(
            opened.out, nexa.checkpoint, saving, corpus.tokenizer, description, self.state.step, self._report_save
        )
        unvalidated = self._validation.unvalidated
        self.parent_is_unscored = (
            bool(start.init_from)
            and not self.state.step
            and world.team.from_first(lambda: not any(read_log(opened.out, "evals")))
        )
        facts = {"launched": opened.process.stop.started, "ranks": world.team.size, "device": world.device.type}
        facts |= {"compiled": self.engine.compiled}
        recorder.event("start", run_summary(start, world, self.engine, opened.precision, unvalidated), None, **facts)
        if warning := repetition_warning(run_epochs(start), nexa.data.repeat):
            recorder.event("data", warning)
        keeps_pages = opened.process.keep_freed_pages(world.device, resources)
        self.steering = Autotuner(config, world, cluster, opened.precision, self.feed, recorder)
        self.shaper = self.steering.shaper
        resources.callback(self.steering.probes.close)
        self.out_of_memory = OutOfMemory(opened, cluster, self.shaper, keeps_pages, partial(self.save, wait=True))
        resources.callback(self.out_of_memory.close)
        if not opened.process.is_ours:  # the process outlives the run, and no watchdog may end a hang
            for team in (world.team, saving):
                team.time_out_after(nexa.guard.collective_timeout_seconds)
            resources.callback(self.free, saving)
        if nexa.guard.max_rollbacks and not self.state.step:  # so that there is always a step to go back to
            self.saver.saved_step = -1
            self.save(wait=True)
        self._pause_clocks()

    def next_batch(self) -> Step:
        """Take the next global batch. If any rank cannot read its share, all save the last finished step and stop."""
        team, batch, failure = self.opened.world.team, None, None
        try:
            batch = next(self.dataloader)
        except NexaError as error:
            failure = error
        if team.sum(torch.tensor([float(bool(failure))])).item():
            failure = next(filter(None, team.gather(failure)))
            self.save(wait=True)
            raise type(failure)(f"{failure} The run is saved at step {self.state.step}, and the same command resumes.")
        return cast(Step, batch)

    def packed(self, micro_batches: Sequence[Sequence[Chunk]], training: bool = True) -> Iterator[MicroBatch]:
        """Pack each micro-batch as the engine asks for it."""
        rank, parts = self.opened.world.team.rank, self._nexa.sequence_parallel
        return _packed(micro_batches, self.engine, rank, parts, self.opened.watchdog.tick, training)

    def profiled(self, step: int) -> AbstractContextManager[None]:
        return profiled(step in self._nexa.profile_steps, self.opened.out, step, self.opened.world.team.rank)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Run the watchdog and the step's clock. Time that the caller takes between steps is no hang, and no step."""
        self.resume_clocks()
        yield
        self._pause_clocks()

    def log_and_agree(self, batch: Step, metrics: dict[str, Any], may_roll_back: bool = False) -> _Agreement:
        """Log a step, tune the next, and agree on whether to stop or save. Raises if the run has diverged."""
        mixtures, nexa = self.start.mixtures, self._nexa
        if batch.number in mixtures.phases:
            shares = shares_text(self.start.corpus.domains, mixtures.at(batch.number))
            message = f"Phase {mixtures.phase_at(batch.number)} begins at step {batch.number}: {shares}."
            self._recorder.event("phase", message, batch.number)
        needed = self.steering.step_seconds + self.saver.expected_seconds + self._evaluation_seconds
        flags = self.opened.process.stop.reason(needed), self.saver.is_overdue(), self.saver.has_failed()
        reports = self.steering.log_and_tune(batch, metrics, self.engine.clock, flags)
        history = self.state.history
        if history.skips:
            self._recorder.event("skip", f"Step {batch.number} was skipped: {history.skips[-1]}.")
        if any(report.save_failed for report in reports):
            self.saver.finish()
        health, is_guarded = self.state.health, bool(nexa.guard.loss_spike)
        is_lost = health.has_diverged and (health.bad_steps >= nexa.guard.max_skips or batch.number == nexa.steps)
        if len(history.skips) >= nexa.guard.max_skips or (is_guarded and is_lost):
            return _Agreement(metrics | self.steering.timings, Stop.NONE, False, self._way_back(may_roll_back))
        is_failing = bool(history.skips or (is_guarded and health.bad_steps))
        due = self._save_is_owed or self.saver.is_due(batch.number) or any(report.save_overdue for report in reports)
        self._save_is_owed = due and is_failing  # weights that make steps fail must not push a good save out
        is_stable = batch.number == decay_start(nexa)  # a longer run or an anneal goes on from here
        stop = Stop(int(max(report.stop for report in reports)))
        return _Agreement(metrics | self.steering.timings, stop, (due and not is_failing) or is_stable)

    def roll_back(self, checkpoint: Path) -> None:
        """Go on from an earlier checkpoint, with a lower learning rate."""
        run, start, state, manifest = self.opened.out, self.start, self.state, read_manifest(checkpoint)
        rate = safer_rate(start, state, manifest)
        with self.opened.watchdog.paused():
            self.opened.world.team.from_first(lambda: discard_after(run, manifest["step"]))
            earlier, _ = continued_start(manifest, start.config, start.corpus, run, rate)
            earlier = replace(earlier, sources=resumed_state(checkpoint, manifest, self.opened.world.team, RankFiles()))
            progress = replace(earlier.progress, rollbacks=state.rollbacks + 1)
            self.start = with_its_stage(replace(earlier, progress=progress, data_names=start.data_names), manifest, run)
            self.state = _load_state(self.engine, self.start)
        self.saver.description |= self.start.description(run)
        self.saver.saved_step, self._recorder.step, self._save_is_owed = progress.step, progress.step, False
        self.feed.close()
        self._open_dataloader()
        self.steering.use(self.feed)
        self.steering.restart_clock()
        self._recorder.event(
            "rollback",
            f"Diverged by step {state.step}. Rollback {progress.rollbacks} of {self._nexa.guard.max_rollbacks}: "
            f"going on from step {progress.step}, with a peak learning rate of {rate:g}.",
        )

    def evaluation_is_due(self, step: int, stop: Stop) -> bool:
        every = self._nexa.eval.every
        return step == self.opened.last_step or bool(every and step % every == 0 and not stop)

    def evaluate(self, step: int) -> dict[str, Any]:
        """Measure validation loss and the user's own evaluations. Logs and returns the line for evals.jsonl."""
        started = time.monotonic()
        evaluation = self._validation.measure(self)
        self.state = _with_val_loss(self.state, self.start, evaluation["val_loss"])
        try:
            for name, own in self._evaluations.items():
                evaluation.setdefault("custom", {})[name] = measure_probe(name, own, partial(run_scorers, self))
        except Exception:  # the weights are sound, so a fault in the user's code must cost no steps
            self._recorder.record_evaluation(step, evaluation)
            self.save()
            raise
        self._recorder.record_evaluation(step, evaluation)
        self._evaluation_seconds = seconds = time.monotonic() - started
        self._recorder.event("evaluation", f"Evaluated step {step} in {seconds:.1f} s", seconds=round(seconds, 3))
        self.steering.restart_clock()
        return evaluation

    def is_best_so_far(self) -> bool:
        """Whether the step that was just evaluated is better than every checkpoint, and so must become one."""
        loss, step = self.state.val_loss, self.state.step
        if loss is None or not self._nexa.checkpoint.keep_best:
            return False
        self.saver.finish()
        own = self.saver.description | {"step": step}

        def beats_all() -> bool:
            kept = intact_manifests(checkpoints_of(self.opened.out).values())
            return loss < min(comparable_losses(kept, own).values(), default=math.inf)

        return self.opened.world.team.from_first(beats_all)

    def save(self, wait: bool = False) -> None:
        """Start writing a checkpoint of the current state, unless it is saved already."""
        self.opened.watchdog.tick()
        self.saver.save(self.state.step, self.engine.owned(), asdict(self.state))
        if wait:
            self.saver.finish()

    def resume_clocks(self) -> None:
        self.opened.watchdog.tick()
        self.steering.leave_out(time.perf_counter() - self._paused_at)

    def _open_dataloader(self) -> None:
        start, nexa = self.start, self._nexa
        histories = [start.reading.histories[name] for name in start.corpus.domains]
        read = Shuffled(start.corpus.split("train", nexa.batch.seq_len), nexa.seed, histories)
        steps, sizes = range(start.progress.step + 1, self.opened.last_step + 1), partial(step_sizes, nexa.batch)
        self.feed = DataLoader(read, start.shares, sizes, start.progress.cursor, steps, start.reading.phases)
        self.dataloader = iter(self._resources.enter_context(closing(self.feed)))

    def _way_back(self, may_roll_back: bool) -> Path:
        """The checkpoint that a diverged run rolls back to. If it may not, raises an error that says how to recover."""
        run, team, health = self.opened.out, self.opened.world.team, self.state.health
        self.saver.finish()
        with self.opened.watchdog.paused():
            if may_roll_back and (point := team.from_first(lambda: rollback_point(run, self.start, self.state))):
                return point
            if health.has_diverged:
                team.from_first(lambda: mark_diverged(run, health.healthy_step))
            message = team.from_first(lambda: divergence_message(run, self.start, self.state))
        self._recorder.event("diverged", message)
        raise NexaError(message)

    def _pause_clocks(self) -> None:
        self.opened.watchdog.pause()
        self._paused_at = time.perf_counter()

    def _report_save(self, step: int, seconds: float) -> None:
        self._recorder.event("checkpoint", f"Saved step {step} in {seconds:.1f} s", step)

    def free(self, saving: Ranks) -> None:
        with suppress(NexaError, RuntimeError):  # only after another error, which is the one to report
            self.saver.finish()
        saving.close()
        self.engine.free()
        vars(self).clear()  # a notebook keeps the latest traceback, and with it this object


def _load_state(engine: Engine, start: StartingPoint) -> Progress:
    """Load the starting weights and optimizer state into the engine, and return the rest of the state."""
    engine.load(start.sources, start.progress.updates)
    if isinstance(weights := start.sources["weight"], RangeReader):
        weights.close()
    engine.loss_scale = start.progress.loss_scale
    return replace(start.progress, loss_scale=engine.loss_scale)


def _packed(
    micro_batches: Sequence[Sequence[Chunk]],
    engine: Engine,
    rank: int,
    sequence_parallel: int,
    tick: Callable[[], None],
    training: bool,
) -> Iterator[MicroBatch]:
    """Pack micro-batches one at a time, with a `tick` for the watchdog before each."""
    for chunks in micro_batches:
        tick()
        round_up = engine.padded_length if training else None
        yield pack(chunks, engine.device, rank % sequence_parallel, sequence_parallel, round_up)


def _with_val_loss(state: Progress, start: StartingPoint, loss: float | None) -> Progress:
    finite = loss if loss is not None and math.isfinite(loss) else None
    return replace(
        state, val_loss=finite, health=state.health.validated(state.step, finite, start.corpus.tokenizer.size)
    )
