"""A run's checkpoint directories: list them, check them, mark them and delete them."""

import contextlib
import re
import shutil
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from nexa_ds.arguments import split_step
from nexa_ds.checkpoint.manifest import Damaged, Manifest, RunRecord, read_manifest, read_run_record
from nexa_ds.storage.files import file_digest, mend_publication, unused_name, write_text
from nexa_ds.storage.locks import Lease

_MARK = "diverged"


def step_directory(run: Path, step: int) -> Path:
    """Return the path of a step's checkpoint."""
    return run / "checkpoints" / f"step-{step:08d}"


def checkpoints_of(run: Path) -> dict[int, Path]:
    """List a run's published checkpoints by step, oldest first."""
    found = ((re.fullmatch(r"step-(\d{8,})", path.name), path) for path in (run / "checkpoints").glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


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


def newest_manifest(path: Path) -> Manifest | None:
    """That of a checkpoint, or of a run's newest one that has a sound manifest."""
    tried: set[Path] = set()
    # Listed anew for each, since a run in progress prunes one as it saves the next.
    while directory := next((one for one in candidates(path) if one not in tried), None):
        tried.add(directory)
        with contextlib.suppress(Damaged):
            return read_manifest(directory)
    return None


def accepted_record(run: Path) -> RunRecord | None:
    """The settings and corpus that the run last accepted, which can be newer than any of its checkpoints."""
    with contextlib.suppress(OSError):
        if record := read_run_record(run):
            return record
    return newest_manifest(run)


def find_damage(
    directory: Path, part: int = 0, parts: int = 1, digest: Callable[[Path], str] = file_digest
) -> list[str]:
    """List a checkpoint's missing or corrupt files. To share the work, each rank checks one `part` of `parts`."""
    try:
        manifest = read_manifest(directory)
    except Damaged as damage:
        return [str(damage)]
    if (named := re.fullmatch(r"step-(\d{8,})", directory.name)) and int(named[1]) != manifest.step:
        return [f"it holds step {manifest.step}"]
    files = sorted(manifest.files.items())
    problems = []
    for name, entry in files[part::parts]:
        path = directory / name
        if not path.is_file():
            problems.append(f"{name} is missing")
        elif path.stat().st_size != entry.bytes:
            problems.append(f"{name} has {path.stat().st_size:,} bytes, not {entry.bytes:,}")
        elif digest(path) != entry.xxh128:
            problems.append(f"{name} fails its checksum")
    return problems


def has_diverged(directory: Path) -> bool:
    """Whether these weights are spoilt, as their own losses or later steps have shown."""
    with contextlib.suppress(Damaged):
        return (directory / _MARK).exists() or read_manifest(directory).progress.health.has_diverged
    return False


def mark_diverged(run: Path, healthy_step: int) -> None:
    for step, directory in checkpoints_of(run).items():
        if step > healthy_step:
            write_text(
                directory / _MARK, f"The run diverged. Its weights were last found healthy at step {healthy_step}.\n"
            )


def set_aside(directory: Path) -> Path:
    """Rename a damaged checkpoint to damaged-step-N, and return its new path."""
    return directory.rename(unused_name(directory.with_name(f"damaged-{directory.name}")))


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


def intact_manifests(directories: Collection[Path]) -> dict[int, Manifest]:
    """The manifests of these checkpoints, by step."""
    manifests = {}
    for directory in directories:
        with suppress(Damaged):  # reported when it is opened
            manifest = read_manifest(directory)
            if directory.name == f"step-{manifest.step:08d}" or len(directories) == 1:
                manifests[manifest.step] = manifest
    return manifests
