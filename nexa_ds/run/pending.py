"""A request that no run has taken up yet. It is written down before any work, so that `--out RUN` alone repeats it.

Once the run has checked it and has its corpus, run.json takes its place.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from nexa_ds.checkpoint.manifest import RUN_RECORD, Sources, read_run_record
from nexa_ds.checkpoint.store import checkpoints_of
from nexa_ds.config import RunConfig, parse_config
from nexa_ds.config.loading import override_key
from nexa_ds.errors import InputError, NexaError
from nexa_ds.ingest.inputs.listing import split_domain_name
from nexa_ds.ingest.source import format_of
from nexa_ds.run.request import Request, check_anneal
from nexa_ds.storage.files import read_checked, write_checked
from nexa_ds.storage.locks import exclusive
from nexa_ds.telemetry.logs import START_ERROR

_PENDING = "request.json"


class _Pending(BaseModel):
    """The content of request.json."""

    sources: Sources
    overrides: list[str]
    is_repeat: bool
    names_a_run: bool
    has_begun: bool  # the run had a checkpoint, so this is a change
    was_refused: bool = False
    displaced: "_Pending | None" = None  # an interrupted change, which holds again if this one is refused

    def is_for(self, request: Request) -> bool:
        return (self.sources, self.overrides) == (request.sources(), _lasting(request.overrides))


def completed(request: Request) -> Request:
    """Complete the short form of the command, which names no config, data or parent, from what the run has recorded."""
    pending, accepted = _pending_in(request.out), None if checkpoints_of(request.out) else read_run_record(request.out)
    if pending and not pending.has_begun:
        _check_drops_nothing(request, pending.sources, pending.overrides, pending.was_refused)
    elif accepted and accepted.request:
        _check_drops_nothing(request, accepted.request, (), False)
    if request.names_a_run:
        return request
    if pending and (pending.names_a_run or not pending.was_refused):
        check_anneal(pending.sources.anneal, request.overrides)
        is_corrected = pending.was_refused and _lasting(request.overrides)
        earlier = list(filter(_names_a_setting, pending.overrides)) if is_corrected else pending.overrides
        return replace(
            request.with_sources(pending.sources),
            config=pending.sources.config_name,
            overrides=(*(one for one in earlier if one not in request.overrides), *request.overrides),
            allow_changes=request.allow_changes or pending.has_begun,
            is_repeat=pending.is_repeat,
        )
    if accepted and accepted.request:
        check_anneal(accepted.request.anneal, request.overrides)
        return replace(request.with_sources(accepted.request), is_repeat=True)
    return request


def _check_drops_nothing(request: Request, asked: Sources, overrides: Sequence[str], was_refused: bool) -> None:
    """A command that names only data may be meant to go on, to correct a path, or to start another model."""
    if request.config or request.init_from or request.branch_from or not request.data:
        return
    if was_refused and request.sources().data == asked.data:  # what it leaves out was the mistake
        return
    flags = {"--config": asked.config_name, "--init-from": asked.init_from, "--branch-from": asked.branch_from}
    lacking = [f"{flag} {value}" for flag, value in flags.items() if value]
    if not request.overrides:
        lacking += [f"--set {one}" for one in overrides]
    if lacking:
        raise InputError(
            f"{request.out} was asked for with {' '.join(lacking)}, which this command leaves out. Give the whole "
            "command again or, for another model, name its --config or choose another --out."
        )


def _holds_data(request: Request) -> bool:
    """One file may be a note or the job's own output."""
    is_named = any(os.path.realpath(split_domain_name(one)[1]) == os.path.realpath(request.out) for one in request.data)
    files = (path for path in request.out.rglob("*") if path.is_file() and format_of(path, {})[0])
    return is_named or len(list(islice(files, 2))) == 2


