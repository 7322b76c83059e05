"""The arguments of `nexa pretrain` and `Trainer`, checked and in one form."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from nexa_ds.arguments import as_path, as_paths, check_number, split_step, split_url
from nexa_ds.checkpoint.manifest import Sources
from nexa_ds.errors import InputError
from nexa_ds.hf.hub import is_hub_name
from nexa_ds.ingest.inputs.listing import split_domain_name
from nexa_ds.privacy import without_credentials


@dataclass(frozen=True)
class Request:
    """What to train, on what, and where. The fields are the flags of `nexa pretrain`."""

    out: Path
    config: str | None = None  # None is the run's own settings, or its parent's, or else tiny or upcycle
    overrides: tuple[str, ...] = ()
    data: tuple[str, ...] = ()
    stop_after: int | None = None
    init_from: Path | None = None
    allow_changes: bool = False
    branch_from: str | None = None
    anneal: int | None = None
    is_repeat: bool = False  # of a request that the run accepted before any checkpoint, so run.json has its settings

    @property
    def names_a_run(self) -> bool:
        """False for the short form of the command, which goes on with whatever `out` holds."""
        return bool(self.config or self.data or self.init_from or self.branch_from)

    def sources(self) -> Sources:
        source, config = self.init_from, self.config
        if config and Path(config).suffix and os.path.isfile(os.path.expanduser(config)):
            config = os.path.abspath(os.path.expanduser(config))
        return Sources(
            config_name=config,
            data=tuple(map(_absolute_input, self.data)),
            init_from=None if not source else str(source) if is_hub_name(source) else os.path.abspath(source),
            branch_from=self.branch_from and os.path.abspath(self.branch_from),
            anneal=self.anneal,
        )

    def with_sources(self, sources: Sources) -> "Request":
        source = Path(sources.init_from) if sources.init_from else None
        return replace(
            self, data=sources.data, init_from=source, branch_from=sources.branch_from, anneal=sources.anneal
        )


def checked_request(
    config: object,
    data: object,
    out: object,
    steps: int | None,
    overrides: Mapping[str, Any] | Sequence[str] | None,
    stop_after: int | None,
    init_from: object,
    allow_changes: bool,
    time_limit: float | None,
    branch_from: object = None,
    anneal: int | None = None,
) -> Request:
    """Check the arguments of `Trainer`, and put them in the command line's form."""
    check_number("steps", steps, 1)
    check_number("stop_after", stop_after, 1)
    check_number("time_limit", time_limit, 0.0)
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items()]
    if overrides and not isinstance(overrides, list | tuple):
        overrides = [cast(str, overrides)]
    settings = list(overrides or ())
    if not all(isinstance(setting, str) for setting in settings):
        raise InputError(f'overrides is {overrides!r:.80}. Pass a dictionary, such as {{"nexa.seed": 1}}.')
    flags = {"nexa.steps": steps, "nexa.time_limit_minutes": time_limit}
    settings += [f"{key}={value}" for key, value in flags.items() if value is not None]
    _check_branch(branch_from, anneal, init_from, out, settings)
    name = "tiny" if config is None else as_path("config", config).stem
    run = Path("runs", name) if out is None else as_path("out", out)
    source = None if init_from is None else as_path("init_from", init_from)
    parent = None if branch_from is None else str(as_path("branch_from", branch_from))
    named, paths = None if config is None else str(config), as_paths("data", data)
    return Request(run, named, tuple(settings), paths, stop_after, source, allow_changes, parent, anneal)


def _check_branch(branch_from: object, anneal: int | None, init_from: object, out: object, settings: list[str]) -> None:
    check_number("anneal", anneal, 1)
    if branch_from is None:
        if anneal:
            raise InputError("--anneal makes a branch. Pass --branch-from RUN, and a new --out.")
        return
    if init_from is not None:
        raise InputError("--branch-from and --init-from exclude each other. Pass one.")
    if out is None:
        raise InputError("--branch-from needs --out, to name the new run.")
    parent, run = split_step(as_path("branch_from", branch_from))[0].resolve(), as_path("out", out).resolve()
    if parent == run:
        raise InputError(f"--branch-from and --out both name {out}. A branch needs its own --out.")
    check_anneal(anneal, settings)


def check_anneal(anneal: int | None, settings: Sequence[str]) -> None:
    if anneal and (clash := [one for one in settings if one.startswith(("nexa.steps", "nexa.schedule"))]):
        raise InputError(f"--anneal sets the run's length and schedule, so {clash[0]} cannot hold. Leave one out.")


def _absolute_input(given: str) -> str:
    if split_url(given)[1]:
        return without_credentials(given)
    name, path = split_domain_name(given)
    return f"{name}={os.path.abspath(os.path.expanduser(path))}" if name else os.path.abspath(path)
