"""Decide whether an export may replace what its folder holds: only an unedited export of the same run.

What a run learns depends on its recipe, its corpus and where it began. An export records those, and no path, so a run
is still known after it has trained on or moved. For an export without that record, the weights decide.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from nexa_ds.checkpoint.lineage import changes_in, last_stages
from nexa_ds.checkpoint.manifest import Manifest, read_manifest, run_of
from nexa_ds.checkpoint.restore import state_readers
from nexa_ds.checkpoint.store import candidates
from nexa_ds.checkpoint.tensors import EXPORT_SUMS, RangeReader
from nexa_ds.config import RunConfig
from nexa_ds.corpus.trained import TRAINED
from nexa_ds.errors import InputError
from nexa_ds.hf.checksums import CARD, EXPORT_FILES, changed_files, recorded_source
from nexa_ds.hf.stored import StoredModel, lineage_of, public_lineage
from nexa_ds.keys import key64
from nexa_ds.model.spec import parameter_shapes
from nexa_ds.storage.files import is_vacant
from nexa_ds.telemetry.logs import read_log

_COMPARED_TENSOR = "model.layers.0.self_attn.o_proj.weight"
_WRITING_NS = 10 * 10**9  # an export's small files are written within this time of its card
# Earlier releases kept no checksum of the card. It counts as unedited if it still has the form that they wrote.
_EARLIER_CARD = re.compile(
    r"""---
library_name: transformers
pipeline_tag: text-generation
tags: \[moe, nexa\](\nbase_model: \S+)?
---

# Nexa Mixture-of-Experts model

(Pretrained|Fine-tuned) with Nexa\. It is a stock \S+: load it with `AutoModelForCausalLM` and `AutoTokenizer`\.
It has had no safety training, and what it writes may be false\.(\n+\*\*(Training had diverged|SGLang's).*\*\*)*

\| Property \| Value \|
\| --- \| --- \|
\| Parameters \| [\d,]+, of which [\d,]+ are active for a token \|
\| Layers \| \d+ \|
\| Experts \| \d+ a layer, \d+ used \|
\| Context \| [\d,]+ tokens; trained on chunks of up to [\d,]+ \|
\| Training \| step (?P<step>[\d,]+) of [\d,]+, (?P<tokens>[\d,]+) predicted tokens \|
\| Optimizer \| .*, peak learning rate \S+( at width \d+)? \|
\| Validation loss \| (?P<loss>\S+|not measured at this step) \|
(\| (All|Recorded) stages \| [\d,]+ predicted tokens \|
)?
## Training( mixture

\| Domain \| Share of tokens \|
\| --- \| --- \|
(\| .* \| [\d.]+% \|
)+|
(
### \d+\. .*

(Training began from this model, whose licence applies to the result\.
|How this model was trained is not recorded\.
|(\| (Property|---|Steps|Data|Optimizer|Changes|Rollbacks|Mixture( from step [\d,]+)?) \| .* \|
)+))+)
## Experts

Training drew each domain's tokens to these experts, in every layer\.( Any other domain had none of its own\.
| )At inference the router reads the text alone\.

