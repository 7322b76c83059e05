"""A run in progress on one rank."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from typing import Any, NoReturn, cast

from nexa_ds.batching.schedules import step_sizes
from nexa_ds.checkpoint.saver import Saver
from nexa_ds.cluster.allocator import keep_freed_pages
from nexa_ds.cluster.ranks import Team, World
from nexa_ds.cluster.rescue import MICRO_TOKENS_CAP, RETURN_FREED_PAGES, Rescue, is_out_of_memory
from nexa_ds.cluster.stopping import Stop, StopRequest
from nexa_ds.cluster.watchdog import Watchdog
from nexa_ds.config import RunConfig
from nexa_ds.dispatch.feed import Feed
from nexa_ds.dispatch.order import Step, shuffled, validation_chunks
from nexa_ds.engine.engine import Engine
from nexa_ds.engine.kernel_choice import _choose_kernels, _KernelChoice
from nexa_ds.engine.monitor import Monitors
from nexa_ds.engine.precision import DTYPES, choose_precision, has_fast_bf16
from nexa_ds.errors import NexaError
from nexa_ds.files import exclusive
from nexa_ds.model.routing import ownership
from nexa_ds.optim.guard import diagnosis
from nexa_ds.planning.layout import Cluster, advice, assess
from nexa_ds.session.learner import Learner
from nexa_ds.session.origin import NOTES, Origin, check_run_directory, clear_notes, find_origin
from nexa_ds.session.request import Request
from nexa_ds.session.steering import Steering
from nexa_ds.session.summary import run_summary
from nexa_ds.telemetry import logs
from nexa_ds.telemetry.probes import device_bytes
from nexa_ds.telemetry.profiling import profiled
from nexa_ds.telemetry.recorder import Recorder
from nexa_ds.telemetry.terminal import say

_LOCK_PATIENCE_SECONDS = 3.0  # a job that was just killed may still be dying


class Session:
    """`stack` closes what it opens. `fail` ends the process from any thread."""

    def __init__(
        self,
        request: Request,
        config: RunConfig,
        world: World,
        stop: StopRequest,
        stack: ExitStack,
        fail: Callable[[NexaError], NoReturn],
    ) -> None:
        self.run, self._world, self._stop, team = request.out, world, stop, world.team
        self._precision = choose_precision(config, world.device.type, all(team.gather(has_fast_bf16(world.device))))
        self.recorder = stack.enter_context(closing(Recorder(self.run, config.nexa.steps, team.is_first)))
        team.from_first(lambda: check_run_directory(self.run))
        team.from_first(lambda: stack.enter_context(exclusive(self.run, _LOCK_PATIENCE_SECONDS)))
        stop.set_time_limit(config.nexa.time_limit_minutes, ask_slurm=team.is_first)
        team.from_first(lambda: clear_notes(self.run))
        self._watchdog = Watchdog(world, self.run / NOTES, config.nexa.guard.hang_seconds, self._report_hang)
        stack.callback(self._watchdog.close)
        self._save_is_owed, self._evaluation_seconds = False, 0.0
        origin = find_origin(request, config, team, self.recorder, lambda: bool(stop.reason()), self._watchdog)
        self.config = origin.config
        self.last_step = min(config.nexa.steps, request.stop_after or config.nexa.steps)
        self.first_step = origin.progress.step + 1
        if self.first_step <= self.last_step:
            self._start(origin, stack, fail)

    def _start(self, origin: Origin, stack: ExitStack, fail: Callable[[NexaError], NoReturn]) -> None:
        config, nexa, world, corpus = self.config, self.config.nexa, self._world, origin.corpus
        if restarts := int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
            self.recorder.event("restart", f"Restart {restarts}, after a rank failed.")
        self._cluster = self._check_fit()
        read = shuffled(corpus.split("train", nexa.batch.seq_len), nexa.seed)
        steps = range(self.first_step, self.last_step + 1)
        self.feed = stack.enter_context(
            closing(Feed(read, origin.shares, partial(step_sizes, nexa.batch), origin.progress.cursor, steps))
        )
        validation = corpus.split("validation", nexa.batch.seq_len)
        self._validation = validation_chunks(validation, nexa.eval.tokens_per_domain)
        owned = ownership(corpus.domains, origin.experts, nexa.model.num_experts)
        self.engine = Engine(
            config, self._precision, world.device, corpus.tokenizer.end_id, owned, self._check_kernels()
        )
        self._watchdog.tick()
        self.learner = Learner(self.engine, origin, world.team.rank, self._watchdog.tick)
        self.recorder.monitor = stack.enter_context(closing(Monitors(config, self.run))).write
        description = origin.description() | {"shapes": self.engine.shapes}
        self.saver = Saver(
            self.run,
            nexa.checkpoint,
            Team("saving"),
            corpus.tokenizer,
            description,
            origin.progress.step,
            self._report_save,
        )
        self._rescue = Rescue(self.run / NOTES, self._save_for_rescue, fail, nexa.guard.hang_seconds)
        self._watchdog.on_poll = self._rescue.join_if_started
        unvalidated = [name for name, slots in zip(corpus.domains, validation.slots, strict=True) if not slots]
        self.recorder.event("start", run_summary(origin, world, self.engine, self._precision, unvalidated))
        self._keeps_pages = world.device.type == "cpu" and RETURN_FREED_PAGES not in os.environ
        if self._keeps_pages:
            keep_freed_pages()
        self.steering = Steering(config, world, self._cluster, self._precision, self.feed, self.recorder)
        stack.callback(self.steering.probes.close)

    def learn(self, step: Step) -> dict[str, Any]:
        with profiled(step.number in self.config.nexa.profile_steps, self.run, step.number, self._world.team.rank):
            self._rescue.step_in_progress = step.number
            try:
                tally = self.learner.accumulate(step, self.steering.shaper.cut(step.chunks))
            except (RuntimeError, MemoryError) as error:
                self._rescue.join_if_started()  # this may only be the echo of another rank's restart
                if not is_out_of_memory(error):
                    raise
                tally = None
            if tally is None:  # outside the handler, whose traceback holds the activations
                self._make_room(step)
            self._rescue.step_in_progress = None
            self.saver.hold()
            return self.learner.update(step, tally)

    def conclude(self, step: Step, metrics: dict[str, Any]) -> tuple[Stop, bool]:
        """Record the step, and agree with the other ranks on whether to stop and whether a save is due."""
        needed = self.steering.step_seconds + self.saver.expected_seconds + self._evaluation_seconds
        flags = self._stop.reason(needed), self.saver.is_overdue(), self.saver.has_failed()
        reports = self.steering.conclude(step, metrics, self.engine.clock, flags)
        history = self.learner.progress.history
        if history.skips:
            self.recorder.event("skip", f"Step {step.number} was skipped: {history.skips[-1]}.")
        if any(report.save_failed for report in reports):
            self.saver.finish()
        if len(history.skips) >= self.config.nexa.guard.max_skips:
            self.saver.finish()
            self.recorder.event("diverged", diagnosis(history, step.number))
            raise NexaError(diagnosis(history, step.number))
        due = self._save_is_owed or self.saver.is_due(step.number) or any(report.save_overdue for report in reports)
        self._save_is_owed = due and bool(history.skips)  # weights that make steps fail must not push a good save out
        return Stop(int(max(report.stop for report in reports))), due and not history.skips

    def evaluation_is_due(self, step: int, stop: Stop) -> bool:
        every = self.config.nexa.eval.every
        return step == self.last_step or bool(every and step % every == 0 and not stop)

    def evaluate(self, step: int) -> None:
        started = time.monotonic()
        self.recorder.record_evaluation(step, self.learner.evaluate(self.steering.shaper.cut(self._validation)))
        self._evaluation_seconds = time.monotonic() - started
        self.steering.restart_clock()

    def save(self) -> None:
        self._watchdog.tick()
        self.saver.save(self.learner.progress.step, self.engine.owned(), asdict(self.learner.progress))

    def _check_kernels(self) -> _KernelChoice:
        """The first rank on each node runs the start-up check, and the others there take its result."""
        world = self._world
        first = world.hosts.index(world.hosts[world.team.rank])
        with self._watchdog.paused():  # each trial has its own time limit
            own = _choose_kernels(self.config, self._precision, world.device) if world.team.rank == first else None
            choices = world.team.gather(own)
        for notice in dict.fromkeys(notice for choice in choices if choice for notice in choice.notices):
            self.recorder.event("kernel", notice)
        return cast(_KernelChoice, choices[first])

    def _check_fit(self) -> Cluster:
        world = self._world
        memory, per_node = map(
            min, zip(*world.team.gather((device_bytes(world.device, world.local_size), world.local_size)), strict=True)
        )
        cluster = Cluster(world.team.size, memory, int(per_node), world.device.type, DTYPES[self._precision].itemsize)
        plan = assess(self.config, cluster)
        if not plan.fits:
            needs = (
                f"This run is estimated to need {plan.peak_bytes / 2**30:.1f} GiB a device, "
                f"of {memory / 2**30:.1f} GiB."
            )
            self.recorder.event("memory", f"Warning: {needs} {advice(self.config, cluster)}")
        return cluster

    def _make_room(self, step: Step) -> NoReturn:
        batch, tokens = self.config.nexa.batch, self.steering.shaper.largest_tokens
        where = (
            f"Out of memory on {self._world.name(self._world.team.rank)} in step {step.number}, "
            f"with micro-batches of {tokens:,} tokens."
        )
        if batch.adaptive and tokens > batch.seq_len:
            self._rescue.start({MICRO_TOKENS_CAP: str(tokens - 1)}, f"{where} Going on with smaller ones.")
        if self._keeps_pages:  # gaps in a kept heap can use up the room of a step that fits
            self._rescue.start({RETURN_FREED_PAGES: "1"}, f"{where} Going on, more slowly, by returning freed memory.")
        if tokens > batch.seq_len:
            self._rescue.start({}, f"{where} Lower nexa.batch.micro_tokens, or set nexa.batch.adaptive=true.")
        self._rescue.start({}, f"{where} {advice(self.config, self._cluster)}")

    def _save_for_rescue(self, message: str) -> None:
        self.recorder.event("memory", message)
        self.save()
        self.saver.finish()
        self.recorder.close()

    def _report_save(self, step: int, seconds: float) -> None:
        self.recorder.event("checkpoint", f"Saved step {step} in {seconds:.1f} s", step)

    def _report_hang(self, message: str) -> None:
        say(message)
        logs.log_event(self.run, self.recorder.step, "hang", message)
