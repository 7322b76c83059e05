"""Skip steps that spike, and tell a diverged run from a healthy one. Pure functions of checkpointed state.

`History` judges one step against the last few. `Health` judges the weights, against the best that the run has done.
"""

import math
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from nexa_ds.config.nexa_section import Guard, Nexa
from nexa_ds.optim.schedule import warmup_steps

_WINDOW, _ENOUGH = 64, 8
_RECENT = 16  # steps whose losses show its level and its noise
_BARELY_BEGUN = 8
BAD_STEPS_TO_DIVERGE = 3  # in a row, which no odd batch explains
_NOISE = 0.2  # nats by which one batch may differ from the next
_USUAL_SPIKE = Guard().loss_spike
_CAUTIOUS_RATE = 1e-3


@dataclass(frozen=True)
class History:
    """Losses and gradient norms of recent applied steps, and the reason for each step skipped since then."""

    losses: tuple[float, ...] = ()
    grad_norms: tuple[float, ...] = ()
    skips: tuple[str, ...] = ()


def guard_at(nexa: Nexa, step: int) -> Guard:
    """From a zero start the gradient can grow tenfold in the warm-up. Skipping steps would never undo that."""
    after = nexa.guard.grad_spike_after
    if step > (warmup_steps(nexa) + _WINDOW if after == "auto" else after):
        return nexa.guard
    return nexa.guard.model_copy(update={"grad_spike": 0})


def reason_to_skip(history: History, guard: Guard, loss: float, grad_norm: float) -> str:
    """Return why this step's update must be skipped, or "" to apply it."""
    if not math.isfinite(loss):
        return "the loss is not finite"
    if not math.isfinite(grad_norm):
        return "the gradient is not finite"
    if len(history.losses) < _ENOUGH:
        return ""
    for name, value, recent, factor in (
        ("loss", loss, history.losses, guard.loss_spike),
        ("gradient", grad_norm, history.grad_norms, guard.grad_spike),
    ):
        # Small batches and losses near 0 vary widely in any case, so a spike must also exceed the recent spread.
        usual = median(recent)
        if factor and value > max(
            factor * usual, usual + 2 * (max(recent[-_ENOUGH:]) - min(recent[-_ENOUGH:])), usual + 0.5
        ):
            return f"{name} spike: {value:.3g} against a usual {usual:.3g}"
    return ""


def remember(history: History, loss: float, grad_norm: float, skipped: str) -> History:
    """Add a step to the history. `skipped` is the result of `reason_to_skip`."""
    if skipped:
        return replace(history, skips=(*history.skips, skipped))
    return History((*history.losses, loss)[-_WINDOW:], (*history.grad_norms, grad_norm)[-_WINDOW:])


def diagnosis(history: History, step: int) -> str:
    """Build the error message, with remedies, for a run that stops after too many skipped steps in a row."""
    remedy = (
        "If the data distribution shifts, raise nexa.guard.loss_spike or grad_spike (0 turns one off). Otherwise lower"
        if "spike" in history.skips[-1]
        else "In fp16, switch to bf16 or lower fp16.initial_scale_power. Otherwise lower"
    )
    return (
        f"Stopped: steps {step - len(history.skips) + 1} to {step} were all skipped, the last because of this: "
        f"{history.skips[-1]}. None of them changed the model. "
        f"{remedy} nexa.optimizer.lr."
    )


class Health(NamedTuple):
    """What the training loss has shown of the weights. A step's loss judges the update before it."""

    first: float | None = None  # the first loss on the current data
    best: float | None = None  # on it, the lowest level that a full `recent` has stayed under
    recent: tuple[float, ...] = ()  # finite losses, of skipped steps too
    healthy_step: int = 0  # the latest step whose weights were found healthy
    bad_steps: int = 0  # in a row, with a loss far above `best`

    def on_new_data(self) -> "Health":
        """Losses on other text cannot be compared."""
        return self if self.has_diverged else Health(healthy_step=self.healthy_step)

    def after(self, step: int, loss: float, guard: Guard, vocabulary: int) -> "Health":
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
        health = Health(first, best, recent, self.healthy_step, self.bad_steps + 1 if loss > limit else 0)
        return health.validated(step - 1, loss, vocabulary)

    def validated(self, step: int, loss: float | None, vocabulary: int) -> "Health":
        """Judge the weights of `step` by a loss that they gave, in training or in validation."""
        if loss is None or self.first is None:
            return self
        usual = self.first + _NOISE if self.best is None else min(self.best, _USUAL_SPIKE * self.first + _NOISE)
        is_healthy = loss <= min(max(1.1 * usual, usual + _NOISE), math.log(vocabulary) + 1)
        return self._replace(healthy_step=step) if is_healthy and not self.bad_steps else self

    @property
    def has_diverged(self) -> bool:
        return self.bad_steps >= BAD_STEPS_TO_DIVERGE

    def worse_than_it_began(self, val_loss: float | None, vocabulary: int) -> str:
        """Describe how a run ends worse than it began, or return ""."""
        if val_loss is not None and val_loss > math.log(vocabulary) + _NOISE:
            return f"its validation loss is {val_loss:.3g}, where guessing gives {math.log(vocabulary):.3g}"
        if self.first is not None and (now := median(self.recent[-_BARELY_BEGUN:])) > max(
            1.1 * self.first, self.first + 2 * _NOISE
        ):
            return f"its training loss rose from {self.first:.3g} to {now:.3g}"
        return ""


def lower_rate(peak: float, reached: float, healthy_step: int) -> float:
    """The peak rate for another try: half of what last worked, which is the fraction `reached` of `peak`."""
    rate = peak * reached / 2 if healthy_step >= _BARELY_BEGUN else min(peak / 2, _CAUTIOUS_RATE)
    return float(f"{rate:.2g}")
