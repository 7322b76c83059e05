"""The training loop. Start reading at `Trainer.train_step`, which calls every stage of a step in order."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch

from nexa_ds.cluster.process import Process, place_on_cores
from nexa_ds.cluster.stopping import Stop
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.dispatch.order import Step
from nexa_ds.errors import InputError, Interrupted
from nexa_ds.model.objective import TokenOutputs, TokenSums
from nexa_ds.model.routing import TERMS
from nexa_ds.optim.guard import History, guard_at, reason_to_skip, remember
from nexa_ds.run.extensions import Extensions, Scorer
from nexa_ds.run.pending import continued
from nexa_ds.run.progress import Progress
from nexa_ds.run.registry import bring_up_to_date, open_trainers
from nexa_ds.run.request import checked_request
from nexa_ds.run.saved import parse_branch
from nexa_ds.run.starting_point import StartingPoint
from nexa_ds.run.startup import OpenRun, announce_end, latest_metrics, log_failure, open_run

if TYPE_CHECKING:
    from nexa_ds.engine.engine import Engine
    from nexa_ds.run.run import Run


class Trainer:
    """One rank's training run: the dataloader, engine, checkpoints and logs. It resumes the run in `out`, if any.

    The arguments are the flags of `nexa pretrain`, with `overrides` as {"nexa.seed": 1} or ["nexa.seed=1"], and
    `time_limit` in minutes. docs/python.md describes `optimizer`, `extra_losses` and `evaluations`. Under a launcher,
    every rank must make the same calls.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | None = None,
        data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        out: str | os.PathLike[str] | None = None,
        steps: int | None = None,
        overrides: Mapping[str, Any] | Sequence[str] | None = None,
        *,
        stop_after: int | None = None,
        init_from: str | os.PathLike[str] | None = None,
        branch_from: str | os.PathLike[str] | None = None,
        anneal: int | None = None,
        allow_changes: bool = False,
        time_limit: float | None = None,
        optimizer: Callable[..., torch.optim.Optimizer] | None = None,
        extra_losses: Mapping[str, Callable[[TokenOutputs], torch.Tensor]] | None = None,
        evaluations: Mapping[str, Callable[[Scorer], float]] | None = None,
        _process: Process | None = None,
    ) -> None:
        request = checked_request(
            config, data, out, steps, overrides, stop_after, init_from, allow_changes, time_limit, branch_from, anneal
        )
        request = continued(request)
        self._process = _process or Process.of_caller()  # the command passes its own, which Nexa may end or restart
        if not self._process.is_ours:  # the caller may change its directory between steps
            request = replace(request, out=request.out.absolute())
        self.out, self._key, self.in_call = request.out, request.out.resolve(), False
        self._stopped_at: int | None = None
        with self._process.borrowed(), torch.random.fork_rng(devices=[]), ExitStack() as resources:
            if request.branch_from:
                bring_up_to_date(parse_branch(request.branch_from)[0])
            extensions = Extensions(optimizer, extra_losses or {}, evaluations or {})
            settings = extensions.recorded_in(request.load_config(place_on_cores().size))
            if earlier := open_trainers.get(self._key):  # as when a notebook's cell runs again
                earlier.close()
            world = self._process.join(settings, resources)
            opened = open_run(request, settings, world, self._process, resources)
            self.config, self.step, self.last_step = opened.start.config, opened.start.progress.step, opened.last_step
            self.domains, self._latest = list(opened.start.corpus.domains), {"step": self.step}
            self._run: Run | None = None  # while closed
            if self.done:
                self._latest = latest_metrics(opened)
                announce_end(opened, opened.start.progress)
                return
            from nexa_ds.run import run

            self._run = run.Run(opened, extensions, resources)
            self._resources, open_trainers[self._key] = resources.pop_all(), self

    def train(self) -> dict[str, Any]:
        """Take the remaining steps, and return the last one's metrics."""
        with self._process.borrowed():
            while not self.done:
                self.train_step()
        return self._latest

    def train_step(self) -> dict[str, Any]:
        """Take one optimizer step, and return its metrics. The last step also saves and closes the run.

        After a signal, or near the time limit, it saves and raises `Interrupted`.
        """
        with self._running() as run:
            if run.parent_is_unscored:
                run.parent_is_unscored = False
                run.evaluate(0)
            # 1. Data: the global batch, which no layout changes, and then this rank's micro-batches of it.
            batch = run.next_batch()
            micro_batches = run.shaper.micro_batches(batch.chunks)
            run.state = _entering(run.state, run.start, batch.number)
            with run.profiled(batch.number):
                # 2. Gradient accumulation. The load-balancing loss uses the experts' load in the previous step.
                expert_load, loss_weights = torch.tensor(run.state.router_load), _loss_weights(run.start, batch)
                with run.out_of_memory.handled(batch.number):
                    sums = run.engine.accumulate(run.packed(micro_batches), expert_load, loss_weights)
                # 3. The update: reduce, clip, step the optimizer, and advance the state that checkpoints hold.
                run.saver.hold()  # a background save may still be reading the weights
                lr = run.state.rate(self.config.nexa, batch.number)
                update = _update_unless_spike(run.engine, self.config.nexa, run.state, sums, lr)
            run.state = _state_after(run.state, run.start, batch, sums, update)
            # 4. Log the step and tune the micro-batches. The ranks agree on whether to stop, save or roll back.
            metrics = _metrics(run.start, batch, sums, update)
            metrics, stop, save_is_due, healthy = run.log_and_agree(batch, metrics, may_roll_back=True)
            if healthy:
                run.roll_back(healthy)
                self.step, self._latest = run.state.step, metrics
                return metrics
            # 5. Evaluate. The best step so far is always saved.
            ends = bool(stop) or batch.number == self.last_step
            if run.evaluation_is_due(batch.number, stop):
                metrics |= run.evaluate(batch.number)
                save_is_due = save_is_due or ends or run.is_best_so_far()
            # 6. Save a checkpoint, in the background unless training ends here.
            if save_is_due or ends:
                run.save(wait=ends)
            self.step, self._latest = batch.number, metrics
        if ends:
            self._end(run.opened, run.state, stop)
        return metrics

    @property
    def done(self) -> bool:
        """Whether the run has reached `last_step`: the end of its schedule, or `stop_after`."""
        return self.step >= self.last_step

    def request_stop(self) -> None:
        """Have all ranks save and raise `Interrupted` after a step. Safe in a signal handler, and on one rank alone."""
        self._process.stop.note_signal()

    def save(self) -> None:
        """Write a checkpoint of the current step, and wait until it is on disk."""
        if not self.done:
            with self._running() as run:
                run.save(wait=True)

    def close(self) -> None:
        """Save any unsaved steps, unlock the run directory and free the model."""
        if self._run:
            self.save()
            if not self.done and self.step != self._stopped_at:
                self._run.opened.recorder.event("close", f"Its Trainer was closed, and saved at step {self.step}.")
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error and self._run and self._run.opened.world.team.size > 1:
            self._release()  # a save needs all ranks, and the error may be this one's alone
        self.close()

    @contextmanager
    def _running(self) -> Iterator["Run"]:
        """Give the parts of an open run. An error closes it without a save, since a step may be half done."""
        if self._run is None:
            cause = "is done" if self.done else "is closed"
            remedy = "Check `done` before a step" if self.done else "A new Trainer resumes from its last checkpoint"
            raise InputError(f"The Trainer of {self.out} {cause}, at step {self.step}. {remedy}.")
        if self.in_call:
            raise InputError(
                f"The Trainer of {self.out} is in the middle of a step or a save, so its state is not whole. From a "
                "signal handler, an extension or another thread, call request_stop()."
            )
        self.in_call, opened = True, self._run.opened
        try:
            with self._process.borrowed(), self._run.timed():
                yield self._run
        except BaseException as error:
            log_failure(opened, error)
            self._release()
            raise
        finally:
            self.in_call = False

    def _end(self, opened: OpenRun, state: Progress, stop: Stop) -> None:
        """Say why training has ended. A signal that came too late to stop the run must still stop the caller."""
        message, self._stopped_at = announce_end(opened, state, stop), state.step
        if self.done:
            self.close()
        was_signalled = self._process.stop.take_signal()
        if not self.done:
            raise Interrupted(message)
        if was_signalled and not self._process.is_ours:
            raise Interrupted(f"A signal came during the last step. {message}")

    def _release(self) -> None:
        self._run = None
        open_trainers.pop(self._key, None)
        with self._process.borrowed():
            self._resources.close()


