"""Decide how a run starts: fresh, from another model, from its own checkpoint, or as a branch. See `decide_start`.

The first rank decides alone, and sends the result to the others. No checkpoint, log or setting of the run changes
until every check has passed.
"""

import gc
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nexa_ds.arguments import split_step
from nexa_ds.checkpoint.manifest import RUN_RECORD, Manifest, read_manifest, read_run_record, write_record
from nexa_ds.checkpoint.store import accepted_record, clear_unfinished, has_diverged, step_directory
from nexa_ds.checkpoint.trained_text import forget, records_of, remember_corpus
from nexa_ds.config import RunConfig
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.config.run import flatten
from nexa_ds.errors import InputError
from nexa_ds.hf.stored import StoredModel, experts_of, find_parent, lineage_of, open_model
from nexa_ds.planning.length import fitted
from nexa_ds.run import branch, pending
from nexa_ds.run.added import added_notices, check_each_has_an_expert, first_weights, is_parent, with_experts
from nexa_ds.run.changes import check_resume, check_steps_are_left, other_changes, recipe_changes
from nexa_ds.run.corpora import Feedback, data_names, first_corpus, held_out_questions, next_corpus, take_parents_corpus
from nexa_ds.run.parent import (
    check_layout,
    initial_weights,
    loaded_parent,
    moved_notice,
    names_the_same,
    text_to_remember,
    weights_id,
)
from nexa_ds.run.position import Notice, Start, at_checkpoint, at_step_zero
from nexa_ds.run.recipe import keys_to_fit, lasting_parallelism
from nexa_ds.run.recovery import last_healthy, supersede
from nexa_ds.run.request import Request
from nexa_ds.storage.files import write_json
from nexa_ds.telemetry import logs


def decide_start(
    request: Request, config: RunConfig, checkpoint: Path | None, device: torch.device, feedback: Feedback
) -> Start:
    """`checkpoint` is the newest intact one in the run's own folder, if there is any."""
    if checkpoint or request.branch_from:
        check_layout(config)
    if checkpoint:
        return _resume(request, config, checkpoint, feedback)
    if request.branch_from:
        return _branch(request, request.branch_from, config, feedback)
    return _begin(request, config, device, feedback)


def take_directory(request: Request, start: Start) -> None:
    """Make the run's folder say what has been decided."""
    run = request.out
    clear_unfinished(run)
    logs.rewind(run, start.state.step if isinstance(start.weights, Path) else -1)  # a new start evaluates step 0 again
    _write_record(request, start)
    write_json(run / "config.json", start.config.model_dump(mode="json"))
    start.corpus.tokenizer.save(run)


def _begin(request: Request, config: RunConfig, device: torch.device, feedback: Feedback) -> Start:
    """Start at step 0, with fresh weights or those of `init_from`. What the user has left open follows the corpus."""
    run, source = request.out, request.init_from
    parent = open_model(source, feedback.say) if source else None
    if parent and source:
        weights, packed, welcome = initial_weights(parent, _with_vocabulary(config, parent.tokenizer.size).nexa, source)
        config = config.updated({"nexa.model.packed": packed})
        check_layout(config)
    corpus = first_corpus(request, config.nexa, parent, feedback)
    open_keys = [] if request.is_repeat else keys_to_fit(request.config, request.overrides, None)
    asked, config = config, _with_vocabulary(fitted(config, open_keys, corpus, bool(parent)), corpus.tokenizer.size)
    if parent and source and config.nexa.model.added:
        config = with_experts(config, corpus, parent, source)
    start = at_step_zero(config, corpus, run, experts_of(parent) if parent else {})
    start = start.recording(
        corpus=start.record.corpus.replace(names=data_names(request.data)),
        fitted=_fitted_settings(request, config, open_keys),
        questions=held_out_questions(request.data),
    )
    notices = [*start.notices, *_fitting_notices(asked.nexa, config.nexa)]
    inherited = records_of(parent.path, parent.manifest) if parent else []
    if parent and parent.is_nexas and not inherited:
        feedback.say(f"{source} does not record its training text, so validation may hold some.")
    forget(run)
    remember_corpus(run, corpus, inherited, feedback.say)
    if request.allow_changes:
        notices.append(("data", f"{run} holds no checkpoint to change, so this is a new run."))
    if not (parent and source):
        return replace(start, record=start.record.with_stage("pretrain", run), notices=notices)

    record = start.record.replace(init_from=[str(source), str(source.resolve())], lineage=lineage_of(parent, source))
    if corpus.fingerprint in (stage.get("corpus_fingerprint") for stage in record.lineage):
        replay = (
            f"{source} was trained on this corpus, and --init-from reads it again from the start, with a new "
            "optimizer state. To go on where that run was, use --branch-from."
        )
        notices.append(("data", replay))
    record = record.with_stage("init", run)
    record.lineage[-1]["parent_weights"] = weights_id(parent.path)
    start = Start(record, corpus, start.state, weights, [("start", welcome), *notices])
    start = _after_running(parent, start, device, feedback)
    gc.collect()  # the parent's weights are in a cycle, and training needs their room
    torch.cuda.empty_cache()
    return start


