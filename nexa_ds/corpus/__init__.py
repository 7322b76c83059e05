"""Preprocessing: readers, the tokenizer, chunk boundaries, shards and the built-in corpus."""
