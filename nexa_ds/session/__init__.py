"""Wires the parts into a run, for `train.py` to drive."""
