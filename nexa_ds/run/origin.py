"""Where a run starts from: its own checkpoint, its parent's, another model or nothing."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.lineage import has_begun
from nexa_ds.checkpoint.restore import check_resume, newest_usable, recipe_changes, resumed_state
from nexa_ds.checkpoint.store import checkpoints_of, clear_unfinished, has_diverged, read_manifest, step_directory
from nexa_ds.checkpoint.tensors import RankFiles
from nexa_ds.checkpoint.trained_text import forget, records_of
from nexa_ds.cluster.ranks import Ranks
from nexa_ds.cluster.watchdog import Watchdog
from nexa_ds.config import RunConfig, parse_config
from nexa_ds.config.run import flatten
from nexa_ds.corpus.store import Corpus
from nexa_ds.errors import InputError, Interrupted
from nexa_ds.hf.stored import StoredModel, experts_of, lineage_of, open_model
from nexa_ds.ingest.locate import check_tokenizer
from nexa_ds.planning.length import fitted
from nexa_ds.run import branch, pending
from nexa_ds.run.continuation import Notice, continued_start, fresh_start, with_its_stage
from nexa_ds.run.corpora import (
    begin_with,
    data_names,
    first_corpus,
    is_corpus_of,
    next_corpus,
    surveyed,
    take_parents_corpus,
)
from nexa_ds.run.held_out import remember_corpus
from nexa_ds.run.init_weights import initial_weights
from nexa_ds.run.parent import moved_notice, names_the_same, weights_id
from nexa_ds.run.recovery import last_healthy, supersede
from nexa_ds.run.request import Request
from nexa_ds.run.saved import RUN_RECORD, parse_branch, record_of
from nexa_ds.run.starting_point import StartingPoint
from nexa_ds.storage.files import publish, write_checked, write_json
from nexa_ds.telemetry import logs
from nexa_ds.telemetry.recorder import Recorder
from nexa_ds.tokenizer.tokenizer import Tokenizer, load_tokenizer

NOTES = ".notes"


def clear_notes(run: Path) -> None:
    """Empty the folder where ranks leave word of a hang or an OOM."""
    shutil.rmtree(run / NOTES, ignore_errors=True)
    (run / NOTES).mkdir()


def find_starting_point(
    request: Request,
    config: RunConfig,
    team: Ranks,
    recorder: Recorder,
    stopping: Callable[[], bool],
    watchdog: Watchdog,
) -> StartingPoint:
    """Prepare the corpus if need be, and choose between resuming, branching, `init_from` and fresh weights.

    All ranks call it. No checkpoint, log or setting of the run changes until every check has passed.
    """
    to_fit = team.from_first(lambda: [] if checkpoints_of(request.out) else request.keys_to_fit())
    request, run = team.from_first(request.as_last_started), request.out
    opening = _Opening(request, team, recorder, stopping, RankFiles())
    was_saved = team.from_first(lambda: any(event["kind"] == "checkpoint" for event in logs.read_log(run, "events")))
    checkpoint = newest_usable(run, team, was_saved, lambda message: recorder.event("damage", message), opening.files)
    with watchdog.paused():
        if not checkpoint and (parent := request.branch_from):
            anneals = bool(request.anneal)
            checkpoint = team.from_first(lambda: branch.copy_branch_point(parent, run, config, anneals, recorder.say))
        start, notices = opening.go_on(checkpoint, config) if checkpoint else opening.begin(config, to_fit)
        team.from_first(lambda: opening.take_directory(start, config if checkpoint else start.config, bool(checkpoint)))
    recorder.step, recorder._steps = start.progress.step, start.config.nexa.steps
    if unchecked := [path for path, part in start.corpus.parts.items() if not part.has_checksums]:
        path = unchecked[0].parent if unchecked[0].name.startswith("part-") else unchecked[0]
        recorder.say(
            f"{path} has no checksums, so damage could go unseen. To add them: nexa verify {path} --add-checksums"
        )
    for kind, message in notices:
        recorder.event(kind, message)
    return start


@dataclass(frozen=True)
class _Opening:
    """The ways to start a run. Each returns the starting point, and what to tell the user about it."""

    request: Request
    team: Ranks
    recorder: Recorder
    stopping: Callable[[], bool]
    files: RankFiles

    def begin(self, config: RunConfig, to_fit: list[str]) -> tuple[StartingPoint, list[Notice]]:
        """Start at step 0, with fresh weights or those of `init_from`. The keys `to_fit` follow the corpus."""
        request, run, say = self.request, self.request.out, self.recorder.say
        parent = None
        if source := request.init_from:
            parent = self.team.from_first(lambda: open_model(source, say))
            weights, welcome = initial_weights(
                parent, _with_vocabulary(config, parent.tokenizer.size).nexa, source, self.team
            )
            self.team.from_first(lambda: begin_with(parent.tokenizer, run))
        paths = self.team.from_first(lambda: first_corpus(request, config.nexa, say, self._check_stop))
        if parent:
            self.team.from_first(lambda: check_tokenizer(paths, parent.tokenizer, source, not parent.is_nexas))
        asked, config = config, self.team.from_first(lambda: fitted(config, to_fit, Corpus(paths), bool(parent)))
        corpus = self.team.from_first(lambda: surveyed(paths, config.nexa.batch.seq_len))
        config = _with_vocabulary(config, corpus.tokenizer.size)
        start, notices = fresh_start(config, corpus, experts_of(parent) if parent else {})
        settings = flatten(config.model_dump())
        own = {key: settings[key] for key in to_fit} or self.team.from_first(lambda: self._fitted_earlier(settings))
        start = replace(start, data_names=data_names(request.data), fitted=own)
        notices += [("recipe", notice) for notice in _fitting_notices(asked, config)]
        self.team.from_first(lambda: self._remember_anew(corpus, parent))
        if parent and source:
            origin, lineage = [str(source), str(source.resolve())], lineage_of(parent, source)
            start = replace(start, sources={"weight": weights}, init_from=origin, lineage=lineage)
            notices.insert(0, ("start", welcome))
            corpus.tokenizer = parent.tokenizer  # the run saves this one
            if corpus.fingerprint in (stage.get("corpus_fingerprint") for stage in lineage):
                replay = (
                    f"{source} was trained on this corpus, and --init-from reads it again from the start, with a new "
                    "optimizer state. To go on where that run was, use --branch-from."
                )
                notices.append(("data", replay))
        if request.allow_changes:
            notices.append(("data", f"{run} holds no checkpoint to change, so this is a new run."))
        stage = has_begun("init" if parent else "pretrain", run, start.description(), 0, 0)
        if parent:
            stage["parent_weights"] = self.team.from_first(lambda: weights_id(parent.path))
        return replace(start, lineage=[*start.lineage, stage]), notices

    def go_on(self, checkpoint: Path, config: RunConfig) -> tuple[StartingPoint, list[Notice]]:
        """Start from the run's newest checkpoint, or from an earlier one if that has diverged or decayed."""
        request, run, team = self.request, self.request.out, self.team
        manifest, is_new = read_manifest(checkpoint), checkpoint.name == branch.DRAFT
        if (source := request.init_from) and not names_the_same(source, manifest["init_from"]):
            raise InputError(
                f"{run} holds a run that did not start from {source}. Leave out --init-from, or choose another --out."
            )
        if request.branch_from:
            branch.check_is_branch(manifest, request.branch_from, run)
        if request.anneal:
            config = branch.annealed(config, manifest, request.anneal)
        tokenizer = load_tokenizer(checkpoint)
        accepted = team.from_first(lambda: self._accepted(manifest, tokenizer, is_new))
        saved, nexa = [accepted["corpus"], manifest["corpus"]], config.nexa
        paths = team.from_first(lambda: next_corpus(request, saved, nexa, self.recorder.say, self._check_stop))
        owner = parse_branch(request.branch_from)[0] if is_new and request.branch_from else run
        if not team.from_first(lambda: is_corpus_of(manifest, paths)):
            team.from_first(lambda: check_tokenizer(paths, tokenizer, owner))
        corpus = team.from_first(lambda: surveyed(paths, config.nexa.batch.seq_len, tokenizer))
        config = _with_vocabulary(config, tokenizer.size)
        earlier, reason = team.from_first(lambda: _earlier_checkpoint(run, checkpoint, manifest, config))
        allowed = request.allow_changes or bool(request.branch_from and manifest.get("is_branch_point"))
        allowed = allowed or not recipe_changes(accepted, config, corpus.fingerprint)
        # Changes are judged against the newest checkpoint, unless that has diverged and will be left.
        compared = read_manifest(earlier) if earlier and has_diverged(checkpoint) else manifest
        check_resume(compared, config, _describe(corpus), owner, allowed)
        if earlier:
            checkpoint, manifest = earlier, read_manifest(earlier)
        _check_steps_are_left(manifest, config, corpus, owner)
        start, notices = continued_start(manifest, config, corpus, run)
        if has_diverged(checkpoint) and not is_new:
            notices.append(("resume", f"Warning: {checkpoint.name} had diverged, and the run goes on from it."))
        names = data_names(request.data) if request.data else accepted["corpus"].get("names", [])
        start = with_its_stage(replace(start, data_names=names), manifest, run)
        start = replace(
            start, parent_has_moved=team.from_first(lambda: "" if is_new else moved_notice(request, manifest))
        )
        notices += [("parent", start.parent_has_moved)] if start.parent_has_moved else []
        team.from_first(lambda: self._remember(corpus, checkpoint, manifest, is_new))
        team.gather(None)  # every rank has read the checkpoints before the first moves any
        if earlier:
            kept = team.from_first(lambda: supersede(run, start.progress.step))
            notices.insert(0, ("rewind", f"{reason} The later checkpoints and logs are now in {kept}."))
        notices += _other_changes(accepted["config"], config)
        if is_new:
            own = team.from_first(lambda: self._settle_branch(checkpoint, start, config))
            start = replace(start, sources=resumed_state(own, manifest, team, self.files))
            return start, [("branch", f"Branching from {owner} at step {start.progress.step}."), *notices]
        start = replace(start, sources=resumed_state(checkpoint, manifest, team, self.files))
        return start, [*notices, ("resume", f"Resuming from step {start.progress.step}.")]

    def take_directory(self, start: StartingPoint, asked: RunConfig, goes_on: bool) -> None:
        run = self.request.out
        clear_unfinished(run)
        logs.rewind(run, start.progress.step if goes_on else -1)  # a new start evaluates step 0 again
        self._write_record(start, asked)
        write_json(run / "config.json", start.config.model_dump(mode="json"))
        start.corpus.tokenizer.save(run)

    def _fitted_earlier(self, settings: dict[str, Any]) -> dict[str, Any]:
        """For a start from saved settings, those of them that were fitted by the job that saved them."""
        earlier = record_of(self.request.out).get("fitted", {})
        return {key: value for key, value in earlier.items() if settings[key] == value}

    def _remember_anew(self, corpus: Corpus, parent: StoredModel | None) -> None:
        inherited = records_of(parent.path, parent.manifest) if parent else []
        if parent and parent.is_nexas and not inherited:
            self.recorder.say(
                f"{self.request.init_from} does not record its training text, so validation may hold some."
            )
        forget(self.request.out)
        remember_corpus(self.request.out, corpus, inherited, self.recorder.say)

    def _remember(self, corpus: Corpus, checkpoint: Path, manifest: dict[str, Any], is_new: bool) -> None:
        """A new branch takes over what its parent has trained on."""
        if is_new:
            forget(self.request.out)
            checkpoint = step_directory(Path(manifest["branch_from"]["run"]), manifest["step"])
        remember_corpus(self.request.out, corpus, records_of(checkpoint, manifest), self.recorder.say)

    def _accepted(self, manifest: dict[str, Any], tokenizer: Tokenizer, is_new: bool) -> dict[str, Any]:
        """The settings and corpus that need no --allow-changes. Also puts the tokenizer where raw files find it."""
        run = self.request.out
        tokenizer.save(run)
        if not is_new:
            return record_of(run)
        parent = Path(manifest["branch_from"]["run"])
        return manifest | {"corpus": take_parents_corpus(manifest["corpus"], parent, run, not self.request.data)}

    def _settle_branch(self, draft: Path, start: StartingPoint, asked: RunConfig) -> Path:
        """Make the copied checkpoint the run's own. Its settings come first, so that no kill leaves it without them."""
        run, step = self.request.out, start.progress.step
        self._write_record(start, asked)
        branch.copy_logs(Path(read_manifest(draft)["branch_from"]["run"]), run, step)
        publish(draft, step_directory(run, step))
        return step_directory(run, step)

    def _write_record(self, start: StartingPoint, asked: RunConfig) -> None:
        run, request = self.request.out, self.request.sources() | {"config": asked.model_dump(mode="json")}
        write_checked(run / RUN_RECORD, start.description(run) | {"request": request})
        pending.settle(run)

    def _check_stop(self, done: int, total: int) -> None:
        if self.stopping():
            raise Interrupted("Interrupted while preparing the corpus. The same command goes on from here.")


