"""Hardware monitoring, the run's logs, terminal output and the dashboard."""
