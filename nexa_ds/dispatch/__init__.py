"""The CPU dispatcher: deterministic data order, domain mixing and prefetching."""
