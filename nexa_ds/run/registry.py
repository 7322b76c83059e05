"""The Trainers that are open in this process, so that other calls on the same run do not pass them by."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nexa_ds.arguments import split_step


class OpenTrainer(NamedTuple):
    close: Callable[[], None]
    save_for_reader: Callable[[Path], None]


open_trainers: dict[Path, OpenTrainer] = {}  # by resolved run directory


def bring_up_to_date(run: Path) -> None:
    """Before `run` is read from disk, have its open Trainer save."""
    if trainer := open_trainers.get(split_step(run)[0].resolve()):
        trainer.save_for_reader(run)
