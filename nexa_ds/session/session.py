"""A run driven stage by stage, for programs written before `Trainer`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

from nexa_ds.cluster.process import _Process
from nexa_ds.cluster.ranks import World
from nexa_ds.cluster.stopping import Stop, StopRequest
from nexa_ds.config import RunConfig
from nexa_ds.dispatch.order import Step
from nexa_ds.errors import NexaError
from nexa_ds.session.extensions import _Extensions
from nexa_ds.session.learner import Learner
from nexa_ds.session.request import Request
from nexa_ds.session.run import _Run
from nexa_ds.session.startup import _open_run


class Session:
    """The stages of `Trainer.train_step` as methods. Closing `stack` ends the run, and `fail` ends the process."""

    def __init__(
        self,
        request: Request,
        config: RunConfig,
        world: World,
        stop: StopRequest,
        stack: ExitStack,
        fail: Callable[[NexaError], NoReturn],
    ) -> None:
        none = _Extensions(None, {}, {})
        self._opened = opened = _open_run(request, none.recorded_in(config), world, _Process(stop, fail), stack)
        self.run, self.config, self.recorder = opened.out, opened.start.config, opened.recorder
        self.first_step, self.last_step = opened.start.progress.step + 1, opened.last_step
        if self.first_step <= self.last_step:
            self._run = run = _Run(opened, none, stack)
            self.feed, self.engine, self.saver, self.steering = run.feed, run.engine, run.saver, run.steering
            self.learner = Learner(run.engine, opened.start, world.team.rank, opened.watchdog.tick)
            run.resume_clocks()

    def learn(self, step: Step) -> dict[str, Any]:
        with self._current().profiled(step.number):
            with self._run.out_of_memory.handled(step.number):
                sums = self.learner.accumulate(step, self._run.shaper.micro_batches(step.chunks))
            self.saver.hold()
            return self.learner.update(step, sums)

    def conclude(self, step: Step, metrics: dict[str, Any]) -> tuple[Stop, bool]:
        agreed = self._current().log_and_agree(step, metrics)
        return agreed.stop, agreed.save_is_due

    def evaluation_is_due(self, step: int, stop: Stop) -> bool:
        return self._run.evaluation_is_due(step, stop)

    def evaluate(self, step: int) -> None:
        self._current().evaluate(step)
        self.learner.progress = self._run.state

    def save(self) -> None:
        self._current().save()

    def _current(self) -> _Run:
        self._run.state = self.learner.progress
        return self._run