def _earlier_checkpoint(
    run: Path, newest: Path, manifest: dict[str, Any], config: RunConfig
) -> tuple[Path | None, str]:
    """An earlier checkpoint to go on from in place of `newest`, and why."""
    if has_diverged(newest):
        healthy = last_healthy(run, manifest["step"]) if config.nexa.guard.loss_spike else None
        return healthy, f"{newest.name} had diverged, so the run goes on from the last healthy checkpoint."
    is_longer = config.nexa.steps > manifest["config"]["nexa"]["steps"]
    stable = branch.before_the_decay(run, manifest) if is_longer else None
    return stable, f"The run had finished at step {manifest['step']}, so the longer one goes on from before the decay."


def _fitting_notices(asked: RunConfig, config: RunConfig) -> list[str]:
    old, new, notices = asked.nexa, config.nexa, []
    if new.batch.seq_len != old.batch.seq_len:
        notices.append(f"nexa.batch.seq_len is {new.batch.seq_len:,}, to hold the conversations.")
    if new.steps != old.steps:
        notices.append(
            f"The run takes {new.steps:,} steps in place of the recipe's {old.steps:,}, to fit the corpus. "
            "--steps sets another length."
        )
    return notices


def _describe(corpus: Corpus) -> dict[str, Any]:
    fingerprints = {"fingerprint": corpus.fingerprint, "tokenizer_fingerprint": corpus.tokenizer_fingerprint}
    return {"paths": corpus.paths, **fingerprints}


