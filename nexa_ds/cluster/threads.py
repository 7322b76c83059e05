"""Time limits for threads and calls that cannot be interrupted, such as those stuck in Gloo, NCCL or CUDA."""

import faulthandler
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 5.0
_LAST_RESORT_SECONDS = 60.0


def wait_for(thread: threading.Thread) -> None:
    """Join a daemon thread that was told to end. If it is inside PyTorch as Python exits, the process aborts.

    The wait has a limit, because the thread may be stuck on storage, a GPU or a stopped rank.
    """
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(_PATIENCE_SECONDS)


@contextmanager
def deadline(seconds: float, give_up: Callable[[], object]) -> Iterator[None]:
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