def _after_running(parent: StoredModel, start: Start, device: torch.device, feedback: Feedback) -> Start:
    """Add what takes forward passes of the parent: its general text, and the routers of added experts."""
    nexa, loaded = start.config.nexa, loaded_parent(parent, start.config, device)
    start = start.recording(general_text=text_to_remember(loaded, start.corpus, nexa, feedback))
    if not (added := nexa.model.added):
        return start
    folder = parent.parent_folder if parent.manifest else parent.path.resolve()
    is_from_hub = bool(added.parent.revision) and parent.path.name == added.parent.revision
    start = start.recording(parent_folder=str(folder) if folder and not is_from_hub else None)
    weights = first_weights(nexa, start.corpus, parent, loaded, feedback)
    return replace(start, weights=weights, parent=weights, notices=[*start.notices, *added_notices(added, parent)])


def _with_questions(start: Start, request: Request) -> Start:
    return start.recording(questions=held_out_questions(request.data)) if request.data else start


def _with_frozen_parent(start: Start, request: Request, saved: Manifest, owner: Path, feedback: Feedback) -> Start:
    """For added experts that go on from a checkpoint of the run `owner`."""
    if not start.config.nexa.model.added:
        return start
    check_each_has_an_expert(start.config.nexa, start.corpus, owner, [*saved.corpus.domains, *saved.corpus.absent])
    has_moved = request.init_from and not names_the_same(request.init_from, saved.init_from)
    if start.state.step >= start.config.nexa.steps and not has_moved:  # a finished run loads nothing
        return start
    folder, parent = find_parent(saved, owner, feedback.say, request.init_from)
    return replace(start.recording(parent_folder=folder and str(folder)), parent=parent)


def _resume(request: Request, config: RunConfig, checkpoint: Path, feedback: Feedback) -> Start:
    """Go on from the run's newest checkpoint, or from an earlier one if that has diverged or decayed."""
    run, newest = request.out, read_manifest(checkpoint)
    if (source := request.init_from) and not (
        names_the_same(source, newest.init_from) or is_parent(source, newest, run)
    ):
        raise InputError(
            f"{run} holds a run that did not start from {source}. Leave out --init-from, or choose another --out."
        )
    if request.branch_from:
        origin = branch.checked_origin(newest, request.branch_from, run)
        config = branch.annealed(config, newest, origin, request.anneal) if request.anneal else config
    accepted = accepted_record(run) or newest
    corpus = next_corpus(request, checkpoint, accepted.corpus, config.nexa, run, feedback)
    config = _with_vocabulary(config, corpus.tokenizer.size)
    earlier, reason = _earlier_checkpoint(run, checkpoint, newest, config)
    manifest = read_manifest(earlier) if earlier else newest
    is_allowed = request.allow_changes or bool(request.branch_from and newest.is_branch_point)
    # Changes are judged against the newest checkpoint, unless that has diverged and will be left.
    compared = manifest if has_diverged(checkpoint) else newest
    check_resume(compared, config, corpus, run, is_allowed or not recipe_changes(accepted, config, corpus))
    check_steps_are_left(manifest, config, corpus, run)

    checkpoint, names = earlier or checkpoint, data_names(request.data) if request.data else accepted.corpus.names
    start = _with_questions(at_checkpoint(checkpoint, config, corpus, run, names), request)
    start = _with_frozen_parent(start, request, manifest, run, feedback)
    notices = list(start.notices)
    if has_diverged(checkpoint):
        notices.append(("resume", f"Warning: {checkpoint.name} had diverged, and the run goes on from it."))
    if not start.parent and (moved := moved_notice(request, manifest)):
        notices.append(("parent", moved))
    remember_corpus(run, corpus, records_of(checkpoint, manifest), feedback.say)
    if earlier:
        notices.insert(
            0, ("rewind", f"{reason} The later checkpoints and logs are now in {supersede(run, manifest.step)}.")
        )
    notices += [*other_changes(accepted.config, config), ("resume", f"Resuming from step {manifest.step}.")]
    return replace(start, notices=notices)