class _Update(NamedTuple):
    """The outcome of an optimizer step. `skipped` says why the weights were left alone, or is empty."""

    lr: float
    grad_norm: float
    skipped: str
    loss_scale: dict[str, float]


def _loss_weights(start: StartingPoint, batch: Step) -> torch.Tensor:
    """Scale each summed loss by the global batch's token count: cross-entropy, the router's terms, any extra ones."""
    nexa, routing = start.config.nexa, start.config.nexa.routing
    terms = [routing.balance_weight, routing.z_weight, routing.domain_weight * bool(start.experts)]
    terms += [1.0] * len(nexa.extra_losses)
    return torch.tensor([1 / max(1, batch.predicted_tokens), *(weight / batch.tokens for weight in terms)])


def _update_unless_spike(engine: "Engine", nexa: Nexa, state: Progress, sums: TokenSums, lr: float) -> _Update:
    """Step the optimizer, unless the loss or the gradient norm spikes or is not finite."""

    def skip_because(grad_norm: float) -> str:
        return reason_to_skip(state.history, guard_at(nexa, state.step + 1), sums.mean_loss, grad_norm)

    grad_norm = engine.update(state.updates + 1, lr, approve=lambda norm: not skip_because(norm))
    skipped = skip_because(grad_norm)
    if skipped and math.isfinite(sums.mean_loss) and engine.loss_scale != state.loss_scale:
        skipped += f" (fp16 overflow; the loss scale is now {engine.loss_scale['cur_scale']:g})"
    return _Update(lr, grad_norm, skipped, engine.loss_scale)


