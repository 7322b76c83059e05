"""The stored corpus: its manifest, shards and checksums, its chunks, and the sketches of its text."""
