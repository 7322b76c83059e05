"""Find the checkpoint to resume from, and check that it belongs to this run."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from nexa_ds.checkpoint.store import checkpoints_of, find_damage, set_aside
from nexa_ds.checkpoint.tensors import Piece, RangeReader, RankFiles
from nexa_ds.cluster.ranks import Ranks
from nexa_ds.config import RunConfig, parse_config
from nexa_ds.config.nexa_section import Model, Nexa
from nexa_ds.errors import InputError
from nexa_ds.model.roles import MATRICES, role_of

_ADJUSTABLE = {"max_position_embeddings", "rope_parameters", "initializer_range"}


def newest_usable(
    run: Path, team: Ranks, was_saved: bool, notify: Callable[[str], None], _files: RankFiles | None = None
) -> Path | None:
    """Find the newest intact checkpoint, or None if the run was never saved. All ranks must call it.

    Newer, damaged checkpoints are renamed, but only once an intact one is found.
    """
    damaged: dict[Path, str] = {}
    for directory in reversed(team.from_first(lambda: list(checkpoints_of(run).values()))):
        own = find_damage(directory, team.rank, team.size, _files)
        problems = {problem for found in team.gather(own) for problem in found}
        if not problems:
            for broken, problem in damaged.items() if team.is_first else ():
                notify(
                    f"{broken.name} is damaged ({problem}). It is now {set_aside(broken).name}; "
                    f"falling back to {directory.name}."
                )
            return directory
        damaged[directory] = "; ".join(sorted(problems))
    if damaged or was_saved:
        found = "".join(f"\n  {directory.name}: {problem}" for directory, problem in damaged.items())
        raise InputError(
            f"{run} has no usable checkpoint, and Nexa will not start it over.{found}\n"
            "Restore its checkpoints from a copy, or choose another --out."
        )
    return None


def check_architecture(stored: Model, wanted: Model, origin: object) -> None:
    """Raise if the two architectures differ in more than context length, RoPE settings or initialisation."""
    if changes := architecture_changes(stored, wanted):
        raise InputError(f"{origin} holds another model ({changes}). Use its settings, or another --out.")


def architecture_changes(stored: Model, wanted: Model) -> str:
    old, new = (model.model_dump(exclude=_ADJUSTABLE) | {"head_dim": model.head_size} for model in (stored, wanted))
    return "; ".join(f"nexa.model.{key}: {old[key]} there, {new[key]} here" for key in old if old[key] != new[key])


def check_resume(
    manifest: dict[str, Any], config: RunConfig, corpus: dict[str, Any], run: Path, allow: bool
) -> list[str]:
    """List how the recipe and corpus differ from the checkpoint's. Raises on any difference, unless `allow`.

    Another tokenizer, architecture or external optimizer is always refused.
    """
    stored = parse_config(manifest["config"])
    if corpus["tokenizer_fingerprint"] != manifest["corpus"]["tokenizer_fingerprint"]:
        raise InputError(
            f"The corpus differs from the one {run} was trained on, and has another tokenizer. Pass the same --data, "
            f"choose another --out, or prepare it with `--tokenizer {run}` and pass --allow-changes."
        )
    check_architecture(stored.nexa.model, config.nexa.model, run)
    was, now = stored.nexa.optimizer, config.nexa.optimizer
    if (was.external or now.external) and was.label != now.label:
        raise InputError(
            f"{run} holds the state of {was.label}, which {now.label} cannot use. Resume with the same optimizer, "
            f"given to Trainer if it is not Nexa's, or start a new run with --init-from {run}."
        )
    changes = recipe_changes(manifest, config, corpus["fingerprint"], corpus["paths"])
    if changes and not allow:
        same = "the same settings" if stored.nexa.recipe_version == config.nexa.recipe_version else f"{run}/config.json"
        raise InputError(
            f"{run} was started with another recipe:\n  " + "\n  ".join(changes) + "\n"
            f"Use {same}, choose another --out, or pass --allow-changes to go on with the new ones."
        )
    return changes


def recipe_changes(
    manifest: dict[str, Any], config: RunConfig, fingerprint: str, paths: Sequence[object] = ()
) -> list[str]:
    """List how a recipe and corpus differ from the checkpoint's. Without `paths`, no place is named."""
    old, new = parse_config(manifest["config"]).recipe(), config.recipe()
    changes = [
        f"{key}: was {old.get(key, 'unset')}, is {new.get(key, 'unset')}"
        for key in sorted(old | new)
        if old.get(key) != new.get(key)
    ]
    if fingerprint != manifest["corpus"]["fingerprint"]:
        was, now = (", ".join(map(str, own)) for own in (manifest["corpus"]["paths"], paths))
        places = f"was {was}, is {now if now != was else 'other text in the same place'}"
        changes.append(f"corpus: {places if paths else 'changed'}")
    return changes


def state_readers(directory: Path, manifest: dict[str, Any], _files: RankFiles | None = None) -> dict[str, RangeReader]:
    """Open a checkpoint's state, with a reader each for the weights and each of the optimizer's tensors."""
    pieces: dict[str, list[Piece]] = {}
    files = _files or RankFiles()
    for path in (directory / name for name in manifest["files"] if name.endswith(".safetensors")):
        for key, (_, length) in files.tensors(path).items():
            kind, _, place = key.partition("/")
            name, _, start = place.rpartition("@")
            pieces.setdefault(kind, []).append(Piece(name, int(start), length, path, key))
    return {kind: RangeReader(own, files) for kind, own in pieces.items()}


class _SecondMoments:
    """Adam's second moments, for a run that leaves Muon. Where Muon kept none, they are estimated from its momentum.

    Zeros would make the first updates many times too large.
    """

    def __init__(self, readers: dict[str, RangeReader], saved: Nexa) -> None:
        self._readers, self._saved = readers, saved

    def read_into(self, name: str, start: int, out: torch.Tensor) -> None:
        if role_of(name, self._saved.model.tie_word_embeddings) not in MATRICES:
            self._readers["exp_avg_sq"].read_into(name, start, out)
            return
        self._readers["exp_avg"].read_into(name, start, out)
        beta = self._saved.optimizer.momentum
        out.square_().mul_((1 + beta) / (1 - beta))  # by how much the average has shrunk a noisy gradient's variance


def resumed_state(directory: Path, manifest: dict[str, Any], team: Ranks, files: RankFiles) -> dict[str, Any]:
    """Open a checkpoint's state so that any of Nexa's optimizers can go on from it. All ranks must call it.

    Each reads the headers of the files whose checksums it took, and later opens only those that hold its own shard.
    """
    own = [directory / name for name in sorted(manifest["files"])[team.rank :: team.size]]
    for places in team.gather({path: files.tensors(path) for path in own if path.suffix == ".safetensors"}):
        files.places |= places
    readers, saved = state_readers(directory, manifest, files), parse_config(manifest["config"]).nexa
    return readers | ({"exp_avg_sq": _SecondMoments(readers, saved)} if saved.optimizer.uses_muon else {})