def _entering(state: Progress, start: StartingPoint, step: int) -> Progress:
    """Where a phase brings another mixture, earlier losses are no measure of the next."""
    if not start.mixtures.changes_at(step):
        return state
    return replace(state, history=History(), health=state.health.on_new_data())


def _state_after(state: Progress, start: StartingPoint, batch: Step, sums: TokenSums, update: _Update) -> Progress:
    """Advance all that a checkpoint holds besides tensors. A skipped step still uses up its data."""
    choices = sums.choices.sum(0)
    return replace(
        state,
        step=batch.number,
        cursor=batch.cursor,
        updates=state.updates + (not update.skipped),
        tokens=state.tokens + int(sums.predicted.sum()),
        router_load=state.router_load if update.skipped else (choices / choices.sum(1, keepdim=True)).tolist(),
        history=remember(state.history, sums.mean_loss, update.grad_norm, update.skipped),
        health=state.health.after(batch.number, sums.mean_loss, start.config.nexa.guard, start.corpus.tokenizer.size),
        loss_scale=update.loss_scale,
        val_loss=None,
    )


def _metrics(start: StartingPoint, batch: Step, sums: TokenSums, update: _Update) -> dict[str, Any]:
    """The step's line in metrics.jsonl, before its timings."""
    metrics = {"step": batch.number, "loss": sums.mean_loss, "grad_norm": update.grad_norm, "lr": update.lr}
    metrics["tokens"] = int(sums.predicted.sum())
    terms = (*TERMS, *start.config.nexa.extra_losses)
    metrics |= dict(zip(terms, (sums.router / batch.tokens).tolist(), strict=True))
    if start.reading.phases:
        metrics["phase"] = start.mixtures.phase_at(batch.number)
    return metrics | ({"skipped": update.skipped} if update.skipped else {})