def _check_steps_are_left(manifest: dict[str, Any], config: RunConfig, corpus: Corpus, run: Path) -> None:
    """Refuse a change that no step would follow, since the model would not be what the settings say."""
    step, steps = manifest["step"], config.nexa.steps
    changes = [one for one in recipe_changes(manifest, config, corpus.fingerprint) if not one.startswith("nexa.steps")]
    if steps < step or (steps == step and changes):
        raise InputError(
            f"{run} is at step {step}, so with {steps} steps in all none is left to train with the changes. Raise "
            f"--steps, which counts those already taken, or make a branch, with --anneal or from an earlier @STEP."
        )


def _other_changes(saved: dict[str, Any], config: RunConfig) -> list[Notice]:
    """Report settings outside the recipe that still bear on what is learned."""
    old, new = (flatten(one.model_dump(mode="json")) for one in (parse_config(saved), config))
    guard = [key for key in new if key.startswith("nexa.guard.") and old[key] != new[key]]
    changes = "; ".join(f"{key}: was {old[key]}, is {new[key]}" for key in guard)
    notices = [("change", f"Going on with another guard: {changes}")] * bool(guard)
    if old["nexa.data.vocab_size"] != new["nexa.data.vocab_size"]:
        notices.append(("data", "nexa.data.vocab_size has no effect now: the run keeps its tokenizer."))
    return notices


def _with_vocabulary(config: RunConfig, tokens: int) -> RunConfig:
    size = config.nexa.model.vocab_size or tokens
    if size < tokens:
        raise InputError(
            f"nexa.model.vocab_size is {size}, but the corpus's tokenizer has {tokens} tokens. Leave it unset."
        )
    return config.updated({"nexa.model.vocab_size": size})
