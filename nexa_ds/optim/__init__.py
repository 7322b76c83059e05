"""Azure Sky and the other optimizers, learning-rate schedules, and the guard against bad steps."""
