"""Begin a run from another's checkpoint. The branch gets its own copy, and then resumes like any run."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.lineage import lineage_in, run_of
from nexa_ds.checkpoint.retention import before_decay, decay_start_of
from nexa_ds.checkpoint.store import (
    Damaged,
    checkpoints_of,
    find_damage,
    has_diverged,
    read_manifest,
    write_manifest,
)
from nexa_ds.config import RunConfig, parse_config
from nexa_ds.errors import InputError
from nexa_ds.run.progress import Progress
from nexa_ds.run.saved import branch_points, parse_branch, record_of
from nexa_ds.storage.files import link_folder
from nexa_ds.telemetry import logs

DRAFT = ".branch"


def before_the_decay(run: Path, manifest: dict[str, Any]) -> Path | None:
    """For the last checkpoint of a finished run, the one from before its decay, if that is kept and intact."""
    if manifest["step"] < manifest["config"]["nexa"]["steps"]:
        return None
    kept, manifests = checkpoints_of(run), {}
    for step, directory in kept.items():
        with suppress(Damaged):
            manifests[step] = read_manifest(directory)
    # A run that saved no step near its decay warms up again, rather than take most of its steps twice.
    steps = [step for step in before_decay(manifests, manifest) if 2 * step >= (decay_start_of(manifest) or 0)]
    found = next((step for step in steps if not find_damage(kept[step])), manifest["step"])
    return kept[found] if found < manifest["step"] else None


def copy_branch_point(given: str, run: Path, config: RunConfig, anneal: bool, notify: Callable[[str], None]) -> Path:
    """Copy the parent's checkpoint into `run` under a hidden name, out of the reach of the parent's pruning."""
    source, step = parse_branch(given)
    draft, problems = run / "checkpoints" / DRAFT, []
    for point in branch_points(given):
        try:
            asked = read_manifest(point)
            goes_further = anneal or config.nexa.steps > asked["config"]["nexa"]["steps"]
            stable = before_the_decay(source, asked) if goes_further and step is None else None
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
        manifest, parent = read_manifest(draft), run_of(point)
        origin = {"sources": [str(source), str(source.resolve())], "step": manifest["step"], "run": str(parent)}
        origin["asked_step"] = asked["step"]
        origin["parents_steps"] = manifest["config"]["nexa"]["steps"]
        accepted = record_of(parent).get("config")
        if step is None and accepted and parse_config(accepted).recipe() != parse_config(asked["config"]).recipe():
            notify(f"{source} has changed its recipe since {point.name}. The branch has that checkpoint's recipe.")
        write_manifest(
            draft, manifest | {"lineage": lineage_in(manifest, parent), "branch_from": origin, "is_branch_point": True}
        )
        return draft
    shutil.rmtree(draft, ignore_errors=True)
    raise InputError(" ".join([*problems, f"Branch from another step: `nexa verify {source}` lists them."]))


def check_is_branch(manifest: dict[str, Any], given: str, run: Path) -> None:
    """Raise unless an existing run is the branch that `given` names."""
    (source, step), origin = parse_branch(given), manifest.get("branch_from")
    if (
        not origin
        or not {str(source), str(source.resolve())} & set(origin["sources"])
        or (isinstance(step, int) and step != origin["step"])
    ):
        raise InputError(
            f"{run} holds a run that did not branch from {given}. Choose another --out, or leave out --branch-from to "
            "resume it."
        )


def annealed(config: RunConfig, manifest: dict[str, Any], steps: int) -> RunConfig:
    """The config of a branch whose rate falls to zero in `steps` steps. Phases stay at the parent's steps."""
    start, saved = manifest["branch_from"]["step"], parse_config(manifest["config"]).nexa
    if manifest["step"] == start and not Progress.from_json(manifest["progress"]).rate(saved, start):
        raise InputError(f"The rate is 0 at step {start}, so there is nothing to anneal. Branch from an earlier @STEP.")
    if manifest.get("is_branch_point") and config.nexa.optimizer.lr > saved.optimizer.lr:
        raise InputError(
            "--anneal goes down from the parent's rate, so a higher nexa.optimizer.lr would have no effect. Leave it "
            "out, or branch with --steps, which warms up to it."
        )
    phases = {phase.first_step(manifest["branch_from"]["parents_steps"]): phase for phase in config.nexa.data.phases}
    settings = {
        "data.phases": json.dumps(
            [{"from_step": first, "mixture": phase.mixture} for first, phase in phases.items()], ensure_ascii=False
        ),
        "steps": start + steps,
        "schedule.name": "wsd",
        "schedule.decay_steps": steps,
        "schedule.min_lr_ratio": 0,
    }
    return parse_config(config.model_dump(), [f"nexa.{key}={value}" for key, value in settings.items()])


def copy_logs(parent: Path, run: Path, step: int) -> None:
    for name in ("metrics", "evals"):
        (run / f"{name}.jsonl").unlink(missing_ok=True)
        logs.extend(run, name, (row for row in logs.read_log(parent, name) if row["step"] <= step))
