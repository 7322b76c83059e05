"""The update and the evaluation as a separate object, for programs written before `Trainer`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nexa_ds.corpus.chunks import Chunk
from nexa_ds.dispatch.order import Step
from nexa_ds.engine.engine import Engine
from nexa_ds.model.objective import TokenSums
from nexa_ds.session.origin import StartingPoint
from nexa_ds.session.run import _load_state, _packed, _with_val_loss
from nexa_ds.trainer import _entering, _loss_weights, _metrics, _state_after, _update_unless_spike

Cut = Sequence[Sequence[Chunk]]


class Learner:
    """Stages 2, 3 and 5 of `Trainer.train_step`, with the state in `progress`. `tick` precedes each micro-batch."""

    def __init__(self, engine: Engine, origin: StartingPoint, rank: int, tick: Callable[[], None]) -> None:
        self._engine, self._start, self._nexa = engine, origin, origin.config.nexa
        self._packing = engine, rank, self._nexa.sequence_parallel, tick
        self.progress = _load_state(engine, origin)

    def accumulate(self, step: Step, cut: Cut) -> TokenSums:
        load, weights = torch.tensor(self.progress.router_load), _loss_weights(self._start, step)
        return self._engine.accumulate(_packed(cut, *self._packing, training=True), load, weights)

    def update(self, step: Step, tally: TokenSums) -> dict[str, Any]:
        self.progress = _entering(self.progress, self._start, step.number)
        lr = self.progress._rate(self._nexa, step.number)
        update = _update_unless_spike(self._engine, self._nexa, self.progress, tally, lr)
        self.progress = _state_after(self.progress, self._start, step, tally, update)
        return _metrics(self._start, step, tally, update)

    def evaluate(self, cut: Cut) -> dict[str, Any]:
        sums = self._engine.evaluate(_packed(cut, *self._packing, training=False))
        evaluation = sums.evaluation(self._start.corpus.domains)
        self.progress = _with_val_loss(self.progress, self._start, evaluation["val_loss"])
        return evaluation
