"""Start ranks on this machine under PyTorch's elastic agent, which restarts them when one fails."""

import contextlib
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from nexa_ds.cluster.launcher import LOOPBACK
from nexa_ds.cluster.stopping import SUPERVISOR, handled_signals
from nexa_ds.errors import EXIT_INTERRUPTED, NexaError


def supervise(arguments: Sequence[str], ranks: int, max_restarts: int, stopping: bool = False) -> int:
    """Run `nexa ARGUMENTS` on `ranks` local processes, and return the job's exit status."""
    with tempfile.TemporaryDirectory(prefix="nexa-") as folder:
        stop = Path(folder, "stop")
        # A file, since a forwarded signal would kill a rank that has not yet set its handlers.
        for number in handled_signals():
            signal.signal(number, lambda *_: stop.touch())
        if stopping:
            stop.touch()
        os.environ.update({SUPERVISOR: folder, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "5")  # torch 2.11 always waits 30 s for a stuck rank
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.launcher import LaunchConfig, elastic_launch

        logging.disable(logging.ERROR)  # the ranks report their own errors
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id="nexa",
            rdzv_backend="c10d",
            rdzv_endpoint=str(Path(folder, "rendezvous")),
            rdzv_configs={"store_type": "file"},  # its TCP store would listen on every interface
            local_addr=LOOPBACK,
            max_restarts=max_restarts,
            logs_specs=DefaultLogsSpecs(log_dir=folder),
            signals_to_handle="SIGQUIT",
        )
        try:
            elastic_launch(config, sys.executable)("-m", "nexa_ds", *arguments)
        except ChildFailedError as error:
            rank, failure = min(error.failures.items(), key=lambda item: item[1].exitcode)
            cause = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else "failed"
            raise NexaError(
                f"Rank {rank} {cause}, after {max_restarts} restarts. Run the same command to resume, "
                "with --max-restarts N to have that done for you."
            ) from None
        statuses = {int(path.read_text()) for path in Path(folder).glob("status-*")}
    return next((status for status in (2, 1, EXIT_INTERRUPTED) if status in statuses), 0)


def leave(status: int, deliberate: bool = True) -> NoReturn:
    """Exit this rank at once, since tearing down process groups can hang when a peer is gone.

    The elastic agent restarts ranks on any nonzero status. So a `deliberate` exit writes its status to a file for the
    supervisor, and exits with 0.
    """
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    if deliberate and SUPERVISOR in os.environ:
        with contextlib.suppress(OSError):
            Path(os.environ[SUPERVISOR], f"status-{os.environ['RANK']}").write_text(str(status))
            status = 0
    os._exit(status)
