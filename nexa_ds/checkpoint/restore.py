"""Find the checkpoint to resume from, and open its tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nexa_ds.checkpoint.manifest import Manifest, read_manifest
from nexa_ds.checkpoint.store import checkpoints_of, find_damage, set_aside
from nexa_ds.checkpoint.tensors import Piece, RangeReader, RankFiles
from nexa_ds.cluster.ranks import Ranks
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.errors import InputError
from nexa_ds.model.roles import MATRICES, role_of


def newest_usable(
    run: Path, team: Ranks, was_saved: bool, notify: Callable[[str], None], files: RankFiles
) -> Path | None:
    """Find the newest intact checkpoint, or None if the run was never saved. All ranks must call it.

    Newer, damaged checkpoints are renamed, but only once an intact one is found.
    """
    damaged: dict[Path, str] = {}
    for directory in reversed(team.from_first(lambda: list(checkpoints_of(run).values()))):
        own = find_damage(directory, team.rank, team.size, files.digest)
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


def state_readers(directory: Path, manifest: Manifest, files: RankFiles | None = None) -> dict[str, RangeReader]:
    """Open a checkpoint's state, with a reader each for the weights and each of the optimizer's tensors."""
    pieces: dict[str, list[Piece]] = {}
    files = files or RankFiles()
    for path in (directory / name for name in manifest.files if name.endswith(".safetensors")):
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


def resumed_state(directory: Path, team: Ranks, files: RankFiles) -> dict[str, Any]:
    """Open a checkpoint's state so that any of Nexa's optimizers can go on from it. All ranks must call it.

    Each reads the headers of the files whose checksums it took, and later opens only those that hold its own shard.
    """
    manifest = read_manifest(directory)
    own = [directory / name for name in sorted(manifest.files)[team.rank :: team.size]]
    for places in team.gather({path: files.tensors(path) for path in own if path.suffix == ".safetensors"}):
        files.places |= places
    readers, saved = state_readers(directory, manifest, files), manifest.config.nexa
    return readers | ({"exp_avg_sq": _SecondMoments(readers, saved)} if saved.optimizer.uses_muon else {})
