"""Start a run and build its parts, for `trainer.py` to drive."""
