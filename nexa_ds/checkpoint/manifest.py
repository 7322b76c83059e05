"""What a checkpoint's manifest.json and a run's run.json hold, and how those of earlier formats are read.

`upgrade` is the only place that knows an earlier format. All other code sees today's fields. Only a missing
data order is left to `run/position.py`, since it follows from the corpus.
"""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from nexa_ds.checkpoint.lineage import Change, Stage, outside_run
from nexa_ds.config import RunConfig
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.corpus.store import corpus_parts
from nexa_ds.dispatch.order import Position
from nexa_ds.dispatch.schedule import Mixtures
from nexa_ds.dispatch.shuffle import DomainHistory
from nexa_ds.errors import InputError
from nexa_ds.optim.guard import BAD_STEPS_TO_DIVERGE, Health, History
from nexa_ds.optim.schedule import Bridge, bridged_rate
from nexa_ds.storage.files import read_checked, write_checked

FORMAT_VERSION = 2
MANIFEST, RUN_RECORD = "manifest.json", "run.json"


class Damaged(InputError):
    """A checkpoint's manifest is missing or corrupt."""


@dataclass(frozen=True)
class TrainState:
    """All that a run carries from step to step, besides the weights and the optimizer's state."""

    cursor: tuple[Position, ...]  # the dataloader's position in each domain
    router_load: list[list[float]]  # [layer][expert]: each expert's share of the tokens in the latest update
    step: int = 0
    updates: int = 0  # steps that were not skipped
    tokens: int = 0
    history: History = History()
    loss_scale: dict[str, int | float] = field(default_factory=dict)
    val_loss: float | None = None  # if measured at this step. With held-out questions, it is their `recall_loss`
    health: Health = Health()
    bridge: Bridge | None = None
    rollbacks: int = 0
    lowered_lr: float | None = None  # after a rollback, the peak rate in place of nexa.optimizer.lr

    def in_effect(self, nexa: Nexa) -> Nexa:
        """The settings, with the peak rate that a rollback chose."""
        if self.lowered_lr is None:
            return nexa
        return nexa.model_copy(update={"optimizer": nexa.optimizer.model_copy(update={"lr": self.lowered_lr})})

    def rate(self, nexa: Nexa, step: int) -> float:
        return bridged_rate(self.in_effect(nexa), step, self.bridge)


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class CorpusRecord(_Stored):
    """Which text a run reads, and in which order."""

    paths: list[str]
    fingerprint: str
    tokenizer_fingerprint: str
    domains: list[str]
    shares: list[float]  # of each domain, before any phase
    phases: list[tuple[int, list[float]]] = []  # each one's first step and shares
    names: list[str] = []  # of --data, without their folders
    order: dict[str, DomainHistory] = {}  # if empty, each domain has had only this corpus's text
    absent: dict[str, Position] = {}  # the places of domains that have left the corpus
    run: str | None = None  # where the run lay, so that a corpus that moves with it is found again

    @property
    def mixtures(self) -> Mixtures:
        return Mixtures(self.shares, dict(self.phases))

    def locate(self, run: Path) -> list[Path]:
        """Find the corpus. It may have moved with the run: inside it, or in a folder that holds both."""
        found = []
        for path in map(Path, self.paths):
            places = [run / "corpus" / path.name, path] if path.parent.name == "corpus" else [path]
            if self.run:
                places.append(run / os.path.relpath(path, self.run))
            if not (place := next(filter(corpus_parts, places), None)):
                raise InputError(f"The corpus of {run} is no longer at {path}. Pass its new place with --data.")
            found.append(place)
        return found


class BranchOrigin(_Stored):
    """The checkpoint that a branch began from."""

    sources: list[str]  # the parent as it was typed, and resolved
    run: str
    step: int
    parents_steps: int
    asked_step: int | None = None  # what the parent's name meant. The branch may begin before that step's decay


class Sources(_Stored):
    """Where a request's settings, text and weights come from, as they are named from any working directory."""

    config_name: str | None = None
    data: tuple[str, ...] = ()
    init_from: str | None = None
    branch_from: str | None = None
    anneal: int | None = None


