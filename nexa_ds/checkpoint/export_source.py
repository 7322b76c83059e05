"""Tell which run an export came from, so that only the same run replaces it unasked.

What a run learns depends on its recipe, its corpus and where it began. An export records those, and no path, so a run
is still known after it has trained on or moved. For an export without that record, the weights decide.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from nexa_ds.checkpoint.lineage import _run_of
from nexa_ds.checkpoint.recipe_history import changes_in, last_stages
from nexa_ds.checkpoint.restore import state_readers
from nexa_ds.checkpoint.store import candidates, read_manifest
from nexa_ds.checkpoint.stored import StoredModel, _lineage_of
from nexa_ds.checkpoint.tensors import RangeReader
from nexa_ds.config import RunConfig, parse_config
from nexa_ds.errors import InputError
from nexa_ds.keys import key64
from nexa_ds.model.architectures import _parameter_shapes
from nexa_ds.privacy import Redactor

_STAGE_KEYS = ("kind", "run", "first_step", "corpus_fingerprint", "optimizer", "lr")


def public_lineage(stored: StoredModel) -> list[dict[str, Any]]:
    """The model's lineage without paths or account names. A name on the Hub is public, and stays."""
    redactor, stages = Redactor([stored.path]), []
    for stage in _lineage_of(stored):
        stage = dict(stage)
        if not stage.get("on_hub"):
            stage["run"] = redactor.name(stage["run"])
        if "data" in stage:
            stage["data"] = [redactor.name(name) for name in stage["data"]]
        if "changes" in stage:
            stage["changes"] = redactor.values(stage["changes"])
        stages.append(stage)
    return stages


def source_record(stored: StoredModel) -> dict[str, Any]:
    """What an export records of a checkpoint's run: its stages, and a hash of each setting that it began with."""
    lineage = _lineage_of(stored)
    recipe = parse_config(stored.manifest["config"]).recipe()
    for change in reversed(changes_in(last_stages(lineage, ["change"]))):
        recipe[change.key] = change.old
    hashes = {key: f"{key64(str(value)):016x}" for key, value in recipe.items() if value != "unset"}
    return {"stages": _outline(public_lineage(stored)), "recipe": hashes}


def is_same_source(recorded: dict[str, Any], current: dict[str, Any]) -> bool:
    """Compare two results of `source_record`. A setting that Nexa has gained since the first does not count."""
    gained = RunConfig().recipe().keys() - recorded["recipe"].keys()
    has_same_recipe = recorded["recipe"] == {key: own for key, own in current["recipe"].items() if key not in gained}
    return has_same_recipe and has_same_stages(recorded["stages"], current["stages"])


def has_same_stages(first: Sequence[dict[str, Any]], second: Sequence[dict[str, Any]]) -> bool:
    """Whether two lineages are one run's. Either may go on with further changes."""
    shorter, longer = sorted((_outline(first), _outline(second)), key=len)
    return longer[: len(shorter)] == shorter and all(stage["kind"] == "change" for stage in longer[len(shorter) :])


def has_kept_weights(stored: StoredModel, tensors: Mapping[str, torch.Tensor]) -> bool:
    """Whether `stored`, or another checkpoint that its run has kept, holds these tensors after rounding."""
    shapes = _parameter_shapes(stored.model)
    if any(shapes.get(name) != list(values.shape) for name, values in tensors.items()):
        return False
    for weights in _kept_weights(stored):
        with suppress(InputError, OSError):  # damaged, or pruned just now
            if all(torch.equal(weights.read(name, own.shape).to(own.dtype), own) for name, own in tensors.items()):
                return True
    return False


def run_folders(stored: StoredModel) -> list[Path]:
    """A checkpoint's run, and the folders where that has put the steps that it took again."""
    run = _run_of(stored.path)
    return [run, *sorted(run.glob("superseded/*"))]


def _kept_weights(stored: StoredModel) -> Iterator[RangeReader]:
    yield stored.weights
    if stored.manifest:
        for directory in (one for folder in run_folders(stored) for one in candidates(folder)):
            with suppress(InputError, OSError):
                yield state_readers(directory, read_manifest(directory))["weight"]


def _outline(lineage: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: stage[key] for key in _STAGE_KEYS if key in stage} for stage in lineage]
