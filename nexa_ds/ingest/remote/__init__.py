"""Inputs at a URL, through fsspec."""
