"""Estimates of memory and communication, and the layout that they recommend."""
