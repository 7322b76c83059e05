"""Hardware monitoring, a run's logs and its progress line."""
