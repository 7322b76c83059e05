"""The learning rate, as a function of the step. There is no scheduler state to save."""

import math

from nexa_ds.config.nexa_section import Nexa


def learning_rate(nexa: Nexa, step: int) -> float:
    """Return the rate at `step` (1 to `nexa.steps`): linear warm-up, then the decay that the schedule names."""
    rate, slowest = _scheduled_rate(nexa, step), nexa.schedule.min_warmup_steps
    if nexa.schedule.warmup_steps == "auto" and _warmup_steps(nexa) < slowest:
        return min(rate, nexa.optimizer.lr * step / slowest)  # a very short run never reaches the peak
    return rate


def _warmup_steps(nexa: Nexa) -> int:
    return min(2000, nexa.steps // 10) if nexa.schedule.warmup_steps == "auto" else nexa.schedule.warmup_steps


def _scheduled_rate(nexa: Nexa, step: int) -> float:
    schedule, peak, warmup = nexa.schedule, nexa.optimizer.lr, _warmup_steps(nexa)
    if step <= warmup:
        return peak * step / warmup
    if schedule.name == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (nexa.steps - warmup))) / 2
    else:
        fraction = 1.0 if schedule.name == "linear" else schedule.decay_fraction
        decay = min(nexa.steps - warmup, round(fraction * nexa.steps))
        height = min(1.0, (nexa.steps - step) / decay) if decay else 1.0
    return peak * (schedule.min_lr_ratio + (1 - schedule.min_lr_ratio) * height)
