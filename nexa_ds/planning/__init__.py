"""Estimate a run's length, memory, time and communication, and recommend a parallel layout."""
