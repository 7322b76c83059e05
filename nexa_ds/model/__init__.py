"""The stock `transformers` models, and the attention, loss and routing functions that train them."""
