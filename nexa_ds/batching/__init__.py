"""The dynamic batch shaper: split a global batch over ranks and micro-batches, without changing it."""
