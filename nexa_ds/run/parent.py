"""Tell whether the model that a run began from is still what its name means."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nexa_ds.arguments import split_step
from nexa_ds.checkpoint.choice import choose
from nexa_ds.checkpoint.store import is_export, newest_manifest, read_manifest
from nexa_ds.errors import InputError
from nexa_ds.keys import key64
from nexa_ds.run.request import Request
from nexa_ds.run.saved import branch_points

_SAMPLED_BYTES = 2**16


def names_the_same(source: Path, recorded: Sequence[str]) -> bool:
    """Whether `source` is the recorded model, or another step of the same run."""
    run = split_step(source)[0]
    return bool({str(run), str(run.resolve())} & {str(split_step(Path(name))[0]) for name in recorded})


def weights_id(model: Path) -> str:
    """A name for the weights of a checkpoint or a model's folder, from its checksums or a sample of its bytes."""
    if not is_export(model):
        return f"{key64(sorted(read_manifest(model)['files'].items())):016x}"
    samples = []
    for path in sorted(model.glob("model*.safetensors")):
        with open(path, "rb") as file:
            for part in range(8):
                file.seek(path.stat().st_size * part // 8)
                samples.append(file.read(_SAMPLED_BYTES))
    return f"{key64(samples):016x}"


def moved_notice(request: Request, manifest: dict[str, Any]) -> str:
    """For a command that names the parent again, say if that name has come to mean other weights."""
    with suppress(InputError, OSError):  # the run no longer needs its parent
        if request.init_from and (change := _change_of_source(request.init_from, manifest.get("lineage", []))):
            return _notice(request.init_from, change, "start")
        if request.branch_from and (origin := manifest["branch_from"]):
            now = newest_manifest(branch_points(request.branch_from)[0]).get("step")
            if origin.get("asked_step", now) != now:
                return _notice(request.branch_from, f"from step {origin['asked_step']} to step {now}", "branch")
    return ""


def _change_of_source(source: Path, lineage: list[dict[str, Any]]) -> str:
    starts = [index for index, stage in enumerate(lineage) if stage["kind"] == "init"]
    choice = None if is_export(source) else choose(source)
    if not starts or not (choice or is_export(source)):
        return ""
    then, weights = lineage[starts[-1] - 1].get("last_step"), lineage[starts[-1]].get("parent_weights")
    if choice and then not in (None, now := read_manifest(choice.directory)["step"]):
        return f"from step {then} to step {now}"
    return "to other weights" if weights not in (None, weights_id(choice.directory if choice else source)) else ""


def _notice(parent: object, change: str, verb: str) -> str:
    return (
        f"The parent {parent} has moved since this run began, {change}. This run keeps the earlier weights. "
        f"To {verb} from the present ones, choose another --out."
    )