class RunRecord(_Stored):
    """A run's settings, corpus and origin."""

    config: RunConfig  # with the vocabulary's size filled in
    corpus: CorpusRecord
    experts: dict[str, list[int]]  # by domain
    init_from: list[str] = []  # as it was typed, and resolved
    branch_from: BranchOrigin | None = None
    lineage: list[Stage] = []
    fitted: dict[str, Any] = {}  # the settings that followed the corpus and the parent
    parent_folder: str | None = None  # where the frozen parent of added experts lies, unless that is the Hub
    general_text: list[list[int]] = []  # tokens that the parent wrote, on which forgetting is measured
    questions: list[tuple[str, str]] = []  # that a study has held out, each with the right reply
    request: Sources | None = None  # in run.json alone
    parallelism: dict[str, int] = {}  # in run.json alone: as it was asked for, where a job on fewer ranks had less

    def with_stage(self, kind: str, run: Path, step: int = 0, tokens: int = 0, changes: Sequence[Change] = ()) -> Self:
        """Begin a stage of the lineage after `step`. `kind` is pretrain, init, branch or change."""
        corpus, optimizer = self.corpus, self.config.nexa.optimizer
        folders = [re.sub(r"^[0-9a-f]{16}$", "text that the run prepared", Path(path).name) for path in corpus.paths]
        mixtures = {1: corpus.shares} | dict(corpus.phases)
        stage = Stage(
            kind=kind,
            run=run.resolve().name,
            first_step=step + 1,
            last_step=step,
            tokens_before=tokens,
            tokens=0,
            data=corpus.names or folders,
            corpus_fingerprint=corpus.fingerprint,
            mixtures=[(first, dict(zip(corpus.domains, own, strict=True))) for first, own in mixtures.items()],
            optimizer=optimizer.label,
            lr=optimizer.lr,
            changes=list(map(str, changes)),
        )
        return self.replace(lineage=[*self.lineage, stage])


class FileSum(_Stored):
    bytes: int
    xxh128: str


class Manifest(RunRecord):
    """A checkpoint: its run's record, the state at its step, and its files."""

    step: int
    progress: TrainState
    shapes: dict[str, list[int]]  # of each parameter
    files: dict[str, FileSum] = {}
    skipped_validation: int = 0  # documents that its validation loss leaves out
    is_branch_point: bool = False  # it is the parent's, copied into a branch

    @property
    def lineage_so_far(self) -> list[Stage]:
        """The lineage, with its last stage brought up to this step."""
        stage, state = self.lineage[-1].copy(), self.progress
        stage["last_step"], stage["tokens"] = self.step, state.tokens - stage["tokens_before"]
        stage["rollbacks"], stage["lowered_lr"] = state.rollbacks, state.lowered_lr
        return [*self.lineage[:-1], stage]


def run_of(checkpoint: Path) -> Path:
    """The run that holds a checkpoint, or the checkpoint itself if it was copied out."""
    folder = checkpoint.resolve()
    return folder.parent.parent if folder.parent.name == "checkpoints" else folder


def write_record(path: Path, record: RunRecord) -> None:
    """Write a manifest or a run.json, with its format's version and a checksum."""
    write_checked(path, {"format_version": FORMAT_VERSION, **record.model_dump(mode="json")})


def read_manifest(directory: Path) -> Manifest:
    """Raises `Damaged` if manifest.json is missing or corrupt."""
    if not (stored := read_checked(directory / MANIFEST)):
        raise Damaged("manifest.json is missing or corrupt")
    if outside := [name for name in stored.get("files", ()) if not re.fullmatch(r"\w[\w.-]*", name)]:
        raise Damaged(f"manifest.json names {outside[0]!r:.80}, which is outside the checkpoint")
    return Manifest.model_validate(upgrade(stored, directory))


def read_run_record(run: Path) -> RunRecord | None:
    """None if run.json is missing or corrupt."""
    stored = read_checked(run / RUN_RECORD) if run.is_dir() else None
    return RunRecord.model_validate(upgrade(stored, run)) if stored else None


def upgrade(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Bring a manifest or a run.json from `folder` to today's format.

    Version 1 may lack any field that has a default above, and `lineage` and `progress.health`, which are derived.
    """
    version = stored.get("format_version", 1)
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has checkpoint format {version}. Upgrade Nexa to read it.")
    if version == 1 and not stored.get("lineage"):
        record = RunRecord.model_validate(stored)
        record = record.replace(lineage=[outside_run(Path(source).name) for source in record.init_from[1:]])
        stored["lineage"] = record.with_stage("init" if record.init_from else "pretrain", run_of(folder)).lineage
    if version == 1 and "progress" in stored and "health" not in stored["progress"]:
        losses = stored["progress"]["history"]["losses"][-BAD_STEPS_TO_DIVERGE:]
        is_lost = losses and min(losses) > math.log(stored["config"]["nexa"]["model"]["vocab_size"]) + 1
        bad_steps = BAD_STEPS_TO_DIVERGE if is_lost else 0
        stored["progress"]["health"] = Health(healthy_step=stored["step"] - 1, bad_steps=bad_steps)
    return stored
