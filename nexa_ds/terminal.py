"""What a person sees in the terminal: notices, tables and a progress bar, or plain lines in a log file."""

import contextlib
import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

_LINE_SECONDS = 10.0
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class PipeSafeConsole(Console):
    def on_broken_pipe(self) -> None:
        """After an interrupt over pdsh nobody reads, and the save must still finish."""
        self.quiet = True


def quiet_libraries() -> None:
    """Hide the logs and warnings of DeepSpeed, PyTorch and transformers, unless NEXA_VERBOSE is set."""
    if not os.environ.get("NEXA_VERBOSE"):
        for name, value in (
            ("TRANSFORMERS_VERBOSITY", "error"),
            ("TORCH_CPP_LOG_LEVEL", "ERROR"),
            ("HF_HUB_DISABLE_PROGRESS_BARS", "1"),
        ):
            os.environ.setdefault(name, value)
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def show_line(text: str, end: str = "\n") -> None:
    """Print a model's text: exactly into a pipe, and with control characters spelled out in a terminal."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def say(message: str) -> None:
    """Print a notice to standard error, so that results on standard output can be piped."""
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns."""
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else printable(str(cell))) for cell in row))
    PipeSafeConsole(width=None if sys.stdout.isatty() else 200).print(table)


def duration(seconds: float) -> str:
    """Format seconds as H:MM:SS."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


class ProgressBar:
    """A live bar in a terminal, and elsewhere a plain line every ten seconds."""

    def __init__(self) -> None:
        self._console = PipeSafeConsole(markup=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(16),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("")
        self._printed_at = -_LINE_SECONDS

    def print(self, message: str) -> None:
        with contextlib.suppress(OSError):
            self._console.print(printable(message))

    def update(self, done: float, total: float, text: str) -> None:
        if self._console.is_terminal:
            self._bar.update(self._task, completed=done, total=total, description=text)
            if not self._bar.live.is_started:
                self._bar.start()
        elif done >= total or time.monotonic() - self._printed_at >= _LINE_SECONDS:
            filled = int(16 * done / max(total, 1))
            self.print(f"[{'#' * filled:-<16}] {text}")
            self._printed_at = time.monotonic()

    def close(self) -> None:
        if self._bar.live.is_started:
            with contextlib.suppress(OSError):
                self._bar.stop()
