"""Use a trained model: generation, retrieval and evaluation."""
