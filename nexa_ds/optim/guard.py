"""Skip steps whose loss or gradient spikes or is not finite. Pure functions of a checkpointed history."""

import math
from dataclasses import dataclass, replace
from statistics import median

from nexa_ds.config.nexa_section import Guard, Nexa
from nexa_ds.optim.schedule import _warmup_steps

_WINDOW, _ENOUGH = 64, 8


@dataclass(frozen=True)
class History:
    """Losses and gradient norms of recent applied steps, and the reason for each step skipped since then."""

    losses: tuple[float, ...] = ()
    grad_norms: tuple[float, ...] = ()
    skips: tuple[str, ...] = ()


def _guard_at(nexa: Nexa, step: int) -> Guard:
    """From a zero start the gradient can grow tenfold in the warm-up. Skipping steps would never undo that."""
    after = nexa.guard.grad_spike_after
    if step > (_warmup_steps(nexa) + _WINDOW if after == "auto" else after):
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
