"""A model's lineage: the stages of training that led to it, oldest first, over all the runs of a project.

A stage begins with a run, a branch or an accepted change. It holds names and no paths, since exports carry it.
"""

import html
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.hub import _is_hub_name
from nexa_ds.checkpoint.stored import StoredModel

_Stage = dict[str, Any]


def _begun(
    kind: str, run: Path, description: dict[str, Any], step: int, tokens: int, changes: Sequence[str] = ()
) -> _Stage:
    """A stage of the run that `description` describes. `kind` is pretrain, init, branch or change."""
    corpus, nexa = description["corpus"], description["config"]["nexa"]
    mixtures = {1: corpus["shares"]} | dict(corpus.get("phases", ()))
    return {
        "kind": kind,
        "run": run.resolve().name,
        "first_step": step + 1,
        "last_step": step,
        "tokens_before": tokens,
        "tokens": 0,
        "data": corpus.get("names")
        or [re.sub(r"^[0-9a-f]{16}$", "text that the run prepared", Path(path).name) for path in corpus["paths"]],
        "corpus_fingerprint": corpus["fingerprint"],
        "mixtures": [[first, dict(zip(corpus["domains"], own, strict=True))] for first, own in mixtures.items()],
        "optimizer": nexa["optimizer"].get("external", "").partition("(")[0] or nexa["optimizer"]["name"],
        "lr": nexa["optimizer"]["lr"],
        "changes": list(changes),
    }


def _lineage_in(manifest: dict[str, Any], run: Path) -> list[_Stage]:
    """The lineage up to a checkpoint. One that recorded none gives a single stage, named after `run`."""
    *earlier, last = manifest.get("lineage") or [
        *(_outside(Path(source).name) for source in manifest["init_from"][1:]),
        _begun("init" if manifest["init_from"] else "pretrain", run, manifest, 0, 0),
    ]
    progress = manifest["progress"]
    reached = {"last_step": manifest["step"], "tokens": progress["tokens"] - last["tokens_before"]}
    reached |= {"rollbacks": progress.get("rollbacks", 0), "lowered_lr": progress.get("lowered_lr")}
    return [*earlier, last | reached]


def _lineage_of(stored: StoredModel, source: Path | None = None) -> list[_Stage]:
    """`source` is how the user named the model, which may be a name on the Hub."""
    if stored.manifest:
        return _lineage_in(stored.manifest, _run_of(stored.path))
    on_hub = source is not None and _is_hub_name(source)
    name = str(source) if on_hub else stored.path.resolve().name
    if not stored._is_nexas:
        return [{"kind": "open", "run": name, "on_hub": on_hub}]
    return stored._settings.get("nexa_lineage") or [_outside(name)]


def _experts_of(stored: StoredModel) -> dict[str, list[int]]:
    """Each domain's experts in a checkpoint or an export. Some exports list them in the model card alone."""
    if stored.manifest:
        return stored.manifest["experts"]
    settings, card = stored._settings, stored.path / "README.md"
    if "nexa_experts" in settings or not stored._is_nexas or not card.is_file():
        return settings.get("nexa_experts", {})
    experts: dict[str, list[int]] = {}
    for expert, names in re.findall(r"(?m)^\| (\d+) \| (.*) \|$", card.read_text("utf-8").partition("## Experts")[2]):
        for name in html.unescape(names.replace("\\|", "|")).split(", ") if names != "general" else ():
            experts.setdefault(name, []).append(int(expert))
    return experts


def _run_of(checkpoint: Path) -> Path:
    """The run that holds a checkpoint, or the checkpoint itself if it was copied out."""
    folder = checkpoint.resolve()
    return folder.parent.parent if folder.parent.name == "checkpoints" else folder


def _outside(name: str) -> _Stage:
    return {"kind": "unrecorded", "run": name}
