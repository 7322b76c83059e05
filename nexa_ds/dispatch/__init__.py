"""The CPU dispatcher: which chunks make each step, and reading them ahead of time."""
