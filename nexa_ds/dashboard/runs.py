"""The runs that the dashboard follows: each one's logs, headline figures and settings, and how those differ."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from nexa_ds.checkpoint.lineage import Change, Stage, changes_in, last_stages
from nexa_ds.checkpoint.store import accepted_record
from nexa_ds.config.run import flatten
from nexa_ds.dashboard.status import health, modified_at, run_state
from nexa_ds.dashboard.tail import EvaluationsTail, MetricsTail, RanksTail, Tail
from nexa_ds.errors import InputError
from nexa_ds.privacy import Redactor
from nexa_ds.telemetry.logs import gain_and_forgetting
from nexa_ds.terminal import duration

_EVENTS = 200
_CHANGED = "Going on with changes: "


class FollowedRun:
    """`update` reads what is new. Any file may be missing, or half written."""

    def __init__(self, run: Path, name: str, redactor: Redactor | None = None) -> None:
        self.name, self._run = name, run
        self._public: Callable[[str], str] = redactor.name if redactor else str  # for names of other runs and of data
        self.metrics, self.evals = MetricsTail(run / "metrics.jsonl"), EvaluationsTail(run / "evals.jsonl")
        self.ranks, self.events = RanksTail(run / "ranks.jsonl"), Tail(run / "events.jsonl")
        self.settings: dict[str, Any] = {}
        self.experts: dict[str, list[int]] = {}
        self.stages: list[Stage] = []
        self._lists_changes = False  # in its lineage
        self.changes: list[Change] = []  # along its curves, which for a branch begin with its parent's
        self._read_at: tuple[float, ...] = ()

    def update(self) -> None:
        for log in (self.metrics, self.evals, self.ranks, self.events):
            log.update()
        self.columns = self.metrics.columns()
        self.axes = {
            "step": self.columns["step"],
            "tokens": np.nancumsum(self.columns["tokens"]),
            "hours": np.nancumsum(self.columns["step_seconds"]) / 3600,
        }
        if (stamps := tuple(modified_at(self._run / name) for name in ("config.json", "run.json"))) != self._read_at:
            self._read_at = stamps
            self._read_settings()
        self.changes = self._changes()

    def summary(self, bits_first: bool = False) -> dict[str, Any]:
        """With `bits_first`, bits per byte leads the figures of how good the model is."""
        if (state := run_state(self._run, self.events.rows, self.metrics.rows)).name == "stopped":
            self.events.update()  # a job that has only just ended may have said why
            state = run_state(self._run, self.events.rows, self.metrics.rows)
        shown = [event for event in self.events.rows[-2 * _EVENTS :] if event["kind"] != "evaluation"]
        if (
            not self.events.rows
            and self.metrics.rows
            and self.metrics.rows[-1]["step"] == self.settings.get("nexa.steps")
        ):
            state = state._replace(name="finished", reason="")
        return {
            "name": self.name,
            "state": state._asdict(),
            "origin": self._origin(),
            "problems": self._problems(),
            "headline": self._headline(state.name == "training", bits_first),
            "health": [check._asdict() for check in health(self.ranks.rows)],
            "domains": self.domains(),
            "benchmarks": self._benchmarks(),
            "events": shown[::-1][:_EVENTS],
        }

    def domains(self) -> list[dict[str, Any]]:
        """The latest evaluation by domain, with the highest loss first."""
        latest, rows = self.evals.rows[-1] if self.evals.rows else {}, []
        for name, loss in latest.get("val_loss_by_domain", {}).items():
            counts = np.sum(latest.get("expert_tokens", {}).get(name, [[0]]), 0)
            used = [f"{one} ({counts[one] / counts.sum():.0%})" for one in np.argsort(-counts)[:3] if counts[one]]
            bits = latest.get("bits_per_byte_by_domain", {}).get(name)
            own = list(map(str, self.experts.get(name, ())))
            rows.append({"name": name, "loss": loss, "bits": bits, "own": own, "used": used})
        return sorted(rows, key=lambda row: -np.inf if row["loss"] is None else -row["loss"])

    def _problems(self) -> list[str]:
        logs = {"metrics": self.metrics, "evals": self.evals, "events": self.events}
        problems = [
            f"{name}.jsonl has {log.bad_lines:,} damaged line(s), which are left out."
            for name, log in logs.items()
            if log.bad_lines
        ]
        if self.metrics.rows and not self.settings:
            problems.append("config.json is missing or does not parse, so the run's length and settings are unknown.")
        if self.metrics.rows and not self.events.rows:
            problems.append("events.jsonl is missing or empty, so the state may be wrong.")
        if not self.metrics.rows and any(row["step"] for row in self.evals.rows):  # step 0 comes before any
            problems.append("metrics.jsonl is missing or empty, so no steps are shown.")
        return problems

    def _read_settings(self) -> None:
        self.settings, self.experts, self.stages = {}, {}, []
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            self.settings = flatten(json.loads((self._run / "config.json").read_bytes()))
        with suppress(InputError):
            if record := accepted_record(self._run):
                text = record.corpus
                self.experts, self.stages, self._lists_changes = record.experts, record.lineage, bool(text.order)
                if self.settings:
                    self.settings["corpus"] = self._corpus_name(text.names, text.fingerprint)
                    self.settings["tokenizer"] = text.tokenizer_fingerprint[:8]
                    self.settings["start"] = self._origin() or "From nothing"

    def _changes(self) -> list[Change]:
        if not self._lists_changes:
            told = [event for event in self.events.rows if event["message"].startswith(_CHANGED)]
            return changes_in(
                Stage(
                    kind="change",
                    run="",
                    first_step=one["step"] + 1,
                    changes=one["message"][len(_CHANGED) :].split("; "),
                )
                for one in told
            )
        stages = last_stages(self.stages, ("branch", "change"))
        changes = changes_in(stages)
        for before, stage in pairwise(self.stages[-len(stages) - 1 :]):
            if before["corpus_fingerprint"] != stage["corpus_fingerprint"]:
                old, new = (self._corpus_name(one["data"], one["corpus_fingerprint"]) for one in (before, stage))
                changes.append(Change("corpus", old, new, stage["first_step"]))
        return changes

    def _corpus_name(self, names: Sequence[str], fingerprint: str) -> str:
        return f"{', '.join(map(self._public, names))} ({fingerprint[:8]})"

    def _origin(self) -> str:
        for before, stage in reversed(list(zip(self.stages, self.stages[1:], strict=False))):
            if stage["kind"] == "branch":
                return f"A branch of {self._public(before['run'])} from step {stage['first_step'] - 1:,}"
            if stage["kind"] == "init":
                return f"From the weights of {self._public(before['run'])}"
        return ""

    def _headline(self, is_training: bool, bits_first: bool) -> list[tuple[str, str]]:
        figures = self._progress(is_training) + self._quality()
        if bits_first:
            figures.sort(key=lambda figure: figure[0] not in ("step", "bits per byte"))
        return figures

    def _progress(self, is_training: bool) -> list[tuple[str, str]]:
        if not (recent := self.metrics.rows):
            return []
        last, steps = recent[-1], self.settings.get("nexa.steps")
        figures = [
            ("step", f"{last['step']:,}" + (f" of {steps:,}" if isinstance(steps, int) else "")),
            ("loss", _shown(last.get("loss"))),
        ]
        if is_training:
            rate, mfu = (np.median([row.get(key) or 0 for row in recent]) for key in ("tokens_per_second", "mfu"))
            figures += [("tokens a second", f"{rate:,.0f}"), ("MFU", f"{mfu:.0%}")]
            figures.append(("time left", duration(last.get("seconds_left") or 0)))
        else:
            figures += [
                ("tokens", f"{self.axes['tokens'][-1]:,.0f}"),
                ("time in steps", duration(3600 * self.axes["hours"][-1])),
            ]
        return figures

    def _quality(self) -> list[tuple[str, str]]:
        """The latest evaluation, and beside it the one of step 0, which a run from a parent has to beat."""
        if not self.evals.rows or not ((latest := self.evals.rows[-1]).get("val_tokens", 1) or "recall" in latest):
            return []
        shown = [latest]
        if latest["step"] and not self.evals.rows[0]["step"]:
            shown.append(self.evals.rows[0])
        has_text = latest.get("val_tokens", 1)
        figures = [(f"validation loss, step {row['step']:,}", _shown(row.get("val_loss"))) for row in shown if has_text]
        figures += [
            (f"recall, step {row['step']:,}", f"{row['recall']:.1%}") for row in shown if row.get("recall") is not None
        ]
        changes = gain_and_forgetting(shown[-1], latest) if len(shown) > 1 else (None, None)
        figures += [
            (name, f"{change:z.1%}")
            for name, change in zip(("gain", "forgetting"), changes, strict=True)
            if change is not None
        ]
        if has_text and "bits_per_byte" in latest:
            figures.append(("bits per byte", _shown(latest["bits_per_byte"])))
        if latest.get("specialisation") is not None:
            figures += [
                ("specialisation", f"{latest['specialisation']:.3f}"),
                ("busiest expert", f"{latest['busiest_expert_load']:.2f} ×"),
                ("dead experts", str(len(latest["dead_experts"]))),
            ]
        return figures

    def _benchmarks(self) -> list[tuple[str, str, str, str]]:
        scores = self.evals.rows[-1].get("benchmarks", {}) if self.evals.rows else {}
        return [
            (
                name,
                _shown(one["accuracy"], ".1%") + (f" ± {one['stderr']:.1%}" if one.get("stderr") else ""),
                f"{one['chance']:.1%}" if "chance" in one else "",
                f"{one['examples']:,}",
            )
            for name, one in scores.items()
        ]


def _shown(value: float | None, style: str = ".3f") -> str:
    return "not finite" if value is None else format(value, style)


def differences(runs: Sequence[FollowedRun]) -> list[list[str]]:
    """A row for each setting in which the runs differ, or have differed: its key, and each run's values."""
    known, rows = [run for run in runs if run.settings], []
    keys = (key for run in known for key in (*run.settings, *(change.key for change in run.changes)))
    for key in dict.fromkeys(keys):
        if any(_history(run, key) != _history(known[0], key) for run in known):
            rows.append([key, *(_in_words(_history(run, key)) if run.settings else "unknown" for run in runs)])
    return rows


def differ_in(runs: Sequence[FollowedRun], key: str) -> bool:
    """Whether the runs that have this setting now have different values for it."""
    return len({run.settings[key] for run in runs if key in run.settings}) > 1


def _history(run: FollowedRun, key: str) -> list[tuple[int, Any]]:
    """Each value that a setting has had, with its first step."""
    changes = [change for change in run.changes if change.key == key]
    if not changes:
        return [(1, run.settings.get(key, "unset"))]
    values = {1: changes[0].old} | {change.first_step: change.new for change in changes}
    return list(values.items())


def _in_words(history: list[tuple[int, Any]]) -> str:
    parts: list[str] = []
    for step, value in history:
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        parts.append(f"then {text} from step {step:,}" if parts else text)
    return ", ".join(parts)
