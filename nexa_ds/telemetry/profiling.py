"""`torch.profiler` traces of chosen steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def profiled(wanted: bool, run: Path, step: int, rank: int) -> Iterator[None]:
    """If `wanted`, profile the block and write a Chrome trace to RUN/profile."""
    if not wanted:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    (run / "profile").mkdir(exist_ok=True)
    profile.export_chrome_trace(str(run / "profile" / f"step-{step:08d}-rank-{rank}.json"))
