"""The stock `transformers` Qwen3-MoE, and the attention, loss and routing functions that train it."""