\| Expert \| Domain \|
\| --- \| --- \|
(\| \d+ \| .* \|
)+"""
)
_STAGE_KEYS = ("kind", "run", "first_step", "corpus_fingerprint", "optimizer", "lr")


def check_holds_only_an_export(out: Path) -> None:
    """Raise unless `out` is vacant or an earlier export. Other files are never replaced, whatever the flags."""
    if is_vacant(out):
        return
    if not out.is_dir() or not (recorded_source(out) or "nexa_seq_len" in _settings(out) or _earlier_card(out)):
        raise InputError(f"{out} holds files other than an earlier export. Choose another --out.")
    if others := [path.name for path in out.iterdir() if path.name not in (*EXPORT_FILES, EXPORT_SUMS, TRAINED)]:
        raise InputError(
            f"{out} holds files other than an earlier export, such as {min(others)}, which would be lost. "
            "Move them, or choose another --out."
        )


def check_is_own_export(out: Path, stored: StoredModel, manifest: Manifest) -> None:
    """Raise unless the export in `out`, if there is one, is of the same run as `stored`, and as Nexa wrote it."""
    if is_vacant(out):
        return
    remedy = "Pass --overwrite to replace it, or choose another --out."
    if edited := _edited_files(out):
        raise InputError(f"{out} holds an export whose {edited[0]} has been edited, damaged or removed. {remedy}")
    if recorded := recorded_source(out):
        is_own = is_same_source(recorded, source_record(stored, manifest))
    else:
        is_own = _is_earlier_export_of(out, stored)
    if not is_own:
        raise InputError(f"{out} holds the export of another run. {remedy}")


def file_stamps(out: Path) -> dict[str, int]:
    """When each file in `out` last changed."""
    return {path.name: path.lstat().st_mtime_ns for path in out.glob("*")}


def _edited_files(out: Path) -> list[str]:
    """A missing file of the model cannot be lost, and does not count."""
    edited = []
    if (out / EXPORT_SUMS).exists():
        edited = changed_files(out)
    elif "nexa_lineage" in _settings(out):  # it had checksums, and one deletes those to keep an edit
        edited = [EXPORT_SUMS]
    elif CARD in (stamps := file_stamps(out)):
        edited = [name for name in stamps if name.endswith(".json") and stamps[name] > stamps[CARD] + _WRITING_NS]
    if not recorded_source(out) and (out / CARD).exists() and not _earlier_card(out):
        edited.append(CARD)
    return edited


def _is_earlier_export_of(out: Path, stored: StoredModel) -> bool:
    """By its lineage, and then by its weights or, if the run has pruned that step, by the figures in its card."""
    lineage = lineage_of(stored)
    if recorded := _settings(out).get("nexa_lineage"):
        if not has_same_stages(recorded, lineage):
            return False
    elif any(stage["kind"] == "branch" for stage in lineage):  # a branch has its parent's steps and logs
        return False
    with suppress(OSError, SafetensorError), safe_open(out / "model.safetensors", "pt") as file:
        if has_kept_weights(stored, {_COMPARED_TENSOR: file.get_tensor(_COMPARED_TENSOR)}):
            return True
    card = _earlier_card(out)
    return card is not None and any(_has_logged(folder, card, bool(recorded)) for folder in run_folders(stored))


def _has_logged(run: Path, card: re.Match[str], has_same_lineage: bool) -> bool:
    step, tokens = (int(card[name].replace(",", "")) for name in ("step", "tokens"))
    if sum(row.get("tokens", 0) for row in read_log(run, "metrics") if row["step"] <= step) != tokens:
        return False
    if card["loss"].startswith("not measured"):
        return has_same_lineage
    losses = (row["val_loss"] for row in read_log(run, "evals") if row["step"] == step)
    return any(loss is not None and f"{loss:.4f}" == card["loss"] for loss in losses)


def _earlier_card(out: Path) -> re.Match[str] | None:
    card = out / CARD
    return _EARLIER_CARD.fullmatch(card.read_text("utf-8", "replace")) if card.is_file() else None


def _settings(out: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads((out / "config.json").read_bytes()))
    return {}


def source_record(stored: StoredModel, manifest: Manifest) -> dict[str, Any]:
    """What an export records of a checkpoint's run: its stages, and a hash of each setting that it began with."""
    lineage = lineage_of(stored)
    recipe = manifest.config.recipe()
    for change in reversed(changes_in(last_stages(lineage, ["change"]))):
        recipe[change.key] = change.old
    hashes = {key: f"{key64(str(value)):016x}" for key, value in recipe.items() if value != "unset"}
    return {"stages": _outline(public_lineage(stored)), "recipe": hashes}


def is_same_source(recorded: dict[str, Any], current: dict[str, Any]) -> bool:
    """Compare two results of `source_record`. A setting that Nexa has gained since the first does not count."""
    gained = RunConfig().recipe().keys() - recorded["recipe"].keys()
    has_same_recipe = recorded["recipe"] == {key: own for key, own in current["recipe"].items() if key not in gained}
    return has_same_recipe and has_same_stages(recorded["stages"], current["stages"])


def has_same_stages(first: Sequence[Mapping[str, Any]], second: Sequence[Mapping[str, Any]]) -> bool:
    """Whether two lineages are one run's. Either may go on with further changes."""
    shorter, longer = sorted((_outline(first), _outline(second)), key=len)
    return longer[: len(shorter)] == shorter and all(stage["kind"] == "change" for stage in longer[len(shorter) :])


def has_kept_weights(stored: StoredModel, tensors: Mapping[str, torch.Tensor]) -> bool:
    """Whether `stored`, or another checkpoint that its run has kept, holds these tensors after rounding."""
    shapes = parameter_shapes(stored.model)
    if any(shapes.get(name) != list(values.shape) for name, values in tensors.items()):
        return False
    for weights in _kept_weights(stored):
        with suppress(InputError, OSError):  # damaged, or pruned just now
            if all(torch.equal(weights.read(name, own.shape).to(own.dtype), own) for name, own in tensors.items()):
                return True
    return False


def run_folders(stored: StoredModel) -> list[Path]:
    """A checkpoint's run, and the folders where that has put the steps that it took again."""
    run = run_of(stored.path)
    return [run, *sorted(run.glob("superseded/*"))]


def _kept_weights(stored: StoredModel) -> Iterator[RangeReader]:
    yield stored.weights
    if stored.manifest:
        for directory in (one for folder in run_folders(stored) for one in candidates(folder)):
            with suppress(InputError, OSError):
                yield state_readers(directory, read_manifest(directory))["weight"]


def _outline(lineage: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [{key: stage[key] for key in _STAGE_KEYS if key in stage} for stage in lineage]
