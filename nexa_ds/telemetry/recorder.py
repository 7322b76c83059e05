"""Log a run's steps, evaluations and events."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from nexa_ds.errors import NexaError
from nexa_ds.telemetry import logs
from nexa_ds.terminal import ProgressBar, duration

# Logged, but not printed as events.
_UNPRINTED = ("checkpoint", "shape", "balance", "io", "diverged", "evaluation", "failed", "close")
_MONITORED = (
    "loss",
    "grad_norm",
    "lr",
    "tokens_per_second",
    "mfu",
    "data_wait_ms",
)
_EVERY_STEP_UP_TO_RANKS = 16


class Report(NamedTuple):
    """What each rank tells all the others after a step."""

    stop: float
    save_overdue: float
    save_failed: float
    data_wait_seconds: float
    compute_seconds: float
    communication_seconds: float
    optimizer_seconds: float
    step_seconds: float
    cpu_load: float
    io_wait: float
    host_memory: float
    gpu_load: float
    gpu_memory: float
    gpu_watts: float
    spare_bytes: float


class Recorder:
    """Writes to a run's log files, its monitors and the terminal. It is `active` on rank 0 alone."""

    def __init__(self, run: Path, steps: int, active: bool) -> None:
        self._run, self.steps, self._active = run, steps, active
        self._bar = ProgressBar()
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)
        self.monitor: Callable[[int, dict[str, float]], None] = lambda step, values: None
        self.step = 0

    def say(self, message: str) -> None:
        """Print a message without logging it."""
        if self._active:
            self._bar.print(message)

    def event(self, kind: str, message: str, step: int | None = None, **facts: Any) -> None:
        """Add a line to events.jsonl, and print it unless its kind is routine."""
        if self._active:
            if kind not in _UNPRINTED:
                self._bar.print(message)
            with contextlib.suppress(NexaError):  # a full disk is reported by the next step or save
                logs.log_event(self._run, self.step if step is None else step, kind, message, **facts)

    def record_step(self, metrics: dict[str, Any], reports: Sequence[Report], share_tokens: Sequence[int]) -> None:
        """Log a step's metrics and each rank's report, and advance the progress bar."""
        self.step = step = metrics["step"]
        if not self._active:
            return
        self._recent.append((metrics["tokens"], metrics["step_seconds"]))
        tokens, seconds = map(mean, zip(*self._recent, strict=True))
        metrics = metrics | {"seconds_left": round((self.steps - step) * seconds, 1)}
        logs.append(self._run, "metrics", metrics)
        if len(reports) <= _EVERY_STEP_UP_TO_RANKS or step % 10 == 1:
            columns = {name: [round(getattr(report, name), 5) for report in reports] for name in Report._fields[3:]}
            logs.append(self._run, "ranks", {"step": step, "tokens": list(share_tokens), **columns})
        self.monitor(
            step, {f"train/{name}": metrics[name] for name in metrics if name in _MONITORED or name.endswith("_loss")}
        )
        text = (
            f"step {step}/{self.steps}  loss {metrics['loss']:.3f}  {tokens / seconds:,.0f} tok/s  "
            f"MFU {metrics['mfu']:.0%}  {duration(metrics['seconds_left'])} left"
        )
        self._bar.update(step, self.steps, text)

    def record_evaluation(self, step: int, evaluation: dict[str, Any]) -> None:
        """Log an evaluation, and print its loss."""
        if not self._active:
            return
        logs.append(self._run, "evals", {"step": step, **evaluation})
        if evaluation["val_loss"] is not None:
            by_domain = evaluation["val_loss_by_domain"]
            overall = {
                "validation/loss": evaluation["val_loss"],
                "validation/specialisation": evaluation["specialisation"],
            }
            self.monitor(step, overall | {f"validation_loss/{name}": loss for name, loss in by_domain.items()})
            line = f"step {step}: validation loss {evaluation['val_loss']:.3f}"
            if bits := evaluation.get("bits_per_byte"):
                self.monitor(step, {"validation/bits_per_byte": bits})
                line += f", {bits:.3f} bits per byte"
            self._bar.print(line)
        if "recall" in evaluation:
            self.monitor(step, {"questions/recall": evaluation["recall"]})
            self._bar.print(f"step {step}: recall {evaluation['recall']:.1%} on held-out questions")
        for name, score in evaluation.get("benchmarks", {}).items():
            self.monitor(step, {f"benchmarks/{name}": score["accuracy"]})
            self._bar.print(f"step {step}: {name} {score['accuracy']:.1%} of {score['examples']:,} questions")
        for name, value in evaluation.get("custom", {}).items():
            self.monitor(step, {f"custom/{name}": value})
            self._bar.print(f"step {step}: {name} {value:.4g}")

    def close(self) -> None:
        self._bar.close()
