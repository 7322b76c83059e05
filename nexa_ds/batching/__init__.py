"""Split a global batch over data-parallel ranks and micro-batches, without changing what is in it."""
