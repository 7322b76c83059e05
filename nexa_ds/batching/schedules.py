"""Batch-size and sequence-length warm-up. They are part of the recipe, so they depend on the step alone."""

from nexa_ds.config.nexa_section import Batch, Ramp


def step_sizes(batch: Batch, step: int) -> tuple[int, int]:
    """Return a step's global batch size and maximum sequence length, both in tokens."""
    return _ramped(batch.tokens_warmup, batch.tokens, step), _ramped(batch.seq_len_warmup, batch.seq_len, step)


def _ramped(ramp: Ramp | None, full: int, step: int) -> int:
    return full if ramp is None else ramp.start + (full - ramp.start) * min(step - 1, ramp.steps) // ramp.steps
