"""The settings that a request inherits: what the run was last started with, or what its parent saved."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.store import (
    _has_diverged,
    _newest_manifest,
    candidates,
    checkpoints_of,
    is_export,
    read_manifest,
)
from nexa_ds.config import RunConfig, parse_config
from nexa_ds.config.loading import _check_same_version, merge
from nexa_ds.errors import InputError
from nexa_ds.files import _read_checked

_RECORD = "run.json"


def _record_of(run: Path) -> dict[str, Any]:
    """The settings and corpus that the run last accepted. They can be newer than any of its checkpoints.

    It has the keys of a manifest's description, and `request`. Without a sound one, the newest manifest stands in.
    """
    with suppress(OSError):
        if record := _read_checked(run / _RECORD):
            return record
    return _newest_manifest(run)


def _inherited_config(saved: dict[str, Any], overrides: tuple[str, ...], ranks: int) -> RunConfig:
    """Apply overrides to saved settings. A time limit belongs to one job, and parallelism shrinks to fit `ranks`."""
    for_this_job = {
        "expert_parallel": {"autoep_size": math.gcd(saved["expert_parallel"]["autoep_size"], ranks)},
        "nexa": {"sequence_parallel": math.gcd(saved["nexa"]["sequence_parallel"], ranks), "time_limit_minutes": 0},
    }
    settings = merge(saved, for_this_job)
    for section, key in (("data", "mixture"), ("routing", "experts")):  # set whole, it replaces the saved one
        if any(override.partition("=")[0].strip() == f"nexa.{section}.{key}" for override in overrides):
            settings["nexa"][section] = settings["nexa"][section] | {key: {}}
    config = parse_config(settings, overrides, "The saved settings")
    _check_same_version(saved, {"nexa": {"recipe_version": config.nexa.recipe_version}})
    return config


def _parse_branch(given: str) -> tuple[Path, int | None]:
    """Split RUN[@STEP]. A folder's own name may hold an @."""
    source = Path(given).expanduser()
    if source.exists() or "@" not in source.name:
        return source, None
    run, _, step = str(source).rpartition("@")
    if not re.fullmatch(r"(step-)?[0-9][0-9,_]*", step):
        raise InputError(f"--branch-from {given}: write RUN or RUN@STEP, such as {run}@1000.")
    return Path(run), int(re.sub(r"\D", "", step))


def _branch_points(given: str) -> list[Path]:
    """The checkpoints that `given` may mean, the preferred one first."""
    source, step = _parse_branch(given)
    if is_export(source):
        raise InputError(
            f"{source} is an export, which has no optimizer state. Branch from its run, or use --init-from."
        )
    if not (found := candidates(source)):
        raise InputError(f"--branch-from {source} holds no checkpoint. Give the --out of `nexa pretrain`.")
    if step is None:
        return sorted(found, key=_has_diverged)
    kept = checkpoints_of(source) or {read_manifest(source)["step"]: source}
    if step not in kept:
        raise InputError(
            f"{source} has not kept step {step}. Branch from one that it has: {', '.join(map(str, kept))}."
        )
    return [kept[step]]
