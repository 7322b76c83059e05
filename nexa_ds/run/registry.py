"""The Trainers that are open in this process, so that other calls on the same run do not pass them by."""

from pathlib import Path
from typing import TYPE_CHECKING

from nexa_ds.arguments import split_step
from nexa_ds.terminal import say

if TYPE_CHECKING:
    from nexa_ds.trainer import Trainer

open_trainers: dict[Path, "Trainer"] = {}  # by resolved run directory


def bring_up_to_date(run: Path) -> None:
    """Before `run` is read from disk, have its open Trainer save. If it cannot, say which step will be read."""
    trainer = open_trainers.get(split_step(run)[0].resolve())
    if not trainer or not (parts := trainer._run):
        return
    if parts.opened.world.team.size == 1 and not trainer.in_call:  # other ranks may not be making this call
        trainer.save()
        return
    parts.saver.finish()
    if parts.saver.saved_step < parts.state.step:
        say(
            f"nexa: Warning: {run} is at step {parts.state.step}, but this reads its checkpoint of step "
            f"{parts.saver.saved_step}. Call trainer.save() first, on every rank and between steps."
        )
