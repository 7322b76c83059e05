"""The loop over a `Session`, for programs written before `Trainer`. Nexa's own loop is in trainer.py."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NoReturn

from nexa_ds.cluster.ranks import World
from nexa_ds.cluster.stopping import Stop, StopRequest
from nexa_ds.config import RunConfig
from nexa_ds.errors import EXIT_INTERRUPTED, NexaError
from nexa_ds.session.request import Request
from nexa_ds.session.session import Session
from nexa_ds.session.startup import _announce_end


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
    """Train on this rank until done or stopped, and return the exit status."""
    with ExitStack() as stack:
        session = Session(request, config, world, stop, stack, fail)
        state, reason = session._opened.start.progress, Stop.NONE
        if state.step < session.last_step:
            reason = train(session)
            state = session.learner.progress
        _announce_end(session._opened, state, reason)
        return EXIT_INTERRUPTED if state.step < session.last_step else 0
