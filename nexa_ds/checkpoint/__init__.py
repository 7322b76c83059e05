"""Checkpoints that load under any parallel layout: their format, saving, retention and restoring."""
