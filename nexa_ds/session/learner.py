"""One step of learning, and one evaluation."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from nexa_ds.batching.packing import MicroBatch, pack
from nexa_ds.corpus.chunks import Chunk
from nexa_ds.dispatch.order import Step
from nexa_ds.engine.engine import Engine
from nexa_ds.model.objective import Tally
from nexa_ds.model.routing import TERMS
from nexa_ds.optim.guard import objection, remember
from nexa_ds.optim.schedule import learning_rate
from nexa_ds.session.origin import Origin

Cut = Sequence[Sequence[Chunk]]


class Learner:
    """`tick` is called before each micro-batch, as a sign of life."""

    def __init__(self, engine: Engine, origin: Origin, rank: int, tick: Callable[[], None]) -> None:
        self._engine, self._nexa, self._domains = engine, origin.config.nexa, origin.corpus.domains
        self._part, self._tick = rank % self._nexa.sequence_parallel, tick
        self._specialising = bool(origin.experts)
        engine.load(origin.sources, origin.progress.updates)
        engine.loss_scale = origin.progress.loss_scale
        self.progress = replace(origin.progress, loss_scale=engine.loss_scale)

    def accumulate(self, step: Step, cut: Cut) -> Tally:
        """Take the step's gradient. Nothing that a checkpoint holds changes yet."""
        routing = self._nexa.routing
        router = (routing.balance_weight, routing.z_weight, routing.domain_weight * self._specialising)
        weights = [1 / max(1, step.predicted_tokens), *(weight / step.tokens for weight in router)]
        batches = self._pack(cut, self._engine.padded_length)
        return self._engine.accumulate(batches, torch.tensor(self.progress.router_load), torch.tensor(weights))

    def update(self, step: Step, tally: Tally) -> dict[str, Any]:
        """Apply the gradient unless the guard objects. Returns the step's metrics."""
        before, predicted = self.progress, int(tally.predicted.sum())
        loss, lr = float(tally.losses.sum()) / max(1, predicted), learning_rate(self._nexa, step.number)

        def verdict(grad_norm: float) -> str:
            return objection(before.history, self._nexa.guard, loss, grad_norm)

        grad_norm = self._engine.update(before.updates + 1, lr, lambda norm: not verdict(norm))
        skipped, choices = verdict(grad_norm), tally.choices.sum(0)
        if skipped and math.isfinite(loss) and self._engine.loss_scale != before.loss_scale:
            skipped += f" (fp16 overflow; the loss scale is now {self._engine.loss_scale['cur_scale']:g})"
        self.progress = replace(
            before,
            step=step.number,
            cursor=step.cursor,
            updates=before.updates + (not skipped),
            tokens=before.tokens + predicted,
            router_load=before.router_load if skipped else (choices / choices.sum(1, keepdim=True)).tolist(),
            history=remember(before.history, loss, grad_norm, skipped),
            loss_scale=self._engine.loss_scale,
            val_loss=None,
        )
        metrics = {"step": step.number, "loss": loss, "grad_norm": grad_norm, "lr": lr, "tokens": predicted}
        metrics |= dict(zip(TERMS, (tally.router / step.tokens).tolist(), strict=True))
        return metrics | ({"skipped": skipped} if skipped else {})

    def evaluate(self, cut: Cut) -> dict[str, Any]:
        evaluation = self._engine.evaluate(self._pack(cut)).evaluation(self._domains)
        loss = evaluation["val_loss"]
        self.progress = replace(self.progress, val_loss=loss if loss is not None and math.isfinite(loss) else None)
        return evaluation

    def _pack(self, cut: Cut, round_up: Callable[[int], int] | None = None) -> Iterator[MicroBatch]:
        for chunks in cut:
            self._tick()
            yield pack(chunks, self._engine.device, self._part, self._nexa.sequence_parallel, round_up)
