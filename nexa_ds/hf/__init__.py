"""Hugging Face models and GGUF files: import, download and export."""
