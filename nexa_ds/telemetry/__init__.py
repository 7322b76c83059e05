"""Probes, the run's logs, the terminal and the dashboard."""
