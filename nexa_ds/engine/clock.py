"""Break a rank's step time down into compute, communication and optimizer."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed.comm
import torch

_COLLECTIVES = (
    "all_reduce",
    "reduce",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_coalesced",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "all_to_all_single",
    "broadcast",
)


class Clock:
    """A timer that charges time to the innermost open phase. On CUDA it uses events, so phases never stall the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._phases: list[str] = []
        self._marks: list[tuple[Any, str | None]] = []
        # With overlap_comm, the backward pass waits for other ranks where no timer sees it. The forward pass
        # does not, so backward time beyond this multiple of it is counted as communication.
        self.most_backward_to_forward = math.inf

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        if self._cuda and torch.cuda.current_stream() != torch.cuda.default_stream():
            yield  # work on a side stream does not delay the step
            return
        self._phases.append(name)
        self._mark()
        try:
            yield
        finally:
            self._phases.pop()
            self._mark()

    def collect(self) -> dict[str, float]:
        """Return the seconds by phase since the last call, with "backward" counted as "compute"."""
        marks, self._marks = self._marks, []
        if self._cuda and marks:
            marks[-1][0].synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (start, name), (end, _) in zip(marks, marks[1:], strict=False):
            if name:
                seconds[name] += start.elapsed_time(end) / 1e3 if self._cuda else end - start
        if backward := seconds.pop("backward", 0.0):
            working = min(backward, self.most_backward_to_forward * seconds["compute"])
            seconds["compute"] += working
            seconds["communication"] += backward - working
        return seconds

    def time_collectives(self) -> None:
        """Charge DeepSpeed's collectives to "communication", so waiting for a straggler does not count as compute."""
        backend = deepspeed.comm.comm.cdb
        for name in _COLLECTIVES:
            setattr(backend, name, self._timed(getattr(type(backend), name).__get__(backend)))

    def _timed(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **options: Any) -> Any:
            with self.phase("communication"):
                handle = collective(*arguments, **options)
            return _TimedHandle(handle, self) if hasattr(handle, "wait") else handle

        return run

    def _mark(self) -> None:
        moment: Any = time.perf_counter()
        if self._cuda:
            moment = torch.cuda.Event(enable_timing=True)
            moment.record()
        self._marks.append((moment, self._phases[-1] if self._phases else None))


class _TimedHandle:
    """Wraps an asynchronous collective's handle, to charge `wait` to "communication"."""

    def __init__(self, handle: Any, clock: Clock) -> None:
        self._handle, self._clock = handle, clock

    def wait(self, *arguments: Any, **options: Any) -> Any:
        with self._clock.phase("communication"):
            return self._handle.wait(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)