def _branch(request: Request, given: str, config: RunConfig, feedback: Feedback) -> Start:
    """Go on from a copy of the parent's checkpoint, with any changes to its recipe and corpus."""
    run, parent = request.out, split_step(Path(given))[0]
    draft = branch.copy_branch_point(given, run, config, bool(request.anneal), feedback.say)
    manifest = read_manifest(draft)
    origin = branch.checked_origin(manifest, given, run)
    config = branch.annealed(config, manifest, origin, request.anneal) if request.anneal else config
    inherited = take_parents_corpus(manifest.corpus, Path(origin.run), run, is_needed=not request.data)
    corpus = next_corpus(request, draft, inherited, config.nexa, parent, feedback)
    config = _with_vocabulary(config, corpus.tokenizer.size)
    check_resume(manifest, config, corpus, parent, allow_changes=True)
    check_steps_are_left(manifest, config, corpus, parent)

    start = at_checkpoint(draft, config, corpus, run, data_names(request.data) if request.data else inherited.names)
    start = _with_frozen_parent(_with_questions(start, request), request, manifest, Path(origin.run), feedback)
    forget(run)
    remember_corpus(run, corpus, records_of(step_directory(Path(origin.run), origin.step), manifest), feedback.say)
    _write_record(request, start)  # first, so that no kill leaves the checkpoint without the branch's settings
    notices = [("branch", f"Branching from {parent} at step {origin.step}."), *start.notices]
    return replace(
        start, weights=branch.adopt(draft, origin, run), notices=[*notices, *other_changes(manifest.config, config)]
    )


def _write_record(request: Request, start: Start) -> None:
    record = start.record.replace(request=request.sources(), parallelism=lasting_parallelism(request))
    write_record(request.out / RUN_RECORD, record)
    pending.settle(request.out)


def _earlier_checkpoint(run: Path, newest: Path, manifest: Manifest, config: RunConfig) -> tuple[Path | None, str]:
    """An earlier checkpoint to go on from in place of `newest`, and why."""
    if has_diverged(newest):
        healthy = last_healthy(run, manifest.step) if config.nexa.guard.loss_spike else None
        return healthy, f"{newest.name} had diverged, so the run goes on from the last healthy checkpoint."
    stable = branch.before_the_decay(run, manifest) if config.nexa.steps > manifest.config.nexa.steps else None
    return stable, f"The run had finished at step {manifest.step}, so the longer one goes on from before the decay."


def _fitted_settings(request: Request, config: RunConfig, open_keys: list[str]) -> dict[str, Any]:
    """The settings that have followed the corpus: now or, for a repeated request, in the job that first took it."""
    settings = flatten(config.model_dump())
    if request.is_repeat and (earlier := read_run_record(request.out)):
        return {key: value for key, value in earlier.fitted.items() if settings[key] == value}
    return {key: settings[key] for key in open_keys}


def _fitting_notices(old: Nexa, new: Nexa) -> Iterator[Notice]:
    if new.batch.seq_len != old.batch.seq_len:
        yield "recipe", f"nexa.batch.seq_len is {new.batch.seq_len:,}, to hold the conversations."
    if new.steps != old.steps:
        message = f"The run takes {new.steps:,} steps in place of the recipe's {old.steps:,}, to fit the corpus."
        yield "recipe", f"{message} --steps sets another length."


def _with_vocabulary(config: RunConfig, tokens: int) -> RunConfig:
    size = config.nexa.model.vocab_size or tokens
    if size < tokens:
        raise InputError(
            f"nexa.model.vocab_size is {size}, but the corpus's tokenizer has {tokens} tokens. Leave it unset."
        )
    return config.updated({"nexa.model.vocab_size": size})
