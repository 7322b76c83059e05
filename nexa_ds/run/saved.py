"""The settings that a request inherits: what the run was last started with, or what its parent saved."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from nexa_ds.arguments import split_step
from nexa_ds.checkpoint.choice import choose
from nexa_ds.checkpoint.store import (
    candidates,
    has_diverged,
    is_export,
    newest_manifest,
)
from nexa_ds.config import RunConfig, parse_config
from nexa_ds.config.loading import check_same_version, merge
from nexa_ds.errors import InputError
from nexa_ds.storage.files import read_checked

RUN_RECORD = "run.json"


def record_of(run: Path) -> dict[str, Any]:
    """The settings and corpus that the run last accepted. They can be newer than any of its checkpoints.

    It has the keys of a manifest's description, and `request`. Without a sound one, the newest manifest stands in.
    """
    with suppress(OSError):
        if record := read_checked(run / RUN_RECORD):
            return record
    return newest_manifest(run)


def inherited_config(
    saved: dict[str, Any], overrides: tuple[str, ...], ranks: int, is_new_branch: bool = False
) -> RunConfig:
    """Apply overrides to saved settings. A time limit belongs to one job, and parallelism shrinks to fit `ranks`."""
    for_this_job = {
        "expert_parallel": {"autoep_size": math.gcd(saved["expert_parallel"]["autoep_size"], ranks)},
        "nexa": {"sequence_parallel": math.gcd(saved["nexa"]["sequence_parallel"], ranks), "time_limit_minutes": 0},
    }
    settings = merge(saved, for_this_job)
    for section, key in (
        ("data", "mixture"),
        ("data", "repeat"),
        ("routing", "experts"),
    ):  # set whole, it replaces the saved one
        if any(override.partition("=")[0].strip() == f"nexa.{section}.{key}" for override in overrides):
            settings["nexa"][section] = settings["nexa"][section] | {key: {}}
    config = parse_config(settings, overrides, "The saved settings")
    check_same_version(saved, {"nexa": {"recipe_version": config.nexa.recipe_version}})
    keys = [override.partition("=")[0].strip() for override in overrides]
    sets_mixture = any(key.startswith("nexa.data.mixture") for key in keys) and "nexa.data.phases" not in keys
    if sets_mixture and (is_new_branch or config.nexa.data.mixture != saved["nexa"]["data"]["mixture"]):
        return config.updated({"nexa.data.phases": []})  # or an inherited phase would override what was just asked for
    return config


def parse_branch(given: str) -> tuple[Path, int | str | None]:
    return split_step(Path(given).expanduser())


def branch_points(given: str) -> list[Path]:
    """The checkpoints that `given` may mean, the preferred one first."""
    source, step = parse_branch(given)
    if is_export(source):
        raise InputError(
            f"{source} is an export, which has no optimizer state. Branch from its run, or use --init-from."
        )
    if not (found := candidates(source)):
        raise InputError(f"--branch-from {source} holds no checkpoint. Give the --out of `nexa pretrain`.")
    if step is None:
        return sorted(found, key=has_diverged)
    choice = choose(Path(given).expanduser())
    return [choice.directory] if choice else []
