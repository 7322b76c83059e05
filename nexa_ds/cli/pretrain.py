import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Exit, Option

from nexa_ds.cli.options import Data, MoreData, Overrides, all_data
from nexa_ds.errors import InputError, Interrupted, NexaError, from_os_error

if TYPE_CHECKING:
    from nexa_ds.cluster.stopping import StopRequest
    from nexa_ds.run.request import Request


def command(
    config: Annotated[
        str | None,
        Option(
            metavar="NAME_OR_FILE",
            help="tiny, mini, cot, ultramax, add-experts, upcycle, or a file.  "
            "[default: the run's own; with --init-from an open model, add-experts or upcycle; or else tiny]",
        ),
    ] = None,
    data: Data = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="The run directory.  [default: runs/CONFIG]")] = None,
    steps: Annotated[
        int | None, Option(min=1, help="The length of the schedule.  [default: the recipe's, up to four epochs]")
    ] = None,
    stop_after: Annotated[int | None, Option(min=1, metavar="STEP", help="Save and pause after this step.")] = None,
    ranks: Annotated[
        int | None, Option(min=1, max=1024, help="Ranks to start here.  [default: one a GPU, or 1]")
    ] = None,
    init_from: Annotated[
        Path | None, Option(metavar="RUN_OR_MODEL", help="Start from a run, a model's folder or a Hugging Face name.")
    ] = None,
    overrides: Overrides = None,
    max_restarts: Annotated[int, Option(min=0, max=10**9, help="How often to restart after a rank fails.")] = 0,
    time_limit: Annotated[
        float | None, Option(min=0, metavar="MINUTES", help="Save and exit 75 within this time.")
    ] = None,
    allow_changes: Annotated[bool, Option("--allow-changes", help="Resume with a changed recipe or corpus.")] = False,
    local_rank: Annotated[int | None, Option("--local_rank", "--local-rank", hidden=True)] = None,
    more_data: MoreData = None,
    branch_from: Annotated[
        str | None, Option(metavar="RUN[@STEP]", help="Go on from this run's checkpoint, as a new run in --out.")
    ] = None,
    anneal: Annotated[
        int | None, Option(min=1, metavar="STEPS", help="With --branch-from, decay the rate to 0 in so many steps.")
    ] = None,
) -> None:
    """Train a model. The same command again resumes it, and so does --out RUN alone.

    Example: nexa pretrain --config mini --data corpora/papers --set nexa.optimizer.lr=1e-3
    """
    from nexa_ds.cluster.environment import before_importing_torch
    from nexa_ds.cluster.launcher import placement, restore_granted_devices
    from nexa_ds.cluster.stopping import StopRequest

    before_importing_torch()
    stop = StopRequest()  # before anything slow, so that no signal finds a rank unprepared
    restore_granted_devices()  # before any library starts CUDA, which reads the variable once
    from nexa_ds.cluster.supervisor import supervise
    from nexa_ds.run import pending
    from nexa_ds.run.recipe import config_of
    from nexa_ds.run.request import checked_request
    from nexa_ds.terminal import quiet_libraries

    quiet_libraries()
    paths = all_data(data, more_data) or None
    request = checked_request(
        config, paths, out, steps, overrides, stop_after, init_from, allow_changes, time_limit, branch_from, anneal
    )
    place = placement()
    is_first = place is None or place.rank == 0
    whole = request
    try:
        whole = pending.completed(request)
        if is_first:
            pending.record_early(whole)
        if place is None:
            config_of(whole)  # a mistake is reported before the slow search for GPUs
            gpus = _gpus()  # also with --ranks, so that unusable GPUs are reported once
            ranks = ranks or gpus or 1
            config_of(whole, ranks).check_ranks(ranks)
        elif ranks and ranks != place.size:
            raise InputError(f"--ranks is {ranks}, but the launcher started {place.size}. Leave --ranks out.")
    except NexaError as error:
        if is_first:
            pending.note_early_failure(whole, error)
        raise
    if place is None and ranks and (ranks > 1 or max_restarts):
        arguments = sys.argv[1:] if sys.argv[1:2] == ["pretrain"] else ["pretrain", *sys.argv[1:]]
        raise Exit(supervise(arguments, ranks, max_restarts, stopping=bool(stop.reason())))
    _run_rank(request, whole, place.rank if place else 0, stop)


def _gpus() -> int:
    from nexa_ds.cluster.devices import usable_gpus

    return usable_gpus()


def _run_rank(request: "Request", whole: "Request", rank: int, stop: "StopRequest") -> NoReturn:
    """Train in this process, and end it with the job's exit status. `whole` is the request as it was recorded."""
    from nexa_ds.cluster.process import Process, known_cause
    from nexa_ds.cluster.supervisor import leave
    from nexa_ds.privacy import without_credentials
    from nexa_ds.run.pending import note_early_failure
    from nexa_ds.terminal import say
    from nexa_ds.trainer import CommandTrainer

    def fail(error: NexaError) -> NoReturn:
        say(f"nexa: {error}" if rank == 0 else f"nexa (rank {rank}): {str(error).splitlines()[0]}")
        leave(error.exit_status)

    sys.argv[:] = map(without_credentials, sys.argv)  # W&B records the command line
    trainer = None
    try:
        trainer = CommandTrainer(request, Process(stop, fail))
        trainer.train()
        leave(0)
    except NexaError as error:
        if trainer and isinstance(error, Interrupted):  # it has said so itself
            trainer.close()
            leave(error.exit_status)
        if not trainer and rank == 0:
            note_early_failure(whole, error)
        fail(error)
    except Exception as error:  # every rank must end, and a supervisor may restart it
        cause = from_os_error(error) if isinstance(error, OSError) else known_cause(error) or traceback.format_exc()
        say(f"nexa (rank {rank}): {cause}")
        leave(1, deliberate=False)
