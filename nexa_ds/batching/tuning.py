"""What the batch shaper learns from timings: each worker's speed, and the fastest micro-batch size. Pure functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median, median_high

MIN_SPEED = 0.1  # a worker with no work could never show that it has recovered
STRAGGLER_SPEED, STRAGGLER_STEPS = 0.75, 10
_WINDOW, _BAND = 5, 0.15
_TRIAL_STEPS, _RETRY_STEPS, _LOAD_SHIFT, _WORTHWHILE = 3, 300, 0.3, 0.98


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


@dataclass(frozen=True)
class SizeSearch:
    """The state of the micro-batch size search: the current size in tokens, and the timings so far."""

    size: int
    trials: dict[int, tuple[float, ...]] = field(default_factory=dict)  # seconds per unit of `chunk_cost`, by size
    settled_steps: int = 0
    settled_load: float = 0.0


def size_ladder(seq_len: int, share_tokens: int) -> list[int]:
    """List candidate micro-batch sizes: `seq_len`, doubled until it holds a worker's whole part of the batch."""
    sizes = [seq_len]
    while sizes[-1] < share_tokens:
        sizes.append(2 * sizes[-1])
    return sizes


def largest_within(ladder: list[int], limit_tokens: float) -> int:
    """Return the largest size within the limit, or the smallest size if none is."""
    return max((size for size in ladder if size <= limit_tokens), default=ladder[0])


def update_search(
    search: SizeSearch, ladder: list[int], limit_tokens: float, seconds_per_cost: float, cpu_load: float
) -> tuple[SizeSearch, str]:
    """Advance the search by one timed step. Returns the new state, and the reason for any new choice of size.

    It times the best size's neighbours, settles on the fastest, and starts again later or when CPU load shifts.
    """
    allowed = [size for size in ladder if size <= limit_tokens] or ladder[:1]
    if search.size > allowed[-1]:
        return SizeSearch(allowed[-1]), f"free memory holds about {max(0, limit_tokens):,.0f} tokens"
    if search.settled_steps:
        shifted = search.settled_steps > 20 and abs(cpu_load - search.settled_load) > _LOAD_SHIFT
        if shifted or search.settled_steps >= _RETRY_STEPS:
            return SizeSearch(search.size), ""
        return replace(search, settled_steps=search.settled_steps + 1), ""
    trials = {**search.trials, search.size: (*search.trials.get(search.size, ()), seconds_per_cost)}
    if len(trials[search.size]) % _TRIAL_STEPS:
        return replace(search, trials=trials), ""
    # Noise and warm-up only ever add time, so sizes are compared by their fastest step.
    times = {size: min(seen) for size, seen in trials.items() if size in allowed}
    first = best = next(iter(times))
    for size, seconds in times.items():
        best = size if seconds < _WORTHWHILE * times[best] else best
    if best != first and len(trials[first]) == _TRIAL_STEPS:  # it was timed while caches and the heap were cold
        return SizeSearch(first, trials), f"measuring it again, before switching to {best:,}"
    for neighbour in (2 * best, best // 2):
        if neighbour in allowed and neighbour not in trials:
            return SizeSearch(neighbour, trials), f"measuring it against {best:,}"
    return SizeSearch(best, trials, 1, cpu_load), f"the fastest of {', '.join(map(str, sorted(times)))}"
