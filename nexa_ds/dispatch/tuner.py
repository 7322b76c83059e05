"""Tune the dataloader's threads and prefetch depth from measured I/O, as a pure function."""

import math
from typing import NamedTuple

MAX_WORKERS, MAX_DEPTH = 32, 16


class IoPlan(NamedTuple):
    """The dataloader's prefetch settings."""

    workers: int = 2
    read_ahead: int = 4  # reads of slots that are started before they are needed
    depth: int = 2  # batches kept in the queue


class IoLoad(NamedTuple):
    """I/O and utilisation over the last few steps."""

    step_seconds: float  # without waits
    wait_seconds: float  # per step
    read_seconds: float  # all of a step's reads, added up
    slowest_read_seconds: float
    host_load: float  # 0 to 1
    device_load: float  # 0 to 1


def tune_io(plan: IoPlan, load: IoLoad) -> tuple[IoPlan, str]:
    """Return the next settings, and the reason for any change. They grow at once, and shrink only with ample slack."""
    step = max(load.step_seconds, 1e-3)
    busy_readers = load.read_seconds / step
    workers = min(MAX_WORKERS, max(1, math.ceil(3 * busy_readers)))
    depth = min(MAX_DEPTH, 2 + int(3 * load.slowest_read_seconds / step))
    # A device that stays busy has enough work queued to hide a short wait.
    starved = load.wait_seconds > (0.05 if load.device_load > 0.98 else 0.005) * step
    if starved and busy_readers > 0.1:
        workers, depth = max(workers, min(MAX_WORKERS, 2 * plan.workers)), max(depth, min(MAX_DEPTH, plan.depth + 1))
    if workers > plan.workers or depth > plan.depth:
        workers, depth = max(workers, plan.workers), max(depth, plan.depth)
        reason = (
            f"reads take {load.read_seconds * 1e3:.0f} ms a step, "
            f"the slowest {load.slowest_read_seconds * 1e3:.0f} ms, "
            f"and training waits {load.wait_seconds * 1e3:.1f} ms"
        )
        return IoPlan(workers, 4 * workers, depth), reason
    if not starved and load.host_load > 0.9 and 4 * workers <= plan.workers:
        return IoPlan(2 * workers, 8 * workers, plan.depth), f"the host is {load.host_load:.0%} busy and reads keep up"
    return plan, ""