def check_run_directory(request: Request) -> None:
    """Raise if the run would overwrite files that Nexa did not write, or if nothing says what it was to be."""
    run = request.out
    was_opened = (run / ".lock").exists()
    ours = was_opened or any(run.glob("checkpoints/step-*/rank-*.safetensors"))
    in_the_way = ("*.jsonl", "*config.json", RUN_RECORD, _PENDING, "tokenizer.json", "checkpoints", "trained")
    if run.is_file() or (not ours and any(path for pattern in in_the_way for path in run.glob(pattern))):
        raise InputError(f"{run} holds files that a run would overwrite. Choose another --out.")
    if not ours and _holds_data(request):
        raise InputError(f"{run} is a folder of data, and a run needs a folder of its own. Choose another --out.")
    is_known = any(read_checked(run / name) for name in (_PENDING, RUN_RECORD)) or (run / "checkpoints").exists()
    if was_opened and not is_known and not request.names_a_run:
        raise InputError(
            f"A job stopped in {run} before it could record its settings. Give the whole command again, with its "
            "--config, --data and --init-from, or choose another --out."
        )


def record(request: Request) -> None:
    """The caller holds the run's lock. A run that has begun can be changed only with --allow-changes."""
    has_begun = bool(checkpoints_of(request.out))
    if request.allow_changes or not has_begun:
        pending = _Pending(
            sources=request.sources(),
            overrides=_lasting(request.overrides),
            is_repeat=request.is_repeat,
            names_a_run=request.names_a_run and not request.is_repeat,
            has_begun=has_begun,
        )
        if has_begun and (earlier := _pending_in(request.out)):
            pending.displaced = earlier.displaced if earlier.is_for(request) else earlier
        write_checked(request.out / _PENDING, pending.model_dump())
    (request.out / START_ERROR).unlink(missing_ok=True)


def settle(run: Path) -> None:
    (run / _PENDING).unlink(missing_ok=True)


def note_failure(request: Request, cause: str, was_refused: bool) -> None:
    """Leave word for the dashboard that a job could not start. The caller holds the run's lock."""
    run = request.out
    with suppress(OSError):
        (run / START_ERROR).parent.mkdir(exist_ok=True)
        (run / START_ERROR).write_text(cause, "utf-8", "backslashreplace")
        if not (was_refused and (pending := _pending_in(run))):
            return
        if not pending.has_begun:
            write_checked(run / _PENDING, pending.model_dump() | {"was_refused": True})
        elif pending.is_for(request) and pending.displaced:
            write_checked(run / _PENDING, pending.displaced.model_dump())
        elif pending.is_for(request):  # the run goes on as it was
            settle(run)


def record_early(request: Request) -> None:
    """For the command, which takes seconds to import PyTorch and may then download a model."""
    check_run_directory(request)
    with _unless_in_use(request.out) as is_free:
        if is_free:
            record(request)


def note_early_failure(request: Request, error: NexaError) -> None:
    if (request.out / ".lock").exists():
        with suppress(OSError), _unless_in_use(request.out) as is_free:
            if is_free:
                note_failure(request, str(error), isinstance(error, InputError))


@contextmanager
def _unless_in_use(run: Path) -> Iterator[bool]:
    """Lock the run if no job holds it. If one does, this job is turned away later."""
    with ExitStack() as stack:
        try:
            stack.enter_context(exclusive(run))
        except InputError:
            yield False
        else:
            yield True


def _pending_in(run: Path) -> _Pending | None:
    stored = read_checked(run / _PENDING) if run.is_dir() else None
    return _Pending(**stored) if stored and stored["has_begun"] == bool(checkpoints_of(run)) else None


def _lasting(overrides: tuple[str, ...]) -> list[str]:
    """The overrides as they would hold for another job, which has its own time limit and working directory."""
    lasting = []
    for override in overrides:
        key = override_key(override)
        if key == "nexa.eval.benchmarks":
            with suppress(InputError):
                override = f"{key}={json.dumps(parse_config({}, [override]).nexa.eval.benchmarks)}"
        if key != "nexa.time_limit_minutes":
            lasting.append(override)
    return lasting


def _names_a_setting(override: str) -> bool:
    """False for a mistyped key. A wrong value needs no such test, since the corrected one comes later and wins."""
    key, settings = override_key(override), RunConfig().model_dump()
    for part in key.split("."):
        if not isinstance(settings, dict) or not settings:  # it goes on within a table or a list
            break
        if part not in settings:
            return False
        settings = settings[part]
    return "=" in override
