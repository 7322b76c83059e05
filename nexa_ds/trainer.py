"""The training loop. Start reading at `Trainer.train_step`, which calls every stage of a step in order."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch

from nexa_ds.checkpoint.manifest import TrainState
from nexa_ds.cluster.process import Process, current_placement
from nexa_ds.cluster.stopping import Stop
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.dispatch.order import Step
from nexa_ds.errors import InputError, Interrupted
from nexa_ds.model.objective import TokenOutputs, TokenSums
from nexa_ds.model.routing import TERMS
from nexa_ds.optim.guard import History, guard_at, reason_to_skip, remember
from nexa_ds.run.extensions import Extensions, Scorer
from nexa_ds.run.job import Job, announce_end, latest_metrics, log_failure, open_job
from nexa_ds.run.pending import completed
from nexa_ds.run.position import Start
from nexa_ds.run.recipe import config_of
from nexa_ds.run.recovery import is_lost
from nexa_ds.run.registry import OpenTrainer, bring_up_to_date, open_trainers
from nexa_ds.run.request import Request, checked_request
from nexa_ds.telemetry.probes import profiled
from nexa_ds.terminal import say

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
    ) -> None:
        request = checked_request(
            config, data, out, steps, overrides, stop_after, init_from, allow_changes, time_limit, branch_from, anneal
        )
        extensions = Extensions(optimizer, extra_losses or {}, evaluations or {})
        # The caller may change its directory between steps.
        self._open(replace(request, out=request.out.absolute()), extensions, Process.of_caller())

    def _open(self, request: Request, extensions: Extensions, process: Process) -> None:
        self.out, self._key, self._process, self._in_call = request.out, request.out.resolve(), process, False
        self._stopped_at: int | None = None
        with process.borrowed(), torch.random.fork_rng(devices=[]), ExitStack() as resources:
            request = completed(request)
            if request.branch_from:
                bring_up_to_date(Path(request.branch_from))
            settings = extensions.recorded_in(config_of(request, current_placement().size))
            if earlier := open_trainers.get(self._key):  # as when a notebook's cell runs again
                earlier.close()
            job = open_job(request, settings, process.join(settings, resources), process, resources)
            self.config, self.step, self.last_step = job.start.config, job.start.state.step, job.last_step
            self.domains, self._latest = list(job.start.corpus.domains), {"step": self.step}
            self._run: Run | None = None  # while closed
            if self.done:
                self._latest = latest_metrics(job)
                announce_end(job, job.start.state)
                return
            from nexa_ds.run import run  # it imports DeepSpeed, which reads what `join` has set

            self._run = run.Run(job, extensions, resources)
            self._resources = resources.pop_all()
            open_trainers[self._key] = OpenTrainer(self.close, self._save_for_reader)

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
                run.evaluate()
            # 1. Data: the global batch, which no layout changes, and then this rank's micro-batches of it.
            batch = run.next_batch()
            micro_batches = run.shaper.micro_batches(batch.chunks)
            run.state = _entering(run.state, run.start, batch.number)
            with profiled(
                batch.number in self.config.nexa.profile_steps, self.out, batch.number, run.job.world.team.rank
            ):
                # 2. Gradient accumulation. The load-balancing loss uses the experts' load in the previous step.
                expert_load, loss_weights = torch.tensor(run.state.router_load), _loss_weights(run.start, batch)
                with run.out_of_memory.handled(batch.number):
                    sums = run.engine.accumulate(run.packed(micro_batches), expert_load, loss_weights)
                # 3. The update: reduce, clip, step the optimizer, and advance the state that checkpoints hold.
                run.saver.hold()  # a background save may still be reading the weights
                lr = run.state.rate(self.config.nexa, batch.number)
                update = _update_unless_spike(run.engine, self.config.nexa, run.state, sums, lr)
            run.state = _state_after(run.state, run.start, batch, sums, update)
            # 4. Log the step and tune the next. All ranks see all reports, and so agree on what follows.
            metrics = _metrics(run.start, batch, sums, update)
            reports = run.log_step(batch, metrics)
            metrics |= run.autotuner.timings
            if is_lost(run.state, self.config.nexa):
                run.roll_back()
                self.step, self._latest = run.state.step, metrics
                return metrics
            stop, save_is_due = Stop(int(max(report.stop for report in reports))), run.save_is_due(reports)
            # 5. Evaluate. The best step so far is always saved.
            ends = bool(stop) or batch.number == self.last_step
            if run.evaluation_is_due(stop):
                metrics |= run.evaluate()
                save_is_due = save_is_due or ends or run.is_best_so_far()
            # 6. Save a checkpoint, in the background unless training ends here.
            if save_is_due or ends:
                run.save(wait=ends)
            self.step, self._latest = batch.number, metrics
        if ends:
            self._end(run.job, run.state, stop)
        return metrics

    @property
    def done(self) -> bool:
        """Whether the run has reached `last_step`: the end of its schedule, or `stop_after`."""
        return self.step >= self.last_step

    def request_stop(self) -> None:
        """Make all ranks save after the current step, then raise `Interrupted`. Safe in a signal handler."""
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
                self._run.job.recorder.event("close", f"Its Trainer was closed, and saved at step {self.step}.")
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error and self._run and self._run.job.world.team.size > 1:
            self._release()  # a save needs all ranks, and the error may be this one's alone
        self.close()

    @contextmanager
    def _running(self) -> Iterator["Run"]:
        """Give the parts of an open run. An error closes it without a save, since a step may be half done."""
        if self._run is None:
            cause = "is done" if self.done else "is closed"
            remedy = "Check `done` before a step" if self.done else "A new Trainer resumes from its last checkpoint"
            raise InputError(f"The Trainer of {self.out} {cause}, at step {self.step}. {remedy}.")
        if self._in_call:
            raise InputError(
                f"The Trainer of {self.out} is in the middle of a step or a save, so its state is not whole. From a "
                "signal handler, an extension or another thread, call request_stop()."
            )
        self._in_call, job = True, self._run.job
        try:
            with self._process.borrowed(), self._run.timed():
                yield self._run
        except BaseException as error:
            log_failure(job, error)
            self._release()
            raise
        finally:
            self._in_call = False

    def _end(self, job: Job, state: TrainState, stop: Stop) -> None:
        """Say why training has ended. A signal that came too late to stop the run must still stop the caller."""
        message, self._stopped_at = announce_end(job, state, stop), state.step
        if self.done:
            self.close()
        was_signalled = self._process.stop.take_signal()
        if not self.done:
            raise Interrupted(message)
        if was_signalled and not self._process.is_ours:
            raise Interrupted(f"A signal came during the last step. {message}")

    def _save_for_reader(self, name: Path) -> None:
        """Save before the run is read from disk. If that cannot be, say which step will be read."""
        if not (run := self._run):
            return
        if run.job.world.team.size == 1 and not self._in_call:  # other ranks may not be making this call
            self.save()
            return
        run.saver.finish()
        if run.saver.saved_step < run.state.step:
            say(
                f"nexa: Warning: {name} is at step {run.state.step}, but this reads its checkpoint of step "
                f"{run.saver.saved_step}. Call trainer.save() first, on every rank and between steps."
            )

    def _release(self) -> None:
        self._run = None
        open_trainers.pop(self._key, None)
        with self._process.borrowed():
            self._resources.close()


class CommandTrainer(Trainer):
    """The Trainer of `nexa pretrain`, in a process that Nexa may end or restart."""

    def __init__(self, request: Request, process: Process) -> None:
        self._open(request, Extensions(None, {}, {}), process)


class _Update(NamedTuple):
    """The outcome of an optimizer step. `skipped` says why the weights were left alone, or is empty."""

    lr: float
    grad_norm: float
    skipped: str
    loss_scale: dict[str, float]


def _loss_weights(start: Start, batch: Step) -> torch.Tensor:
    """Scale each summed loss by the global batch's token count: cross-entropy, the router's terms, any extra ones."""
    nexa, routing = start.config.nexa, start.config.nexa.routing
    terms = [routing.balance_weight, routing.z_weight, routing.domain_weight if start.record.experts else 0]
    terms += [1.0] * len(nexa.extra_losses)
    return torch.tensor([1 / max(1, batch.predicted_tokens), *(weight / batch.tokens for weight in terms)])


def _update_unless_spike(engine: "Engine", nexa: Nexa, state: TrainState, sums: TokenSums, lr: float) -> _Update:
    """Step the optimizer, unless the loss or the gradient norm spikes or is not finite."""

    def skip_because(grad_norm: float) -> str:
        return reason_to_skip(state.history, guard_at(nexa, state.step + 1), sums.mean_loss, grad_norm)

    grad_norm = engine.update(state.updates + 1, lr, approve=lambda norm: not skip_because(norm))
    skipped = skip_because(grad_norm)
    if skipped and math.isfinite(sums.mean_loss) and engine.loss_scale != state.loss_scale:
        skipped += f" (fp16 overflow; the loss scale is now {engine.loss_scale['cur_scale']:g})"
    return _Update(lr, grad_norm, skipped, engine.loss_scale)


def _entering(state: TrainState, start: Start, step: int) -> TrainState:
    """Where a phase brings another mixture, earlier losses are no measure of the next."""
    if not start.record.corpus.mixtures.changes_at(step):
        return state
    return replace(state, history=History(), health=state.health.on_new_data())


def _state_after(state: TrainState, start: Start, batch: Step, sums: TokenSums, update: _Update) -> TrainState:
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


def _metrics(start: Start, batch: Step, sums: TokenSums, update: _Update) -> dict[str, Any]:
    """The step's line in metrics.jsonl, before its timings."""
    metrics = {"step": batch.number, "loss": sums.mean_loss, "grad_norm": update.grad_norm, "lr": update.lr}
    metrics["tokens"] = int(sums.predicted.sum())
    terms = (*TERMS, *start.config.nexa.extra_losses)
    metrics |= dict(zip(terms, (sums.router / batch.tokens).tolist(), strict=True))
    if start.record.corpus.phases:
        metrics["phase"] = start.record.corpus.mixtures.phase_at(batch.number)
    return metrics | ({"skipped": update.skipped} if update.skipped else {})
