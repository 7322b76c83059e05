"""`nexa tune`: an Optuna study over short, real runs."""

import json
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState

from nexa_ds.cluster.launcher import child_environment
from nexa_ds.config import RunConfig, parse_config
from nexa_ds.errors import EXIT_INTERRUPTED, InputError, Interrupted, NexaError
from nexa_ds.model.roles import proxy_settings
from nexa_ds.storage.files import write_json
from nexa_ds.storage.locks import exclusive
from nexa_ds.telemetry.logs import read_log

_FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)
_EVALUATIONS = 4


@dataclass(frozen=True)
class Search:
    """A hyperparameter search's inputs. `config` is the full-length run, which trials shorten to `steps`.

    With `width`, they also narrow its model to that hidden size, and the width rule carries their rates back.
    """

    out: Path
    config: RunConfig
    corpus: Sequence[Path]
    corpus_fingerprint: str
    steps: int
    ranks: int | None = None
    width: int | None = None


def scaled_settings(params: dict[str, float], steps: int) -> list[str]:
    """Turn a trial's parameters into `--set` overrides for a run of `steps`.

    Exploration is searched as a fraction of the run, so that it carries over to a longer one.
    """
    settings = {key: value for key, value in params.items() if key != "explore_fraction"}
    if "explore_fraction" in params:
        settings["explore_steps"] = max(1, round(params["explore_fraction"] * steps))
    return [f"nexa.optimizer.{key}={value}" for key, value in settings.items()]


