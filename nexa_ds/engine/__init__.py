"""The only code that touches DeepSpeed's engine and its internals."""
