"""Wait for background threads to end."""

import threading

_PATIENCE_SECONDS = 5.0


def _wait_for(thread: threading.Thread) -> None:
    """Join a daemon thread that was told to end. If it is inside PyTorch as Python exits, the process aborts.

    The wait has a limit, because the thread may be stuck on storage, a GPU or a stopped rank.
    """
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(_PATIENCE_SECONDS)
