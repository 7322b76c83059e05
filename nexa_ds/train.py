"""The training loop."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NoReturn

from nexa_ds.cluster.ranks import World
from nexa_ds.cluster.stopping import Stop, StopRequest
from nexa_ds.config import RunConfig
from nexa_ds.errors import EXIT_INTERRUPTED, NexaError
from nexa_ds.session.request import Request
from nexa_ds.session.session import Session

_REASONS = {Stop.SIGNAL: "a signal", Stop.TIME_LIMIT: "the time limit", Stop.LAUNCHER_GONE: "the launcher's exit"}


def train(session: Session) -> Stop:
    """Take steps to the last one, or until the ranks agree to stop. Either way the state is saved."""
    stop = Stop.NONE
    for step in session.feed:
        metrics = session.learn(step)
        stop, save_is_due = session.conclude(step, metrics)
        if session.evaluation_is_due(step.number, stop):
            session.evaluate(step.number)
        if stop:
            break
        if save_is_due:
            session.save()
    session.save()
    session.saver.finish()
    return stop


def pretrain(
    request: Request, config: RunConfig, world: World, stop: StopRequest, fail: Callable[[NexaError], NoReturn]
) -> int:
    """One rank's whole job. Returns its exit status."""
    with ExitStack() as stack:
        session = Session(request, config, world, stop, stack, fail)
        reached, reason = session.first_step - 1, Stop.NONE
        if reached < session.last_step:
            reason = train(session)
            reached = session.learner.progress.step
        session.recorder.close()
        if reached < session.last_step:
            session.recorder.event(
                "stop", f"Stopped by {_REASONS[reason]} and saved at step {reached}. The same command resumes."
            )
            return EXIT_INTERRUPTED
        if reached < config.nexa.steps:
            session.recorder.event(
                "pause", f"Paused and saved at step {reached} of {config.nexa.steps}. Resume without --stop-after."
            )
        else:
            session.recorder.event("done", f"Finished at step {reached}. Next: nexa export {request.out} --out MODEL")
        return 0
