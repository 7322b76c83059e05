import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Exit, Option

from nexa_ds.cli.options import Config, Data, MoreData, Overrides, all_data
from nexa_ds.errors import InputError, NexaError, from_os_error

if TYPE_CHECKING:
    from nexa_ds.cluster.launcher import Placement
    from nexa_ds.cluster.stopping import StopRequest
    from nexa_ds.session.request import Request

_MIN_RENDEZVOUS_SECONDS = 120


def command(
    config: Config = "tiny",
    data: Data = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="The run directory.  [default: runs/CONFIG]")] = None,
    steps: Annotated[int | None, Option(min=1, help="The length of the schedule.")] = None,
    stop_after: Annotated[int | None, Option(min=1, metavar="STEP", help="Save and pause after this step.")] = None,
    ranks: Annotated[int | None, Option(min=1, help="Ranks to start here.  [default: one a GPU, or 1]")] = None,
    init_from: Annotated[Path | None, Option(metavar="RUN_OR_MODEL", help="Start from this model's weights.")] = None,
    overrides: Overrides = None,
    max_restarts: Annotated[int, Option(min=0, help="How often to restart after a rank fails.")] = 0,
    time_limit: Annotated[
        float | None, Option(min=0, metavar="MINUTES", help="Save and exit 75 within this time.")
    ] = None,
    allow_changes: Annotated[bool, Option("--allow-changes", help="Resume with a changed recipe or corpus.")] = False,
    local_rank: Annotated[int | None, Option("--local_rank", "--local-rank", hidden=True)] = None,
    more_data: MoreData = None,
) -> None:
    """Train a model. The same command again resumes it.

    Example: nexa pretrain --config mini --data corpora/papers --set nexa.optimizer.lr=1e-3
    """
    from nexa_ds.cluster.allocator import before_importing_torch
    from nexa_ds.cluster.launcher import Placement, placement
    from nexa_ds.cluster.stopping import StopRequest

    before_importing_torch()
    stop = StopRequest()  # before anything slow, so that no signal finds a rank unprepared
    from nexa_ds.cluster.supervisor import supervise
    from nexa_ds.session.request import Request
    from nexa_ds.telemetry.terminal import quiet_libraries

    quiet_libraries()
    flags = {"nexa.steps": steps, "nexa.time_limit_minutes": time_limit}
    settings = (*(overrides or ()), *(f"{key}={value}" for key, value in flags.items() if value is not None))
    run = out or Path("runs", Path(config).stem)
    request = Request(run, config, settings, all_data(data, more_data), stop_after, init_from, allow_changes)
    place = placement()
    if place is None:
        checked = request.load_config()
        gpus = _gpus()  # also with --ranks, so that unusable GPUs are reported once
        ranks = ranks or gpus or 1
        checked.check_ranks(ranks)
        if ranks > 1 or max_restarts:
            arguments = sys.argv[1:] if sys.argv[1:2] == ["pretrain"] else ["pretrain", *sys.argv[1:]]
            raise Exit(supervise(arguments, ranks, max_restarts, stopping=bool(stop.reason())))
    elif ranks and ranks != place.size:
        raise InputError(f"--ranks is {ranks}, but the launcher started {place.size}. Leave --ranks out.")
    _run_rank(request, place or Placement(), stop)


def _gpus() -> int:
    from nexa_ds.cluster.devices import _usable_gpus

    return _usable_gpus()


def _run_rank(request: "Request", place: "Placement", stop: "StopRequest") -> NoReturn:
    from nexa_ds.cluster.launcher import restore_granted_devices
    from nexa_ds.cluster.supervisor import leave
    from nexa_ds.telemetry.terminal import say

    def fail(error: NexaError) -> NoReturn:
        say(f"nexa: {error}" if place.rank == 0 else f"nexa (rank {place.rank}): {str(error).splitlines()[0]}")
        leave(error.exit_status)

    try:
        restore_granted_devices()  # before any library starts CUDA, which reads the variable once
        config = request.load_config()
        config.check_ranks(place.size)
        from nexa_ds.cluster.devices import _unused_gpus_notice
        from nexa_ds.cluster.ranks import join

        world = join(place, max(_MIN_RENDEZVOUS_SECONDS, config.nexa.guard.hang_seconds))
        if place.rank == 0 and (notice := _unused_gpus_notice()):
            say(f"nexa: {notice}")
        from nexa_ds.train import pretrain

        leave(pretrain(request, config, world, stop, fail))
    except NexaError as error:
        fail(error)
    except Exception as error:  # every rank must end, and a supervisor may restart it
        say(f"nexa (rank {place.rank}): {_explain(error)}")
        leave(1, deliberate=False)


def _explain(error: Exception) -> str:
    from nexa_ds.cluster.rescue import is_out_of_memory

    if isinstance(error, OSError):
        return str(from_os_error(error))
    if is_out_of_memory(error):
        return (
            "out of memory outside a micro-batch, so smaller ones would not help. `nexa plan` finds a layout that fits."
        )
    if any(text in str(error) for text in ("Connection closed", "Connection reset", "Broken pipe")):
        return "lost contact with another rank."
    return traceback.format_exc()
