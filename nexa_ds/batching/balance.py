"""Estimate each data-parallel worker's relative speed, for load balancing and straggler detection."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, median_high

MIN_SPEED = 0.1  # a worker with no work could never show that it has recovered
STRAGGLER_SPEED, STRAGGLER_STEPS = 0.75, 10
_WINDOW, _BAND = 5, 0.15


@dataclass(frozen=True)
class Pace:
    """One worker's speed relative to the median worker, with its recent measurements."""

    speed: float = 1.0
    recent: tuple[float, ...] = (1.0,) * _WINDOW
    slow_steps: int = 0


def update_paces(paces: Sequence[Pace], costs: Sequence[float], busy_seconds: Sequence[float]) -> list[Pace]:
    """Update the speeds from one step's timings. One changes only if most recent steps differ by more than noise."""
    rates = [
        cost / seconds if cost and seconds > 0 else None for cost, seconds in zip(costs, busy_seconds, strict=True)
    ]
    typical = median_high([rate for rate in rates if rate] or [1.0])
    updated = []
    for pace, rate in zip(paces, rates, strict=True):
        seen = rate / typical if rate else min(1.0, 1.5 * pace.speed)
        recent = (*pace.recent[1:], max(MIN_SPEED, seen))
        speed, estimate = pace.speed, median(recent)
        offsets = sorted(math.log(one / speed) for one in recent)
        if offsets[1] > _BAND or offsets[-2] < -_BAND or (speed != 1 and abs(math.log(estimate)) < _BAND / 2):
            speed = 1.0 if abs(math.log(estimate)) < _BAND else estimate
        updated.append(Pace(speed, recent, pace.slow_steps + 1 if speed < STRAGGLER_SPEED else 0))
    return updated
