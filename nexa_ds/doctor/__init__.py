"""`nexa doctor`: check the machines of a cluster before a run."""
