"""The checkpoints that a run keeps whatever its policy, because it may have to go back to them."""

from collections.abc import Mapping
from typing import Any

from nexa_ds.config import parse_config
from nexa_ds.optim.guard import Health
from nexa_ds.optim.schedule import decay_start

_Manifest = dict[str, Any]


def comparable_losses(manifests: Mapping[int, _Manifest], latest: _Manifest) -> dict[int, float]:
    """The validation losses, by step, that were taken on the same text and under the same mixture as `latest`."""
    return {
        step: manifest["progress"]["val_loss"]
        for step, manifest in manifests.items()
        if manifest["progress"]["val_loss"] is not None and _conditions(manifest) == _conditions(latest)
    }


def _conditions(manifest: _Manifest) -> tuple[Any, ...]:
    """What a validation loss depends on, besides the weights. Another mixture is meant to raise it for some domains."""
    corpus, nexa = manifest["corpus"], parse_config(manifest["config"]).nexa
    begun = [shares for first, shares in corpus.get("phases", ()) if first <= manifest["step"]]
    sample = (
        nexa.batch.seq_len,
        nexa.eval.tokens_per_domain,
        nexa.eval.max_tokens,
        manifest.get("skipped_validation", 0),
    )
    return corpus["fingerprint"], list([corpus["shares"], *begun][-1]), sample


def indispensable(manifests: Mapping[int, _Manifest]) -> set[int]:
    """The steps before a decay, the last that is known to be healthy, and the one that a rollback would go to."""
    latest = manifests[max(manifests)]
    kept = {step for step, manifest in manifests.items() if step == decay_start_of(manifest)}
    kept |= set(before_decay(manifests, latest)[:1])
    healthy = [step for step in manifests if step <= Health(*latest["progress"].get("health", ())).healthy_step]
    kept |= set(sorted(healthy)[-1:])
    if latest["config"]["nexa"]["guard"].get("max_rollbacks"):
        kept |= set(sorted(step for step in healthy if is_rollback_point(manifests[step], latest))[-1:])
    return kept


def before_decay(manifests: Mapping[int, _Manifest], latest: _Manifest) -> list[int]:
    """The steps from before the `wsd` decay of `latest`, best first. With a changed length, it began elsewhere."""
    if (start := decay_start_of(latest)) is None:
        return []
    undecayed = [
        step for step, manifest in manifests.items() if step == start or step <= (decay_start_of(manifest) or 0)
    ]
    return sorted(undecayed, reverse=True)


def decay_start_of(manifest: _Manifest) -> int | None:
    return decay_start(parse_config(manifest["config"]).nexa)


def is_rollback_point(manifest: _Manifest, latest: _Manifest) -> bool:
    """Whether the run that `latest` describes saves this step on any hardware: on schedule, or as a stage begins."""
    step, progress, every = manifest["step"], manifest["progress"], latest["config"]["nexa"]["checkpoint"]["every"]
    is_clean = not progress["history"]["skips"] and not Health(*progress.get("health", ())).bad_steps
    return step == latest["lineage"][-1]["first_step"] - 1 or (is_clean and step % every == 0)
