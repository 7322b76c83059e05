"""Asynchronous checkpointing."""

import math
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from nexa_ds.checkpoint.manifest import MANIFEST, FileSum, Manifest, write_record
from nexa_ds.checkpoint.retention import prune
from nexa_ds.checkpoint.store import mark_diverged, step_directory
from nexa_ds.checkpoint.tensors import write_tensors
from nexa_ds.cluster.ranks import Ranks
from nexa_ds.config.nexa_section import Checkpoint as Policy
from nexa_ds.errors import NexaError
from nexa_ds.storage.files import file_digest, publish, sync
from nexa_ds.tokenizer.tokenizer import Tokenizer

_SLOW_DISK_BYTES_PER_SECOND = 100e6


class Saver:
    """Writes checkpoints on a background thread, and publishes each once every rank's file is on disk.

    `shapes` are the parameters'. `team` must be a process group that nothing else uses.
    """

    def __init__(
        self,
        run: Path,
        policy: Policy,
        team: Ranks,
        tokenizer: Tokenizer,
        shapes: Mapping[str, Sequence[int]],
        saved_step: int,
        on_saved: Callable[[int, float], None],
    ) -> None:
        self._run, self._policy, self._team, self._tokenizer = run, policy, team, tokenizer
        self._on_saved = on_saved
        self._bytes = 12 * sum(map(math.prod, shapes.values()))
        self._writer = ThreadPoolExecutor(1, "nexa-save")
        self._pending: Future[None] | None = None
        self._released = threading.Event()
        self._released.set()
        self._saved_at = time.monotonic()
        self.saved_step = saved_step
        self.expected_seconds = self._bytes / _SLOW_DISK_BYTES_PER_SECOND

    def is_due(self, step: int) -> bool:
        return any(every and step % every == 0 for every in (self._policy.every, self._policy.milestone_every))

    def is_overdue(self) -> bool:
        """Whether the time between saves has run out. Clocks differ, so ranks must agree before acting on it."""
        return 0 < 60 * self._policy.minutes <= time.monotonic() - self._saved_at

    def has_failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def save(self, manifest: Manifest, state: Iterable[tuple[str, str, int, torch.Tensor]]) -> None:
        """Start a background save. State in host memory is not copied: call `hold` before changing it."""
        self.finish()
        if manifest.step == self.saved_step:
            return
        tensors = _Snapshot({f"{kind}/{name}@{start}": values for kind, name, start, values in state})
        self._released.clear()
        self._pending = self._writer.submit(self._write, manifest, tensors)
        self.saved_step, self._saved_at = manifest.step, time.monotonic()

    def hold(self) -> None:
        """Block until the weights and optimizer state may change again. The save may not yet be synced or published."""
        self._released.wait()

    def finish(self) -> None:
        """Wait for the save in progress. If it failed on any rank, every rank raises the cause."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(self, manifest: Manifest, tensors: "_Snapshot") -> None:
        step = manifest.step
        started, target, first = time.monotonic(), step_directory(self._run, step), self._team.is_first
        draft = target.with_name(f".{target.name}.partial")
        path = draft / f"rank-{self._team.rank:05d}.safetensors"

        def write_own() -> dict[str, FileSum]:
            shapes = {key: values.shape for key, values in tensors.values.items()}
            digest = write_tensors(path, shapes, torch.float32, tensors.values.values())
            self._released.set()
            sync(path)
            return {path.name: FileSum(bytes=path.stat().st_size, xxh128=digest)}

        if tensors.copied:
            self._released.set()
        try:
            self._together(step, lambda: self._begin(draft) if first else None)
            files = {name: entry for own in self._together(step, write_own) for name, entry in own.items()}
            self._together(step, lambda: self._publish(draft, target, manifest, files) if first else None)
        except NexaError:
            if first:
                shutil.rmtree(draft, ignore_errors=True)
            raise
        finally:
            self._released.set()
        self.expected_seconds = time.monotonic() - started
        self._on_saved(step, self.expected_seconds)

    def _together(self, step: int, work: Callable[[], Any]) -> list[Any]:
        """Run `work` and gather all ranks' results. An OSError on any rank is raised on all."""
        try:
            outcome = work(), ""
        except OSError as error:
            outcome = None, f"rank {self._team.rank}: {error}"
        results, problems = zip(*self._team.gather(outcome), strict=True)
        if any(problems):
            raise NexaError(
                f"Could not save step {step} in {self._run} ({next(filter(None, problems))}). Earlier checkpoints "
                "are intact. Make room or lower nexa.checkpoint.keep, then run the same command to resume."
            )
        return list(results)

    def _begin(self, draft: Path) -> None:
        free = shutil.disk_usage(self._run).free
        if 0 < free < self._bytes + 2**21:  # some file systems always report 0
            raise OSError(f"no space left: it needs {self._bytes / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free")
        draft.mkdir(parents=True, exist_ok=True)
        for leftover in draft.iterdir():
            leftover.unlink()

    def _publish(self, draft: Path, target: Path, manifest: Manifest, files: dict[str, FileSum]) -> None:
        self._tokenizer.save(draft)
        for path in draft.glob("tokenizer*"):
            files[path.name] = FileSum(bytes=path.stat().st_size, xxh128=file_digest(path))
        write_record(draft / MANIFEST, manifest.replace(files=files))
        for log in self._run.glob("*.jsonl"):  # a resume must find every step that the checkpoint has
            sync(log)
        publish(draft, target)
        if (health := manifest.progress.health).has_diverged:
            mark_diverged(self._run, health.healthy_step)
        prune(self._run, self._policy)


class _Snapshot:
    """The tensors to save: copied to the host if they are on a GPU, and otherwise referenced in place."""

    def __init__(self, values: dict[str, torch.Tensor]) -> None:
        self.copied = any(tensor.is_cuda for tensor in values.values())
        self.values = values
        if self.copied:
            # A separate stream, since the main one may be stuck in a collective after another rank's OOM.
            with torch.cuda.stream(torch.cuda.Stream(next(iter(values.values())).device)):
                self.values = {key: tensor.cpu() for key, tensor in values.items()}
