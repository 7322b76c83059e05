"""Optimizers, learning-rate schedules, the guard against bad steps, and tuning."""
