"""Where a run starts from: its directory, its corpus, and a checkpoint, another model or nothing."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.restore import _resumed_state, check_architecture, check_resume, newest_usable
from nexa_ds.checkpoint.store import clear_unfinished, read_manifest
from nexa_ds.checkpoint.stored import open_model
from nexa_ds.cluster.ranks import Team
from nexa_ds.cluster.watchdog import Watchdog
from nexa_ds.config import RunConfig, parse_config
from nexa_ds.corpus.locate import locate_corpus
from nexa_ds.corpus.prepare import Options
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.order import Position, mixture_shares
from nexa_ds.errors import InputError, Interrupted
from nexa_ds.files import write_json
from nexa_ds.model.assignment import assign_experts
from nexa_ds.model.build import InitialWeights
from nexa_ds.optim.guard import History
from nexa_ds.session.progress import Progress
from nexa_ds.session.request import Request
from nexa_ds.telemetry import logs
from nexa_ds.telemetry.recorder import Recorder

NOTES = ".notes"


@dataclass(frozen=True)
class StartingPoint:
    """All that decides a run's next step: its config, corpus, mixture, experts' domains, position and weights."""

    config: RunConfig  # with the vocabulary's size filled in
    corpus: Corpus
    shares: list[float]
    experts: dict[str, list[int]]
    progress: Progress
    sources: dict[str, Any]  # readers of the weights and, on a resume, the optimizer's state
    init_from: list[str]  # as it was typed, and resolved

    def description(self) -> dict[str, Any]:
        """What a checkpoint's manifest says of the run."""
        return {
            "config": self.config.model_dump(mode="json"),
            "corpus": _describe(self.corpus, self.shares),
            "experts": self.experts,
            "init_from": self.init_from,
        }


def check_run_directory(run: Path) -> None:
    """Raise if `run` holds files of the same names as a run's that Nexa did not write."""
    ours = (run / ".lock").exists() or any(run.glob("checkpoints/step-*/rank-*.safetensors"))
    in_the_way = ("*.jsonl", "*config.json", "tokenizer.json", "checkpoints")
    if run.is_file() or (not ours and any(path for pattern in in_the_way for path in run.glob(pattern))):
        raise InputError(f"{run} holds files that a run would overwrite. Choose another --out.")


def clear_notes(run: Path) -> None:
    """Empty the folder where ranks leave word of a hang or an OOM."""
    shutil.rmtree(run / NOTES, ignore_errors=True)
    (run / NOTES).mkdir()


def find_starting_point(
    request: Request,
    config: RunConfig,
    team: Team,
    recorder: Recorder,
    stopping: Callable[[], bool],
    watchdog: Watchdog,
) -> StartingPoint:
    """Prepare the corpus if need be, and choose between resuming, `init_from` and fresh weights. All ranks call it."""
    run = request.out
    was_saved = team.from_first(lambda: any(event["kind"] == "checkpoint" for event in logs.read_log(run, "events")))
    checkpoint = newest_usable(run, team, was_saved, lambda message: recorder.event("damage", message))
    parent = None
    if request.init_from and not checkpoint:
        source = request.init_from
        parent = team.from_first(lambda: open_model(source, recorder.say))

    def check_stop(done: int, total: int) -> None:
        if stopping():
            raise Interrupted("Interrupted while preparing the corpus. The same command goes on from here.")

    # A fine-tuned run keeps a copy of its source's tokenizer, and reads raw files with that.
    if parent:
        team.from_first(lambda: parent.tokenizer.save(run))
    options = Options(
        vocab_size=config.nexa.data.vocab_size, tokenizer=str(run.resolve()) if request.init_from else None
    )
    with watchdog.paused():
        paths = team.from_first(lambda: locate_corpus(request.data, run / "corpus", options, recorder.say, check_stop))
    corpus = Corpus(paths)
    init_from = [str(request.init_from), str(request.init_from.resolve())] if request.init_from else []
    if parent and parent.tokenizer.fingerprint != corpus.tokenizer_fingerprint:
        raise InputError(
            f"The corpus has another tokenizer than {request.init_from}. "
            f"Prepare it with --tokenizer {request.init_from}"
        )
    config = _with_vocabulary(config, corpus.tokenizer.size)
    nexa, model = config.nexa, config.nexa.model
    shares = mixture_shares(corpus.domains, corpus.split("train", nexa.batch.seq_len).tokens, nexa.data.mixture)
    experts = assign_experts(corpus.domains, shares, model.num_experts, nexa.routing)
    progress = Progress.start(len(corpus.domains), model.num_hidden_layers, model.num_experts)
    sources: dict[str, Any] = {"weight": InitialWeights._of(nexa)}
    if parent:
        check_architecture(parent.model, model, request.init_from)
        sources = {"weight": parent.weights}
        recorder.event("start", f"Starting from the model in {parent.path}.")
    if checkpoint:
        manifest = read_manifest(checkpoint)
        if init_from and not set(init_from) & set(manifest["init_from"]):
            raise InputError(f"{run} holds a run that did not start from {request.init_from}. Choose another --out.")
        init_from = manifest["init_from"]
        changes = check_resume(manifest, config, _describe(corpus, shares), run, request.allow_changes)
        progress, sources = Progress.from_json(manifest["progress"]), _resumed_state(checkpoint, manifest)
        recorder.step = progress.step
        if changes:
            progress = _after_changes(progress, manifest, config, corpus, shares)
            recorder.event("change", f"Going on with changes: {'; '.join(changes)}")
    team.from_first(lambda: _take_directory(run, config, corpus, progress.step))
    if checkpoint:
        recorder.event("resume", f"Resuming from step {progress.step}.")
    return StartingPoint(config, corpus, shares, experts, progress, sources, init_from)


def _describe(corpus: Corpus, shares: list[float]) -> dict[str, Any]:
    return {
        "paths": list(map(str, corpus.paths)),
        "fingerprint": corpus.fingerprint,
        "tokenizer_fingerprint": corpus.tokenizer_fingerprint,
        "domains": corpus.domains,
        "shares": shares,
    }


def _with_vocabulary(config: RunConfig, tokens: int) -> RunConfig:
    size = config.nexa.model.vocab_size or tokens
    if size < tokens:
        raise InputError(
            f"nexa.model.vocab_size is {size}, but the corpus's tokenizer has {tokens} tokens. Leave it unset."
        )
    return parse_config(config.model_dump(), [f"nexa.model.vocab_size={size}"])


def _after_changes(
    progress: Progress, manifest: dict[str, Any], config: RunConfig, corpus: Corpus, shares: list[float]
) -> Progress:
    """Adapt the state to a changed recipe: keep the data position where the corpus allows, and forget past losses."""
    cursor = progress.cursor
    if corpus.fingerprint != manifest["corpus"]["fingerprint"]:
        cursor = (Position(),) * len(corpus.domains)
    elif (seq_len := manifest["config"]["nexa"]["batch"]["seq_len"]) != config.nexa.batch.seq_len:
        cursor = tuple(Position(one.slot * seq_len // config.nexa.batch.seq_len) for one in cursor)
    elif shares != manifest["corpus"]["shares"]:
        cursor = tuple(one._replace(clock=0.0) for one in cursor)
    return replace(progress, cursor=cursor, history=History())


def _take_directory(run: Path, config: RunConfig, corpus: Corpus, step: int) -> None:
    clear_unfinished(run)
    logs.rewind(run, step)
    write_json(run / "config.json", config.model_dump(mode="json"))
    corpus.tokenizer.save(run)


Origin, find_origin = StartingPoint, find_starting_point  # their released names
