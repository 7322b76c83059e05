"""A run's checkpoint directories: manifests, integrity checks and retention."""

import contextlib
import math
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nexa_ds.arguments import split_step
from nexa_ds.checkpoint.retention import comparable_losses, indispensable
from nexa_ds.checkpoint.tensors import RankFiles
from nexa_ds.config.nexa_section import Checkpoint as Policy
from nexa_ds.errors import InputError
from nexa_ds.storage.files import file_digest, mend_publication, read_checked, write_checked, write_text
from nexa_ds.storage.locks import Lease

FORMAT_VERSION = 1
_MARK = "diverged"


class Damaged(InputError):
    """A checkpoint's manifest is missing or corrupt."""

    pass


def step_directory(run: Path, step: int) -> Path:
    """Return the path of a step's checkpoint."""
    return run / "checkpoints" / f"step-{step:08d}"


def checkpoints_of(run: Path) -> dict[int, Path]:
    """List a run's published checkpoints by step, oldest first."""
    found = ((re.fullmatch(r"step-(\d{8,})", path.name), path) for path in (run / "checkpoints").glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def write_manifest(directory: Path, content: dict[str, Any]) -> None:
    """Write manifest.json, adding the format version and a checksum of its content."""
    write_checked(directory / "manifest.json", {"format_version": FORMAT_VERSION, **content})


def read_manifest(directory: Path) -> dict[str, Any]:
    """Read and verify manifest.json. Raises `Damaged` if it is missing or corrupt."""
    if not (manifest := read_checked(directory / "manifest.json")):
        raise Damaged("manifest.json is missing or corrupt")
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(f"{directory} has checkpoint format {manifest['format_version']}. Upgrade Nexa to read it.")
    if outside := [name for name in manifest.get("files", ()) if not re.fullmatch(r"\w[\w.-]*", name)]:
        raise Damaged(f"manifest.json names {outside[0]!r:.80}, which is outside the checkpoint")
    return manifest


def is_export(path: Path) -> bool:
    """Whether `path` holds a model in Hugging Face format."""
    mend_publication(path)
    return (path / "config.json").is_file() and any(path.glob("model*.safetensors"))


def candidates(path: Path) -> list[Path]:
    """List the checkpoints that `path` may mean: itself if it is one, or else its run's, newest first."""
    path = split_step(path)[0]
    is_one = any(path.glob("rank-*.safetensors")) or (
        re.fullmatch(r"step-\d{8,}", path.name) and (path / "manifest.json").exists()
    )
    return [path] if is_one else list(checkpoints_of(path).values())[::-1]


def newest_first(path: Path) -> Iterator[Path]:
    """As `candidates`, listed anew for each, since a run in progress prunes one as it saves the next."""
    tried: set[Path] = set()
    while directory := next((one for one in candidates(path) if one not in tried), None):
        tried.add(directory)
        yield directory


def newest_manifest(path: Path) -> dict[str, Any]:
    for directory in newest_first(path):
        with contextlib.suppress(Damaged):
            return read_manifest(directory)
    return {}


def find_damage(directory: Path, part: int = 0, parts: int = 1, _files: RankFiles | None = None) -> list[str]:
    """List a checkpoint's missing or corrupt files. To share the work, each rank checks one `part` of `parts`."""
    try:
        manifest = read_manifest(directory)
    except Damaged as damage:
        return [str(damage)]
    if (named := re.fullmatch(r"step-(\d{8,})", directory.name)) and int(named[1]) != manifest["step"]:
        return [f"it holds step {manifest['step']}"]
    files = sorted(manifest["files"].items())
    problems = []
    for name, entry in files[part::parts]:
        path = directory / name
        if not path.is_file():
            problems.append(f"{name} is missing")
        elif path.stat().st_size != entry["bytes"]:
            problems.append(f"{name} has {path.stat().st_size:,} bytes, not {entry['bytes']:,}")
        elif (_files.digest if _files else file_digest)(path) != entry["xxh128"]:
            problems.append(f"{name} fails its checksum")
    return problems


def has_diverged(directory: Path) -> bool:
    """Whether later steps showed these weights to be spoilt, or, in a run that kept no such record, its own did."""
    if (directory / _MARK).exists():
        return True
    with contextlib.suppress(Damaged):
        manifest = read_manifest(directory)
        if "health" not in manifest["progress"] and (losses := manifest["progress"]["history"]["losses"][-3:]):
            return min(losses) > math.log(manifest["config"]["nexa"]["model"]["vocab_size"]) + 1
    return False


def mark_diverged(run: Path, healthy_step: int) -> None:
    for step, directory in checkpoints_of(run).items():
        if step > healthy_step:
            write_text(
                directory / _MARK, f"The run diverged. Its weights were last found healthy at step {healthy_step}.\n"
            )


def set_aside(directory: Path) -> Path:
    """Rename a damaged checkpoint to damaged-step-N, and return its new path."""
    names = (directory.with_name(f"damaged-{directory.name}" + f".{copy}" * (copy > 0)) for copy in range(10**6))
    return directory.rename(next(name for name in names if not name.exists()))


def steps_to_keep(val_losses: Mapping[int, float | None], policy: Policy) -> set[int]:
    """Apply the retention policy: keep the latest checkpoints, milestones, and the best by validation loss."""
    steps = sorted(val_losses)
    kept = set(steps[-policy.keep :])
    if every := policy.milestone_every:  # the first at or after each multiple, whose own step may have been skipped
        kept |= set({step // every: step for step in reversed(steps) if step >= every}.values())
    scored = [(loss, step) for step, loss in val_losses.items() if loss is not None]
    return kept | {min(scored)[1]} if policy.keep_best and scored else kept


def prune(run: Path, policy: Policy) -> None:
    """Delete the checkpoints that the policy does not keep, and set aside any with a corrupt manifest."""
    manifests = {}
    for step, directory in checkpoints_of(run).items():
        try:
            manifests[step] = read_manifest(directory)
        except Damaged:
            set_aside(directory)
    if not manifests:
        return
    val_losses = dict.fromkeys(manifests) | comparable_losses(manifests, manifests[max(manifests)])
    for step in manifests.keys() - steps_to_keep(val_losses, policy) - indispensable(manifests):
        with contextlib.closing(Lease(step_directory(run, step) / "manifest.json", is_shared=False)) as lease:
            if not lease.is_refused:  # one that is being read goes at a later save
                delete_checkpoint(step_directory(run, step), lease)


def lease_checkpoint(directory: Path) -> Lease:
    """Keep a checkpoint from being pruned. If that has begun, wait for it: the directory is then gone."""
    while (lease := Lease(directory / "manifest.json")).is_refused:
        time.sleep(0.01)
    return lease


def delete_checkpoint(directory: Path, lease: Lease | None = None) -> None:
    hidden = directory.with_name(f".{directory.name}.pruned")
    _remove(hidden)
    directory.rename(hidden)  # atomic, even if killed
    if lease:
        lease.close()
    _remove(hidden)


def _remove(directory: Path) -> None:
    """Of a link, only the link goes. NFS keeps a file that is open, and the next start clears it."""
    if directory.is_symlink():
        directory.unlink()
    shutil.rmtree(directory, ignore_errors=True)


def clear_unfinished(run: Path) -> None:
    """Delete what an interrupted save or prune left behind."""
    for leftover in (run / "checkpoints").glob(".step-*"):
        _remove(leftover)
