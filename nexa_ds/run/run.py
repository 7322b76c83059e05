"""The parts that `Trainer.train_step` calls: the dataloader, shaper, engine, validation and checkpoint writer."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from nexa_ds.batching.packing import MicroBatch, pack
from nexa_ds.checkpoint.manifest import Manifest, TrainState
from nexa_ds.checkpoint.restore import resumed_state
from nexa_ds.checkpoint.retention import comparable_losses
from nexa_ds.checkpoint.saver import Saver
from nexa_ds.checkpoint.store import checkpoints_of, intact_manifests
from nexa_ds.checkpoint.tensors import RangeReader, RankFiles
from nexa_ds.cluster.precision import DTYPES
from nexa_ds.cluster.ranks import Ranks
from nexa_ds.cluster.stopping import Stop
from nexa_ds.config.nexa_section import UNLABELLED
from nexa_ds.corpus.chunks import Chunk
from nexa_ds.dispatch.dataloader import DataLoader
from nexa_ds.dispatch.order import Shuffled, Step
from nexa_ds.dispatch.schedule import shares_text, step_sizes
from nexa_ds.engine.engine import Engine
from nexa_ds.engine.monitor import Monitors
from nexa_ds.errors import NexaError
from nexa_ds.model.routing import ownership
from nexa_ds.model.spec import routing_shape
from nexa_ds.optim.schedule import decay_start
from nexa_ds.planning.layout import Cluster, advice, assess
from nexa_ds.planning.length import repetition_warning
from nexa_ds.run.autotune import Autotuner
from nexa_ds.run.extensions import Extensions, measure_probe
from nexa_ds.run.job import Job
from nexa_ds.run.kernels import settle_kernels
from nexa_ds.run.out_of_memory import OutOfMemory
from nexa_ds.run.position import Start
from nexa_ds.run.recovery import give_up, rolled_back
from nexa_ds.run.summary import run_epochs, run_summary
from nexa_ds.run.validation import Validation
from nexa_ds.telemetry.logs import finite_only, read_log
from nexa_ds.telemetry.probes import device_bytes
from nexa_ds.telemetry.recorder import Report


class Run:
    """A run in progress on one rank, with its `state`. Closing `resources` ends its threads."""

    state: TrainState

    def __init__(self, job: Job, extensions: Extensions, resources: ExitStack) -> None:
        self.job, self.start, self._evaluations, self._resources = job, job.start, extensions.evaluations, resources
        start, world, recorder = job.start, job.world, job.recorder
        config, nexa, corpus = start.config, start.config.nexa, start.corpus
        self._nexa, self._recorder, self._team = nexa, recorder, world.team
        self._save_is_owed, self._evaluation_seconds = False, 0.0
        if restarts := int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
            recorder.event("restart", f"Restart {restarts}, after a rank failed.")
        cluster = _check_memory(job)
        self._open_dataloader()
        self._validation = Validation(job, self._forward)

        owned = ownership(corpus.domains, start.record.experts, routing_shape(nexa.model)[1])
        kernels = settle_kernels(job)
        general = corpus.domains.index(UNLABELLED) if nexa.data.general_share else None
        added = extensions.optimizer, extensions.extra_losses, general
        self.engine = Engine(config, job.precision, world.device, corpus.tokenizer.end_id, owned, kernels, *added)
        job.watchdog.tick()
        self._monitors = resources.enter_context(closing(Monitors(config, job.out, not world.team.rank)))
        recorder.monitor = self._monitors.write
        self._load(start, job.files)

        saving, step = Ranks("saving"), self.state.step
        self.saver = Saver(
            job.out, nexa.checkpoint, saving, corpus.tokenizer, self.engine.shapes, step, self._report_save
        )
        has_begun = step or world.team.from_first(lambda: any(read_log(job.out, "evals")))
        self.parent_is_unscored = bool(start.record.init_from) and not has_begun
        facts = {"launched": job.process.stop.started, "ranks": world.team.size, "device": world.device.type}
        summary = run_summary(start, world, self.engine, job.precision, self._validation.unvalidated)
        recorder.event("start", summary, None, **facts, compiled=self.engine.compiled, choice=kernels.outcome.stored)
        self._compilation = self.engine.compilation
        if warning := repetition_warning(run_epochs(start), nexa.data.repeat):
            recorder.event("data", warning)
        keeps_pages = job.process.keep_freed_pages(world.device, resources)
        self.autotuner = Autotuner(config, world, cluster, job.precision, self.dataloader, recorder)
        self.shaper = self.autotuner.shaper
        resources.callback(self.autotuner.probes.close)
        self.out_of_memory = OutOfMemory(job, cluster, self.shaper, keeps_pages, partial(self.save, wait=True))
        resources.callback(self.out_of_memory.close)
        if not job.process.is_ours:  # the process outlives the run, and no watchdog may end a hang
            for team in (world.team, saving):
                team.time_out_after(nexa.guard.collective_timeout_seconds)
            resources.callback(self._free, saving)
        if nexa.guard.max_rollbacks and not step:  # so that there is always a step to go back to
            self.saver.saved_step = -1
            self.save(wait=True)
        self._pause_clocks()

    def next_batch(self) -> Step:
        """Take the next global batch. If any rank cannot read its share, all save the last finished step and stop."""
        batch, failure = None, None
        try:
            batch = next(self._batches)
        except NexaError as error:
            failure = error
        if self._team.sum(torch.tensor([float(bool(failure))])).item():
            failure = next(filter(None, self._team.gather(failure)))
            self.save(wait=True)
            raise type(failure)(f"{failure} The run is saved at step {self.state.step}, and the same command resumes.")
        return cast(Step, batch)

    def packed(self, micro_batches: Sequence[Sequence[Chunk]], training: bool = True) -> Iterator[MicroBatch]:
        """Pack each micro-batch as the engine asks for it."""
        parts, round_up = self._nexa.sequence_parallel, self.engine.padded_length if training else None
        for chunks in micro_batches:
            self.job.watchdog.tick()
            yield pack(chunks, self.engine.device, self._team.rank % parts, parts, round_up)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Run the watchdog and the step's clock. Time that the caller takes between steps is no hang, and no step."""
        self.job.watchdog.tick()
        self.autotuner.leave_out(time.perf_counter() - self._paused_at)
        yield
        self._pause_clocks()

    def log_step(self, batch: Step, metrics: dict[str, Any]) -> list[Report]:
        """Log a step and tune the next. Returns every rank's report, and raises if a save has failed on any."""
        mixtures = self.start.record.corpus.mixtures
        if batch.number in mixtures.phases:
            shares = shares_text(self.start.corpus.domains, mixtures.at(batch.number))
            message = f"Phase {mixtures.phase_at(batch.number)} begins at step {batch.number}: {shares}."
            self._recorder.event("phase", message, batch.number)
        if (compilation := self.engine.compilation) != self._compilation:
            self._compilation = compilation
            self._recorder.event("kernel", f"The summary has changed:\ncompile   {compilation}", batch.number)
        needed = self.autotuner.step_seconds + self.saver.expected_seconds + self._evaluation_seconds
        flags = self.job.process.stop.reason(needed), self.saver.is_overdue(), self.saver.has_failed()
        reports = self.autotuner.log_and_tune(batch, metrics, self.engine.clock, flags)
        if skips := self.state.history.skips:
            self._recorder.event("skip", f"Step {batch.number} was skipped: {skips[-1]}.")
        if any(report.save_failed for report in reports):
            self.saver.finish()
        return reports

    def save_is_due(self, reports: Sequence[Report]) -> bool:
        """By the schedule or any rank's clock. It waits while steps fail, so that no good checkpoint is pushed out."""
        state = self.state
        is_failing = bool(state.history.skips or (self._nexa.guard.loss_spike and state.health.bad_steps))
        is_due = self._save_is_owed or self.saver.is_due(state.step) or any(report.save_overdue for report in reports)
        self._save_is_owed = is_due and is_failing
        is_stable = state.step == decay_start(self._nexa)  # a longer run or an anneal goes on from here
        return (is_due and not is_failing) or is_stable

    def roll_back(self) -> None:
        """Go on from a healthy checkpoint, with a lower rate. If the run may not, raise an error that says how to."""
        run, start, state = self.job.out, self.start, self.state
        self.saver.finish()
        with self.job.watchdog.paused():
            self.start = self._team.from_first(lambda: rolled_back(run, start, state)) or start
            if self.start is start:
                self._recorder.event("diverged", message := self._team.from_first(lambda: give_up(run, start, state)))
                raise NexaError(message)
            self._load(self.start, RankFiles())
        self.saver.saved_step, self._recorder.step, self._save_is_owed = self.state.step, self.state.step, False
        self.dataloader.close()
        self._open_dataloader()
        self.autotuner.use(self.dataloader)
        self.autotuner.restart_clock()
        self._recorder.event(
            "rollback",
            f"Diverged by step {state.step}. Rollback {self.state.rollbacks} of {self._nexa.guard.max_rollbacks}: "
            f"going on from step {self.state.step}, with a peak learning rate of {self.state.lowered_lr:g}.",
        )

    def evaluation_is_due(self, stop: Stop) -> bool:
        step, every = self.state.step, self._nexa.eval.every
        return step == self.job.last_step or bool(every and step % every == 0 and not stop)

    def evaluate(self) -> dict[str, Any]:
        """Measure validation loss and the user's own evaluations. Logs and returns the line for evals.jsonl."""
        started, state = time.monotonic(), self.state
        evaluation = self._validation.measure()
        loss = finite_only(evaluation["val_loss"])
        health = state.health.validated(state.step, loss, self.start.corpus.tokenizer.size)
        self.state = replace(state, val_loss=finite_only(evaluation.get("recall_loss", loss)), health=health)
        try:
            for name, own in self._evaluations.items():
                evaluation.setdefault("custom", {})[name] = measure_probe(name, own, self._validation.score)
        except Exception:  # the weights are sound, so a fault in the user's code must cost no steps
            self._recorder.record_evaluation(state.step, evaluation)
            self.save()
            raise
        self._recorder.record_evaluation(state.step, evaluation)
        self._evaluation_seconds = seconds = time.monotonic() - started
        self._recorder.event("evaluation", f"Evaluated step {state.step} in {seconds:.1f} s", seconds=round(seconds, 3))
        self.autotuner.restart_clock()
        return evaluation

    def is_best_so_far(self) -> bool:
        """Whether the step that was just evaluated is better than every checkpoint, and so must become one."""
        loss = self.state.val_loss
        if loss is None or not self._nexa.checkpoint.keep_best:
            return False
        self.saver.finish()

        def beats_all() -> bool:
            kept = intact_manifests(checkpoints_of(self.job.out).values())
            return loss < min(comparable_losses(kept, self._manifest()).values(), default=math.inf)

        return self._team.from_first(beats_all)

    def save(self, wait: bool = False) -> None:
        """Start writing a checkpoint of the current state, unless it is saved already."""
        self.job.watchdog.tick()
        self.saver.save(self._manifest(), self.engine.owned())
        if wait:
            self.saver.finish()

    def _manifest(self) -> Manifest:
        state, skipped = self.state, self._validation.skipped
        return Manifest(
            **dict(self.start.record),
            step=state.step,
            progress=state,
            shapes=self.engine.shapes,
            skipped_validation=skipped,
        )

    def _load(self, start: Start, files: RankFiles) -> None:
        """Load the weights and the optimizer's state into the engine, and take over the rest of the state."""
        weights = start.weights
        sources: dict[str, Any] = (
            resumed_state(weights, self._team, files) if isinstance(weights, Path) else {"weight": weights}
        )
        if start.parent:
            self.engine.load_parent(start.parent)
        self.engine.load(sources, start.state.updates)
        for reader in (sources["weight"], start.parent):
            if isinstance(reader, RangeReader):
                reader.close()
        self.engine.loss_scale = start.state.loss_scale
        self.state = replace(start.state, loss_scale=self.engine.loss_scale)
        self._monitors.go_on_from(self.state.step)

    def _forward(self, chunks: Sequence[Chunk]) -> Iterator[tuple[Sequence[Chunk], MicroBatch, Tensor, Tensor]]:
        micro_batches = self.shaper.micro_batches(chunks)
        for own, batch in zip(micro_batches, self.packed(micro_batches, training=False), strict=True):
            yield own, batch, *self.engine.evaluate(batch)

    def _open_dataloader(self) -> None:
        start, nexa, text = self.start, self._nexa, self.start.record.corpus
        order = Shuffled(
            start.corpus.split("train", nexa.batch.seq_len), nexa.seed, [text.order[name] for name in text.domains]
        )
        steps, sizes = range(start.state.step + 1, self.job.last_step + 1), partial(step_sizes, nexa.batch)
        self.dataloader = DataLoader(order, text.shares, sizes, start.state.cursor, steps, dict(text.phases))
        self._batches = iter(self._resources.enter_context(closing(self.dataloader)))

    def _pause_clocks(self) -> None:
        self.job.watchdog.pause()
        self._paused_at = time.perf_counter()

    def _report_save(self, step: int, seconds: float) -> None:
        self._recorder.event("checkpoint", f"Saved step {step} in {seconds:.1f} s", step)

    def _free(self, saving: Ranks) -> None:
        with suppress(NexaError, RuntimeError):  # only after another error, which is the one to report
            self.saver.finish()
        saving.close()
        self.engine.free()
        vars(self).clear()  # a notebook keeps the latest traceback, and with it this object


def _check_memory(job: Job) -> Cluster:
    """Describe the hardware by its smallest device, and warn if the run is not expected to fit."""
    world, config = job.world, job.start.config
    own = device_bytes(world.device, world.local_size), world.local_size
    memory, per_node = map(min, zip(*world.team.gather(own), strict=True))
    cluster = Cluster(world.team.size, memory, int(per_node), world.device.type, DTYPES[job.precision].itemsize)
    plan = assess(config, cluster)
    if not plan.fits:
        needs = f"This run is estimated to need {plan.peak_bytes / 2**30:.1f} GiB a device"
        job.recorder.event("memory", f"Warning: {needs}, of {memory / 2**30:.1f} GiB. {advice(config, cluster)}")
    return cluster
