"""One run as the dashboard follows it: its logs, state, headline figures and table of domains."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nexa_ds.config.run import flatten
from nexa_ds.files import _read_checked
from nexa_ds.telemetry.health import health
from nexa_ds.telemetry.run_state import _modified, _run_state
from nexa_ds.telemetry.tail import _Evaluations, _Metrics, _Ranks, _Tail
from nexa_ds.telemetry.terminal import duration

_EVENTS = 200


class _Followed:
    """`update` reads what is new. Any file may be missing, or half written."""

    def __init__(self, run: Path, name: str) -> None:
        self.name, self._run = name, run
        self.metrics, self.evals = _Metrics(run / "metrics.jsonl"), _Evaluations(run / "evals.jsonl")
        self.ranks, self.events = _Ranks(run / "ranks.jsonl"), _Tail(run / "events.jsonl")
        self.settings: dict[str, Any] = {}
        self.experts: dict[str, list[int]] = {}
        self.stages: list[dict[str, Any]] = []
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
        if (stamps := tuple(_modified(self._run / name) for name in ("config.json", "run.json"))) != self._read_at:
            self._read_at = stamps
            self._read_settings()

    def summary(self) -> dict[str, Any]:
        if (state := _run_state(self._run, self.events.rows, self.metrics.rows)).name == "stopped":
            self.events.update()  # a job that has only just ended may have said why
            state = _run_state(self._run, self.events.rows, self.metrics.rows)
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
            "headline": self._headline(state.name == "training"),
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
            own = ", ".join(map(str, self.experts.get(name, ())))
            rows.append({"name": name, "loss": loss, "bits": bits, "own": own, "used": ", ".join(used)})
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
        if self.evals.rows and not self.metrics.rows:
            problems.append("metrics.jsonl is missing or empty, so no steps are shown.")
        return problems

    def _read_settings(self) -> None:
        self.settings, self.experts, self.stages = {}, {}, []
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            self.settings = flatten(json.loads((self._run / "config.json").read_bytes()))
        for record in (self._run / "run.json", *sorted(self._run.glob("checkpoints/step-*/manifest.json"))[-1:]):
            with suppress(OSError, KeyError):
                described = _read_checked(record) or {}
                self.experts, self.stages, corpus = (
                    described["experts"],
                    described.get("lineage", []),
                    described["corpus"],
                )
                if self.settings:
                    self.settings["corpus"] = f"{', '.join(corpus.get('names', ()))} ({corpus['fingerprint'][:8]})"
                    self.settings["start"] = self._origin() or "From nothing"
                return

    def _origin(self) -> str:
        for before, stage in reversed(list(zip(self.stages, self.stages[1:], strict=False))):
            if stage["kind"] == "branch":
                return f"A branch of {before['run']} from step {stage['first_step'] - 1:,}"
            if stage["kind"] == "init":
                return f"From the weights of {before['run']}"
        return ""

    def _headline(self, is_training: bool) -> list[tuple[str, str]]:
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
        if self.evals.rows and (latest := self.evals.rows[-1]).get("val_tokens", 1):
            figures.append((f"validation loss, step {latest['step']:,}", _shown(latest.get("val_loss"))))
            figures += [("bits per byte", _shown(latest["bits_per_byte"]))] if "bits_per_byte" in latest else []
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
