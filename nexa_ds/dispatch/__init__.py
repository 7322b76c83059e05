"""The dataloader: deterministic data order, domain mixing and prefetching."""
