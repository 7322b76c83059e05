"""Checkpoints that load under any parallel layout: save, verify, restore and export."""
