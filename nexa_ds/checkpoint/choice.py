"""Which of a run's checkpoints a name such as RUN, RUN@best or RUN@100 means."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from nexa_ds.arguments import split_step
from nexa_ds.checkpoint.manifest import Manifest, read_manifest
from nexa_ds.checkpoint.retention import comparable_losses
from nexa_ds.checkpoint.store import candidates, checkpoints_of, has_diverged, intact_manifests, is_export
from nexa_ds.errors import InputError
from nexa_ds.telemetry.logs import read_log

_CLEARLY_WORSE = 1.02


class Choice(NamedTuple):
    """A checkpoint, and why it is taken in place of the last, if it is."""

    directory: Path
    reason: str = ""


def choose(given: Path, unusable: Collection[Path] = ()) -> Choice | None:
    """A bare run means its last step, unless that has diverged or is clearly worse than the best."""
    run, step = split_step(given)
    if step is not None and is_export(run):
        raise InputError(f"{run} is an export, which holds one step. Leave out @{step}, or name its run.")
    if not (found := [directory for directory in candidates(run) if directory not in unusable]):
        return None
    if isinstance(step, int):
        kept = checkpoints_of(run) or {read_manifest(run).step: run}
        if step not in kept:
            for aside in run.glob(f"superseded/*/checkpoints/step-{step:08d}"):
                raise InputError(f"Step {step} of {run} was superseded. Name {aside.parents[1]}@{step}.")
            raise InputError(f"{run} has not kept step {step}. Name one that it has: {', '.join(map(str, kept))}.")
        return None if kept[step] in unusable else Choice(kept[step])
    if step == "last":
        return Choice(found[0])
    healthy = [directory for directory in found if not has_diverged(directory)] or found
    manifests = intact_manifests(healthy)
    losses = comparable_losses(manifests, manifests[max(manifests)]) if manifests else {}
    best = min(losses, key=lambda own: (losses[own], -own), default=None)
    places = checkpoints_of(run) or dict.fromkeys(manifests, run)
    others = [own for own in manifests if own not in losses and manifests[own].progress.val_loss is not None]
    scope = f" Steps up to {max(others)} were scored in another way, and are not compared." if others else ""
    if step == "best":
        if best is None:
            raise InputError(f"No checkpoint of {run} has a validation loss, so none is the best. Name {run}@last.")
        return Choice(places[best], scope.strip())
    if best is not None and (latest := _latest_loss(run, manifests)) > _CLEARLY_WORSE * losses[best]:
        measure = "the loss on held-out questions" if manifests[best].questions else "validation loss"
        return Choice(
            places[best],
            f"{run} means step {best}, its best: {measure} was {losses[best]:.3f} there, and has risen to "
            f"{latest:.3f} by step {max(manifests)}. {run}@last names the last step.{scope}",
        )
    if healthy[0] != found[0]:
        reason = f"{run} means step {max(manifests, default='?')}, its last healthy one: the run then diverged."
        return Choice(healthy[0], f"{reason} {run}@last names the last step.")
    return Choice(found[0])


def _latest_loss(run: Path, manifests: Mapping[int, Manifest]) -> float:
    """That of the newest checkpoint or, if it was saved between evaluations, of the one before."""
    last = max(manifests)
    if (own := manifests[last].progress.val_loss) is not None:
        return own
    earlier = [row.get("recall_loss", row["val_loss"]) for row in read_log(run, "evals") if row["step"] <= last]
    return (earlier[-1] if earlier else None) or 0.0
