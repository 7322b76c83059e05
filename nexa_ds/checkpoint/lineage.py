"""A model's lineage: the stages of training that led to it, oldest first, over all the runs of a project.

A stage begins with a run, a branch or an accepted change. It holds names and no paths, since exports carry it.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nexa_ds.corpus.store import corpus_parts
from nexa_ds.errors import InputError

Stage = dict[str, Any]


def has_begun(
    kind: str, run: Path, description: dict[str, Any], step: int, tokens: int, changes: Sequence[str] = ()
) -> Stage:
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


def lineage_in(manifest: dict[str, Any], run: Path) -> list[Stage]:
    """The lineage up to a checkpoint. One that recorded none gives a single stage, named after `run`."""
    *earlier, last = manifest.get("lineage") or [
        *(outside_run(Path(source).name) for source in manifest["init_from"][1:]),
        has_begun("init" if manifest["init_from"] else "pretrain", run, manifest, 0, 0),
    ]
    progress = manifest["progress"]
    reached = {"last_step": manifest["step"], "tokens": progress["tokens"] - last["tokens_before"]}
    reached |= {"rollbacks": progress.get("rollbacks", 0), "lowered_lr": progress.get("lowered_lr")}
    return [*earlier, last | reached]


def run_of(checkpoint: Path) -> Path:
    """The run that holds a checkpoint, or the checkpoint itself if it was copied out."""
    folder = checkpoint.resolve()
    return folder.parent.parent if folder.parent.name == "checkpoints" else folder


def outside_run(name: str) -> Stage:
    return {"kind": "unrecorded", "run": name}


def saved_corpus(described: dict[str, Any], run: Path) -> list[Path]:
    """Find the corpus of a manifest. It may have moved with the run: inside it, or in a folder that holds both."""
    found = []
    for path in map(Path, described["paths"]):
        places = [run / "corpus" / path.name] * (path.parent.name == "corpus") + [path]
        if "run" in described:
            places.append(run / os.path.relpath(path, described["run"]))
        if not (place := next(filter(corpus_parts, places), None)):
            raise InputError(f"The corpus of {run} is no longer at {path}. Pass its new place with --data.")
        found.append(place)
    return found
