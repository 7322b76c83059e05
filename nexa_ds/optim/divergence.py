"""Tell a diverged run from a healthy one, and choose the rate to go on with. Pure functions of checkpointed state.

The spike guard judges one step against the last few. This judges the weights, against the best that the run has done.
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from nexa_ds.config.nexa_section import Guard

_RECENT = 16  # steps whose losses show its level and its noise
_BARELY_BEGUN = 8
_TO_BE_SURE = 3  # bad steps in a row that no odd batch explains
_NOISE = 0.2  # nats by which one batch may differ from the next
_USUAL_SPIKE = Guard().loss_spike
_CAUTIOUS_RATE = 1e-3


class _Health(NamedTuple):
    """What the training loss has shown of the weights. A step's loss judges the update before it."""

    first: float | None = None  # the first loss on the current data
    best: float | None = None  # on it, the lowest level that a full `recent` has stayed under
    recent: Sequence[float] = ()  # finite losses, of skipped steps too
    healthy_step: int = 0  # the latest step whose weights were found healthy
    bad_steps: int = 0  # in a row, with a loss far above `best`

    def on_new_data(self) -> "_Health":
        """Losses on other text cannot be compared."""
        return self if self.has_diverged else _Health(healthy_step=self.healthy_step)

    def after(self, step: int, loss: float, guard: Guard, vocabulary: int) -> "_Health":
        if not math.isfinite(loss):
            return self._replace(bad_steps=self.bad_steps + 1)
        first, recent = loss if self.first is None else self.first, (*self.recent, loss)[-_RECENT:]
        factor = guard.loss_spike or _USUAL_SPIKE
        # Early in a run 1.5 times the loss is far worse than guessing, so guessing sets a limit too.
        limit, best = max(math.log(vocabulary), first) + factor / _USUAL_SPIKE, self.best
        if best is not None:
            limit = min(limit, max(factor * best, best + 0.5))
        if len(recent) == _RECENT:
            best = max(recent) if best is None else min(best, max(recent))
        health = _Health(first, best, recent, self.healthy_step, self.bad_steps + 1 if loss > limit else 0)
        return health.validated(step - 1, loss, vocabulary)

    def validated(self, step: int, loss: float | None, vocabulary: int) -> "_Health":
        """Judge the weights of `step` by a loss that they gave, in training or in validation."""
        if loss is None or self.first is None:
            return self
        usual = self.first + _NOISE if self.best is None else min(self.best, _USUAL_SPIKE * self.first + _NOISE)
        is_healthy = loss <= min(max(1.1 * usual, usual + _NOISE), math.log(vocabulary) + 1)
        return self._replace(healthy_step=step) if is_healthy and not self.bad_steps else self

    @property
    def has_diverged(self) -> bool:
        return self.bad_steps >= _TO_BE_SURE

    def worse_than_it_began(self, val_loss: float | None, vocabulary: int) -> str:
        """Describe how a run ends worse than it began, or return ""."""
        if val_loss is not None and val_loss > math.log(vocabulary) + _NOISE:
            return f"its validation loss is {val_loss:.3g}, where guessing gives {math.log(vocabulary):.3g}"
        if self.first is not None and (now := median(self.recent[-_BARELY_BEGUN:])) > max(
            1.1 * self.first, self.first + 2 * _NOISE
        ):
            return f"its training loss rose from {self.first:.3g} to {now:.3g}"
        return ""


def _lower_rate(peak: float, reached: float, healthy_step: int) -> float:
    """The peak rate for another try: half of what last worked, which is the fraction `reached` of `peak`."""
    rate = peak * reached / 2 if healthy_step >= _BARELY_BEGUN else min(peak / 2, _CAUTIOUS_RATE)
    return float(f"{rate:.2g}")
