"""A run's last lines: why it ended, which step its name now means, and whether that beats its parent."""

from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.choice import choose
from nexa_ds.checkpoint.store import read_manifest
from nexa_ds.telemetry.logs import read_log


def verdict(run: Path, has_parent: bool) -> list[str]:
    """Sentences on the model that the run has saved."""
    choice = choose(run)
    if not choice:
        return []
    sentences = [choice.reason] if choice.reason else []
    rows = {row["step"]: row for row in read_log(run, "evals")}
    step = read_manifest(choice.directory)["step"]
    if has_parent and step and step in rows:
        sentences.append(_against_parent(rows.get(0), rows[step]))
    return sentences


def _against_parent(parent: dict[str, Any] | None, own: dict[str, Any]) -> str:
    if not own["val_loss_by_domain"]:
        return "No text is held out, so it is not known whether the model beats its parent."
    if not parent or parent.get("sample") != own.get("sample"):
        return "The parent was not evaluated on this validation text. `nexa eval RUN PARENT` compares the two."
    before, after = (row["val_loss"] if row["val_loss"] is not None else float("inf") for row in (parent, own))
    figures = f"validation loss {after:.3f} against {before:.3f}"
    if parent.get("bits_per_byte") and own.get("bits_per_byte"):
        figures += f", and {own['bits_per_byte']:.3f} bits per byte against {parent['bits_per_byte']:.3f}"
    if after < before:
        return f"Step {own['step']} beats its parent on held-out text: {figures}."
    return f"Step {own['step']} does not beat its parent on held-out text: {figures}."
