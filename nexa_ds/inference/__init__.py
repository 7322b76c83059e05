"""Use a trained model: preloading, generation and evaluation."""
