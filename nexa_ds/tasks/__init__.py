"""Scientific tasks: each makes its data and scores a model."""
