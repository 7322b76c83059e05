"""Compare a command with the checkpoint that it goes on from, and refuse what must not change."""

from collections.abc import Iterator
from pathlib import Path

from nexa_ds.checkpoint.lineage import Change
from nexa_ds.checkpoint.manifest import Manifest, RunRecord
from nexa_ds.config import RunConfig
from nexa_ds.config.nexa_section import Model
from nexa_ds.config.run import flatten
from nexa_ds.corpus.store import Corpus
from nexa_ds.errors import InputError

_ADJUSTABLE = {"max_position_embeddings", "rope_parameters", "initializer_range", "packed"}


def architecture_changes(stored: Model, wanted: Model) -> str:
    """How two models differ, apart from context length, RoPE settings and initialisation."""
    old, new = (
        flatten(model.model_dump(exclude=_ADJUSTABLE)) | {"head_dim": model.head_size} for model in (stored, wanted)
    )
    if bool(stored.added) != bool(wanted.added):
        return f"its parent is {'frozen, under the recipe add-experts' if stored.added else 'not frozen'}"
    return "; ".join(
        f"nexa.model.{key}: {old[key]} there, {new[key]} here" for key in old if old[key] != new.get(key, old[key])
    )


def recipe_changes(saved: RunRecord, config: RunConfig, corpus: Corpus, with_paths: bool = True) -> list[Change]:
    """List how a recipe and a corpus differ from the saved ones."""
    old, new = saved.config.recipe(), config.recipe()
    keys = [key for key in sorted(old | new) if old.get(key) != new.get(key)]
    changes = [Change(key, old.get(key, "unset"), new.get(key, "unset")) for key in keys]
    if corpus.fingerprint != saved.corpus.fingerprint:
        was, now = ", ".join(saved.corpus.paths), ", ".join(map(str, corpus.paths))
        now = "other text in the same place" if now == was else now
        changes.append(Change("corpus", was, now) if with_paths else Change("corpus", None, None))
    return changes


def check_resume(saved: RunRecord, config: RunConfig, corpus: Corpus, run: Path, allow_changes: bool) -> None:
    """Raise on any difference, unless allowed. Another tokenizer, architecture or external optimizer never is."""
    stored = saved.config.nexa
    if corpus.tokenizer_fingerprint != saved.corpus.tokenizer_fingerprint:
        raise InputError(
            f"The corpus differs from the one {run} was trained on, and has another tokenizer. Pass the same --data, "
            f"choose another --out, or prepare it with `--tokenizer {run}` and pass --allow-changes."
        )
    if shapes := architecture_changes(stored.model, config.nexa.model):
        raise InputError(f"{run} holds another model ({shapes}). Use its settings, or another --out.")
    was, now = stored.optimizer, config.nexa.optimizer
    if (was.external or now.external) and was.label != now.label:
        raise InputError(
            f"{run} holds the state of {was.label}, which {now.label} cannot use. Resume with the same optimizer, "
            f"given to Trainer if it is not Nexa's, or start a new run with --init-from {run}."
        )
    if not allow_changes and (changes := recipe_changes(saved, config, corpus)):
        same = "the same settings" if stored.recipe_version == config.nexa.recipe_version else f"{run}/config.json"
        raise InputError(
            f"{run} was started with another recipe:\n  " + "\n  ".join(map(str, changes)) + "\n"
            f"Use {same}, choose another --out, or pass --allow-changes to go on with the new ones."
        )


def check_steps_are_left(manifest: Manifest, config: RunConfig, corpus: Corpus, run: Path) -> None:
    """Refuse a change that no step would follow, since the model would not be what the settings say."""
    step, steps = manifest.step, config.nexa.steps
    changes = [change for change in recipe_changes(manifest, config, corpus) if change.key != "nexa.steps"]
    if steps < step or (steps == step and changes):
        raise InputError(
            f"{run} is at step {step}, so with {steps} steps in all none is left to train with the changes. Raise "
            f"--steps, which counts those already taken, or make a branch, with --anneal or from an earlier @STEP."
        )


def other_changes(saved: RunConfig, config: RunConfig) -> Iterator[tuple[str, str]]:
    """Notices of settings outside the recipe that still bear on what is learned."""
    old, new = saved.nexa.guard.model_dump(), config.nexa.guard.model_dump()
    if guard := [Change(f"nexa.guard.{key}", old[key], new[key]) for key in new if old[key] != new[key]]:
        yield "change", f"Going on with another guard: {'; '.join(map(str, guard))}"
    if saved.nexa.data.vocab_size != config.nexa.data.vocab_size:
        yield "data", "nexa.data.vocab_size has no effect now: the run keeps its tokenizer."
