"""Which checkpoints a run keeps: those of its policy, and those that it may have to go back to."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.manifest import Damaged, Manifest, RunRecord, read_manifest
from nexa_ds.checkpoint.store import checkpoints_of, delete_checkpoint, set_aside, step_directory
from nexa_ds.config.nexa_section import Checkpoint as Policy
from nexa_ds.optim.schedule import decay_start
from nexa_ds.storage.locks import Lease


def comparable_losses(manifests: Mapping[int, Manifest], latest: Manifest) -> dict[int, float]:
    """The validation losses, by step, that were taken on the same text and under the same mixture as `latest`."""
    return {
        step: manifest.progress.val_loss
        for step, manifest in manifests.items()
        if manifest.progress.val_loss is not None and _conditions(manifest) == _conditions(latest)
    }


def _conditions(manifest: Manifest) -> tuple[Any, ...]:
    """What a validation loss depends on, besides the weights. Another mixture is meant to raise it for some domains."""
    corpus, nexa = manifest.corpus, manifest.config.nexa
    sample = nexa.batch.seq_len, nexa.eval.tokens_per_domain, nexa.eval.max_tokens, manifest.skipped_validation
    return corpus.fingerprint, corpus.mixtures.at(manifest.step), sample


def _indispensable(manifests: Mapping[int, Manifest]) -> set[int]:
    """The steps before a decay, the last that is known to be healthy, and the one that a rollback would go to."""
    latest = manifests[max(manifests)]
    kept = {step for step, manifest in manifests.items() if step == decay_start(manifest.config.nexa)}
    kept |= set(before_decay(manifests, latest)[:1])
    healthy = [step for step in manifests if step <= latest.progress.health.healthy_step]
    kept |= set(sorted(healthy)[-1:])
    if latest.config.nexa.guard.max_rollbacks:
        kept |= set(sorted(step for step in healthy if is_rollback_point(manifests[step], latest))[-1:])
    return kept


def before_decay(manifests: Mapping[int, Manifest], latest: Manifest) -> list[int]:
    """The steps from before the `wsd` decay of `latest`, best first. With a changed length, it began elsewhere."""
    if (start := decay_start(latest.config.nexa)) is None:
        return []
    undecayed = [
        step for step, own in manifests.items() if step == start or step <= (decay_start(own.config.nexa) or 0)
    ]
    return sorted(undecayed, reverse=True)


def is_rollback_point(manifest: Manifest, run: RunRecord) -> bool:
    """Whether `run` saves this step on any hardware: on schedule, or as a stage begins."""
    step, state, every = manifest.step, manifest.progress, run.config.nexa.checkpoint.every
    is_clean = not state.history.skips and not state.health.bad_steps
    return step == run.lineage[-1]["first_step"] - 1 or (is_clean and step % every == 0)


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
    for step in manifests.keys() - steps_to_keep(val_losses, policy) - _indispensable(manifests):
        with contextlib.closing(Lease(step_directory(run, step) / "manifest.json", is_shared=False)) as lease:
            if not lease.is_refused:  # one that is being read goes at a later save
                delete_checkpoint(step_directory(run, step), lease)
