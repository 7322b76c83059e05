"""The batch shaper: how a step is cut over ranks and into micro-batches. It never changes what the step holds."""
