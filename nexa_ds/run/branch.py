"""Begin a run from another's checkpoint. The branch gets its own copy, and then resumes like any run."""

import shutil
from collections.abc import Callable
from pathlib import Path

from nexa_ds.arguments import split_step
from nexa_ds.checkpoint.choice import choose
from nexa_ds.checkpoint.manifest import MANIFEST, BranchOrigin, Damaged, Manifest, read_manifest, run_of, write_record
from nexa_ds.checkpoint.retention import before_decay
from nexa_ds.checkpoint.store import (
    accepted_record,
    candidates,
    checkpoints_of,
    find_damage,
    has_diverged,
    intact_manifests,
    is_export,
    step_directory,
)
from nexa_ds.config import RunConfig
from nexa_ds.errors import InputError
from nexa_ds.optim.schedule import decay_start
from nexa_ds.storage.files import link_folder, publish
from nexa_ds.telemetry import logs

DRAFT = ".branch"


def branch_points(given: str) -> list[Path]:
    """The checkpoints that `--branch-from` may mean, the preferred one first."""
    source, step = split_step(Path(given))
    if is_export(source):
        raise InputError(
            f"{source} is an export, which has no optimizer state. Branch from its run, or use --init-from."
        )
    if not (found := candidates(source)):
        raise InputError(f"--branch-from {source} holds no checkpoint. Give the --out of `nexa pretrain`.")
    if step is None:
        return sorted(found, key=has_diverged)
    choice = choose(Path(given))
    return [choice.directory] if choice else []


def before_the_decay(run: Path, manifest: Manifest) -> Path | None:
    """For the last checkpoint of a finished run, the one from before its decay, if that is kept and intact."""
    nexa, kept = manifest.config.nexa, checkpoints_of(run)
    if manifest.step < nexa.steps or not kept:
        return None
    # A run that saved no step near its decay warms up again, rather than take most of its steps twice.
    steps = [
        step for step in before_decay(intact_manifests(kept.values()), manifest) if 2 * step >= (decay_start(nexa) or 0)
    ]
    found = next((step for step in steps if not find_damage(kept[step])), manifest.step)
    return kept[found] if found < manifest.step else None


def copy_branch_point(given: str, run: Path, config: RunConfig, anneal: bool, notify: Callable[[str], None]) -> Path:
    """Copy the parent's checkpoint into `run` under a hidden name, out of the reach of the parent's pruning."""
    source, step = split_step(Path(given))
    draft, problems = run / "checkpoints" / DRAFT, []
    for point in branch_points(given):
        try:
            asked = read_manifest(point)
            goes_further = anneal or config.nexa.steps > asked.config.nexa.steps
            stable = before_the_decay(source, asked) if goes_further and step is None else None
            manifest = read_manifest(stable) if stable else asked
            link_folder(stable or point, draft)
            found = find_damage(draft)
        except (Damaged, FileNotFoundError) as error:  # or pruned just now
            found = [str(error)]
        if found:
            problems.append(f"{point} cannot be used: {'; '.join(found)}.")
            continue
        for problem in problems:
            notify(problem)
        if stable:
            notify(f"{source} has finished its decay, so the branch starts before that, at {stable.name}.")
        elif has_diverged(point):
            notify(f"Warning: {point} had diverged. `nexa verify {source}` lists the healthy checkpoints.")
        accepted = accepted_record(run_of(point))
        if step is None and accepted and accepted.config.recipe() != asked.config.recipe():
            notify(f"{source} has changed its recipe since {point.name}. The branch has that checkpoint's recipe.")
        origin = BranchOrigin(
            sources=[str(source), str(source.resolve())],
            run=str(run_of(point)),
            step=manifest.step,
            parents_steps=manifest.config.nexa.steps,
            asked_step=asked.step,
        )
        own = manifest.replace(lineage=manifest.lineage_so_far, branch_from=origin, is_branch_point=True)
        write_record(draft / MANIFEST, own)
        return draft
    shutil.rmtree(draft, ignore_errors=True)
    raise InputError(" ".join([*problems, f"Branch from another step: `nexa verify {source}` lists them."]))


def checked_origin(manifest: Manifest, given: str, run: Path) -> BranchOrigin:
    """Raise unless an existing run is the branch that `given` names."""
    (source, step), origin = split_step(Path(given)), manifest.branch_from
    is_named = origin and {str(source), str(source.resolve())} & set(origin.sources)
    if not origin or not is_named or (isinstance(step, int) and step != origin.step):
        raise InputError(
            f"{run} holds a run that did not branch from {given}. Choose another --out, or leave out --branch-from to "
            "resume it."
        )
    return origin


def annealed(config: RunConfig, manifest: Manifest, origin: BranchOrigin, steps: int) -> RunConfig:
    """The config of a branch whose rate falls to zero in `steps` steps. Phases stay at the parent's steps."""
    start, saved = origin.step, manifest.config.nexa
    if manifest.step == start and not manifest.progress.rate(saved, start):
        raise InputError(f"The rate is 0 at step {start}, so there is nothing to anneal. Branch from an earlier @STEP.")
    if manifest.is_branch_point and config.nexa.optimizer.lr > saved.optimizer.lr:
        raise InputError(
            "--anneal goes down from the parent's rate, so a higher nexa.optimizer.lr would have no effect. Leave it "
            "out, or branch with --steps, which warms up to it."
        )
    mixtures = {phase.first_step(origin.parents_steps): phase.mixture for phase in config.nexa.data.phases}
    decay = {"nexa.schedule.name": "wsd", "nexa.schedule.decay_steps": steps, "nexa.schedule.min_lr_ratio": 0}
    phases = [{"from_step": first, "mixture": mixture} for first, mixture in mixtures.items()]
    return config.updated(decay | {"nexa.steps": start + steps, "nexa.data.phases": phases})


def adopt(draft: Path, origin: BranchOrigin, run: Path) -> Path:
    """Make the copied checkpoint the run's own, with the parent's logs up to its step."""
    for name in ("metrics", "evals"):
        (run / f"{name}.jsonl").unlink(missing_ok=True)
        logs.extend(run, name, (row for row in logs.read_log(Path(origin.run), name) if row["step"] <= origin.step))
    publish(draft, step_directory(run, origin.step))
    return step_directory(run, origin.step)
