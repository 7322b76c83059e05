"""A time limit for calls that cannot be interrupted, such as those stuck in Gloo, NCCL or CUDA."""

import faulthandler
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LAST_RESORT_SECONDS = 60.0


@contextmanager
def _deadline(seconds: float, give_up: Callable[[], object]) -> Iterator[None]:
    """Time-limit a block. On expiry another thread calls `give_up`, which must end or replace the process."""
    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    # The timer needs the GIL, which a stuck call may hold. This exit does not.
    faulthandler.dump_traceback_later(seconds + _LAST_RESORT_SECONDS, exit=True, file=2)
    try:
        yield
    finally:
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()
