"""Ranks from any launcher, signals, hangs and restarts."""
