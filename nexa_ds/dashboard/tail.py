"""Follow a run's growing logs, so that a poll of the dashboard costs only their new lines."""

import os
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from nexa_ds.telemetry.logs import parsed_line

_RECENT_STEPS, _SAMPLED_STEPS = 20, 400
_COLUMNS = ("step", "loss", "lr", "tokens", "step_seconds", "tokens_per_second", "data_wait_ms", "phase")
_Row = dict[str, Any]


class Tail:
    """The rows of a log. A resume cuts the file back and writes on, and then it is read again from the start."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._start_over()

    def update(self) -> None:
        try:
            with open(self._path, "rb") as file:
                if os.pread(file.fileno(), len(self._last), self._end - len(self._last)) != self._last:
                    self._start_over()
                self._read(file)
        except (FileNotFoundError, NotADirectoryError):
            self._start_over()

    def _start_over(self) -> None:
        self._end, self._last = 0, b""
        self.rows: Any = []
        self.bad_lines = 0

    def _read(self, file: Any) -> None:
        for row in self._whole_lines(file):
            self._add(row)

    def _whole_lines(self, file: Any) -> Iterator[_Row]:
        file.seek(self._end)
        for line in file:
            if not line.endswith(b"\n"):
                return
            self._end, self._last = self._end + len(line), line
            if row := parsed_line(line, self._path.stem):
                yield row
            else:
                self.bad_lines += 1

    def _add(self, row: _Row) -> None:
        self.rows.append(row)


class MetricsTail(Tail):
    """Keeps a few columns of every step, and the latest rows."""

    def _start_over(self) -> None:
        super()._start_over()
        self.rows, self._values = deque(maxlen=_RECENT_STEPS), array("d")

    def _add(self, row: _Row) -> None:
        with suppress(TypeError, OverflowError):
            self._values += array("d", [np.nan if (value := row.get(key)) is None else value for key in _COLUMNS])
            self.rows.append(row)

    def columns(self) -> dict[str, np.ndarray]:
        return dict(zip(_COLUMNS, np.array(self._values).reshape(-1, len(_COLUMNS)).T, strict=True))


class _Score(BaseModel):
    accuracy: float | None
    examples: int
    stderr: float | None = None
    chance: float = 0


class _Evaluation(BaseModel):
    """The fields of a line in evals.jsonl that the dashboard shows."""

    val_loss_by_domain: dict[str, float | None]
    bits_per_byte: float | None = None
    bits_per_byte_by_domain: dict[str, float | None] = {}
    specialisation: float | None
    busiest_expert_load: float | None
    dead_experts: list[Any]
    expert_tokens: dict[str, list[list[int]]]
    benchmarks: dict[str, _Score] = {}


class EvaluationsTail(Tail):
    """Only the latest evaluation keeps its large table of expert use."""

    def _add(self, row: _Row) -> None:
        try:
            _Evaluation.model_validate(row, strict=True)
        except ValidationError:
            self.bad_lines += 1
            return
        if self.rows:
            self.rows[-1].pop("expert_tokens", None)
        self.rows.append(row)


class RanksTail(Tail):
    """The largest log by far. It keeps the latest rows, and a sample at evenly spaced places in the file."""

    def _start_over(self) -> None:
        super()._start_over()
        self.rows, self._stride = deque(maxlen=_RECENT_STEPS), 1
        self._sample: dict[int, _Row | None] = {}  # the line after each multiple of the stride

    @property
    def sample(self) -> list[_Row]:
        """It never has the first step, which compiles and dwarfs the rest."""
        return list({row["step"]: row for _, row in sorted(self._sample.items()) if row}.values()) or list(self.rows)

    def _read(self, file: Any) -> None:
        size = os.fstat(file.fileno()).st_size
        while size > _SAMPLED_STEPS * self._stride:
            self._stride *= 2
        known, self._sample = self._sample, {}
        for place in range(0, size, self._stride):
            self._sample[place] = known.get(place) or parsed_line(_line_after(file, place), "ranks")
        file.seek(0)
        if (recent := size - 2 * _RECENT_STEPS * max(len(file.readline()), len(self._last), 2**13)) > self._end:
            file.seek(recent)
            self._end, self._last = recent + len(file.readline()), b""
        super()._read(file)


def _line_after(file: Any, place: int) -> bytes:
    file.seek(place)
    file.readline()
    return file.readline()
