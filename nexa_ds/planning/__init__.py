"""Estimate memory and communication, and recommend a parallel layout."""