def tune(
    search: Search, trials: int, stopping: Callable[[], bool], say: Callable[[str], None]
) -> optuna.trial.FrozenTrial:
    """Run trials until the study has `trials`, over all jobs that share it. Updates best.json, and returns the best."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    journal = str(search.out / "study.jsonl")
    storage = optuna.storages.JournalStorage(JournalFileBackend(journal, JournalFileOpenLock(journal)))
    turn = partial(exclusive, search.out, patience_seconds=math.inf, name=".turn")
    with turn():
        pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=search.steps // 2)
        study = optuna.create_study(storage=storage, study_name="nexa", pruner=pruner, load_if_exists=True)
        _check_same_search(study, search)
    while not stopping():
        with ExitStack() as claim:
            with turn():
                trial = _next_trial(study, search, trials, claim)
            if trial is None:
                break
            state, loss = _run(trial, search, stopping)
            with turn():
                study.tell(trial, loss, state)
                shutil.rmtree(_folder(search, trial.number) / "run" / "checkpoints", ignore_errors=True)
                if study.get_trials(states=(TrialState.COMPLETE,)):
                    best = scaled_settings(study.best_params, search.config.nexa.steps)
                    write_json(
                        search.out / "best.json", parse_config(search.config.model_dump(), best).model_dump(mode="json")
                    )
            values = ", ".join(f"{key} {value:.3g}" for key, value in trial.params.items())
            say(f"trial {trial.number}: {'pruned' if loss is None else f'validation loss {loss:.4f}'} ({values})")
    else:
        raise Interrupted("Interrupted. The same command resumes the study.")
    if not study.get_trials(states=(TrialState.COMPLETE,)):
        raise NexaError(
            "No trial has finished yet. If no other job is running, "
            f"see {search.out}/trial-*.log and lower nexa.optimizer.lr."
        )
    return study.best_trial


def _check_same_search(study: optuna.Study, search: Search) -> None:
    wanted = search.config.recipe() | {"corpus": search.corpus_fingerprint, "--steps": search.steps}
    wanted["--width"] = search.width
    if "search" not in study.user_attrs:
        study.set_user_attr("search", wanted)
        optimizer = search.config.nexa.optimizer
        own = {
            "lr": optimizer.lr,
            "weight_decay": optimizer.decay,
            "temperature": optimizer.temperature,
            "explore_fraction": 0.25,
            "rates.embedding": optimizer.rates.embedding,
            "muon_scale": optimizer.muon_scale,
        }
        ranges = _ranges(search.config)
        study.enqueue_trial({key: min(high, max(low, own[key])) for key, (low, high) in ranges.items()})
    stored = RunConfig().recipe() | study.user_attrs["search"]  # a study may be older than some keys
    if changed := [key for key in sorted(stored | wanted) if stored.get(key) != wanted.get(key)]:
        raise InputError(
            f"The study in {search.out} has another {', '.join(changed)}. Use the same settings, or another --out."
        )


def _ranges(config: RunConfig) -> dict[str, tuple[float, float]]:
    optimizer = config.nexa.optimizer
    ranges = {
        "lr": (optimizer.lr / 4, optimizer.lr * 4),
        "weight_decay": (1e-9, 1e-4) if optimizer.name == "adam" else (0.003, 1.0),
    }
    if optimizer.rates.embedding not in (0, 1):
        ranges["rates.embedding"] = (optimizer.rates.embedding / 3, optimizer.rates.embedding * 3)
    if optimizer.uses_muon:
        ranges["muon_scale"] = (optimizer.muon_scale / 2, optimizer.muon_scale * 2)
    return ranges | (
        {"temperature": (0.03, 3.0), "explore_fraction": (0.05, 0.8)} if optimizer.name == "azure_sky" else {}
    )


def _next_trial(study: optuna.Study, search: Search, trials: int, claim: ExitStack) -> optuna.Trial | None:
    """Claim a trial whose job has died, as its free lock shows, or else a new one. None if there are enough."""
    for running in study.get_trials(states=(TrialState.RUNNING,)):
        try:
            claim.enter_context(exclusive(_folder(search, running.number)))
        except InputError:
            continue
        return _suggest(optuna.Trial(study, running._trial_id), search)
    number = len(study.get_trials(states=(*_FINISHED, TrialState.RUNNING)))
    if number >= trials:
        return None
    study.sampler = optuna.samplers.TPESampler(
        seed=search.config.nexa.seed + number, n_startup_trials=4, constant_liar=True
    )
    trial = _suggest(study.ask(), search)
    claim.enter_context(exclusive(_folder(search, trial.number)))
    return trial


def _suggest(trial: optuna.Trial, search: Search) -> optuna.Trial:
    for name, (low, high) in _ranges(search.config).items():
        trial.suggest_float(name, low, high, log=True)
    return trial


def _folder(search: Search, number: int) -> Path:
    return search.out / f"trial-{number:04d}"


def _run(trial: optuna.Trial, search: Search, stopping: Callable[[], bool]) -> tuple[TrialState, Any]:
    folder, nexa = _folder(search, trial.number), search.config.nexa
    run, log = folder / "run", folder.with_suffix(".log")
    settings = [*scaled_settings(trial.params, search.steps), f"nexa.steps={search.steps}", "nexa.checkpoint.keep=1"]
    settings.append(f"nexa.eval.every={math.ceil(search.steps / _EVALUATIONS)}")
    if search.width:
        settings += proxy_settings(nexa, search.width)
    if nexa.schedule.warmup_steps != "auto":
        settings.append(f"nexa.schedule.warmup_steps={nexa.schedule.warmup_steps * search.steps // nexa.steps}")
    for name in ("tokens_warmup", "seq_len_warmup"):
        if ramp := getattr(nexa.batch, name):
            settings.append(f"nexa.batch.{name}.steps={max(1, ramp.steps * search.steps // nexa.steps)}")
    (folder / "config.json").write_text(
        json.dumps(parse_config(search.config.model_dump(), settings).model_dump(mode="json"))
    )
    command = [sys.executable, "-m", "nexa_ds", "pretrain", "--config", str(folder / "config.json"), "--out", str(run)]
    command += [f"--data={path}" for path in search.corpus] + ([f"--ranks={search.ranks}"] if search.ranks else [])
    with (
        open(log, "a") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=child_environment()) as process,
    ):
        pruned, reported = False, 0
        while process.poll() is None:
            time.sleep(0.2)
            for row in read_log(run, "evals"):
                if reported < row["step"] < search.steps:
                    reported = row["step"]
                    trial.report(row["val_loss"] or math.inf, reported)
                    pruned = pruned or trial.should_prune()
            if pruned or stopping():
                process.terminate()
    last = [row["val_loss"] for row in read_log(run, "evals") if row["step"] == search.steps]
    diverged = any(event["kind"] == "diverged" for event in read_log(run, "events"))
    if not (last or pruned or diverged):
        if stopping() or process.returncode == EXIT_INTERRUPTED:
            raise Interrupted("Interrupted. The same command resumes this trial.")
        kind = InputError if process.returncode == InputError.exit_status else NexaError
        raise kind(f"Trial {trial.number} failed; see {log}, which ends:\n{log.read_text()[-600:]}")
    return (TrialState.COMPLETE, last[0]) if last and last[0] is not None else (TrialState.PRUNED, None)
