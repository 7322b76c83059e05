"""The learning rate, as a function of the step. There is no scheduler object to save."""

import math
from typing import NamedTuple

from nexa_ds.config.nexa_section import Nexa

_SHORTEST_BRIDGE = 10


class Bridge(NamedTuple):
    """The rate that a run had at the step where its schedule changed. It moves from there to the new schedule."""

    step: int
    rate: float


def learning_rate(nexa: Nexa, step: int) -> float:
    """Return the rate at `step` (1 to `nexa.steps`): linear warm-up, then the decay that the schedule names."""
    warmup, peak, slowest = warmup_steps(nexa), nexa.optimizer.lr, nexa.schedule.min_warmup_steps
    rate = peak * step / max(1, warmup) if step <= warmup else warm_rate(nexa, step)
    if nexa.schedule.warmup_steps == "auto" and warmup < slowest:
        return min(rate, peak * step / slowest)  # a very short run never reaches the peak
    return rate


def bridged_rate(nexa: Nexa, step: int, bridge: Bridge | None) -> float:
    """The rate of a run whose schedule has changed. It takes a warm-up's length to join the new one."""
    if bridge is None:
        return learning_rate(nexa, step)
    if step <= bridge.step:
        return bridge.rate
    left, last = max(1, nexa.steps - bridge.step), warm_rate(nexa, nexa.steps)
    if _anneals_from(nexa, bridge.step):  # straight down, from wherever the rate was
        return last + (bridge.rate - last) * (nexa.steps - step) / left
    length = max(warmup_steps(nexa), nexa.schedule.min_warmup_steps, _SHORTEST_BRIDGE)
    share = (step - bridge.step) / (min(length, left) if bridge.rate > last else length)
    target = warm_rate(nexa, step)
    return target if share >= 1 else bridge.rate + (target - bridge.rate) * share


def bridge_between(old: Nexa, bridge: Bridge | None, new: Nexa, step: int) -> Bridge | None:
    """The bridge for a run that changes its recipe after `step`. A lower peak holds at once, and nothing else does."""
    if not step or (old.steps, old.schedule, old.optimizer.lr) == (new.steps, new.schedule, new.optimizer.lr):
        return bridge
    rate, ratio = bridged_rate(old, step, bridge), new.optimizer.lr / old.optimizer.lr
    if ratio < 1:
        rate = min(rate, ratio * (warm_rate(old, step) if bridge else rate))
    is_on_schedule = step < new.steps and math.isclose(rate, learning_rate(new, step))
    return None if is_on_schedule and not _anneals_from(new, step) else Bridge(step, rate)


def _anneals_from(nexa: Nexa, step: int) -> bool:
    return bool(nexa.schedule.decay_steps) and step == decay_start(nexa)


def warmup_steps(nexa: Nexa) -> int:
    warmup = min(2000, nexa.steps // 10) if nexa.schedule.warmup_steps == "auto" else nexa.schedule.warmup_steps
    decay = nexa.schedule.decay_steps
    return min(warmup, max(0, nexa.steps - decay)) if decay else warmup


def _decay_steps(nexa: Nexa) -> int:
    fraction = 1.0 if nexa.schedule.name == "linear" else nexa.schedule.decay_fraction
    return min(nexa.steps - warmup_steps(nexa), nexa.schedule.decay_steps or round(fraction * nexa.steps))


def decay_start(nexa: Nexa) -> int | None:
    """Under warm-up-stable-decay, the last step before the decay."""
    return nexa.steps - max(0, _decay_steps(nexa)) if nexa.schedule.name == "wsd" else None


def warm_rate(nexa: Nexa, step: int) -> float:
    """The rate without its warm-up."""
    schedule, warmup, height = nexa.schedule, warmup_steps(nexa), 1.0
    if step > warmup and schedule.name == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (nexa.steps - warmup))) / 2
    elif step > warmup and (decay := _decay_steps(nexa)):
        height = min(1.0, (nexa.steps - step) / decay)
    return nexa.optimizer.lr * (schedule.min_lr_ratio + (1 - schedule.min_lr_ratio) * height)
