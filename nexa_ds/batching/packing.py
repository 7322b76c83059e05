"""Chunks, end to end, as the tensors of one micro-batch."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from nexa_ds.corpus.chunks import IGNORED, Chunk

NO_DOMAIN = -1
ALIGNMENT = 32  # keeps the number of matmul shapes small


class MicroBatch(NamedTuple):
    """This rank's tokens, each tensor [tokens]. `lengths` lists the chunks of the whole sequence."""

    tokens: torch.Tensor
    labels: torch.Tensor
    positions: torch.Tensor
    domains: torch.Tensor
    lengths: tuple[int, ...]


def pack(chunks: Sequence[Chunk], device: torch.device, part: int = 0, parts: int = 1) -> MicroBatch:
    """A last, unlabelled chunk rounds the length up. Under sequence parallelism a rank keeps one of `parts`."""
    lengths = [len(chunk.tokens) for chunk in chunks]
    unit = ALIGNMENT * parts
    if filler := -sum(lengths) % unit if chunks else unit:
        chunks = [*chunks, Chunk(NO_DOMAIN, np.zeros(filler, int), np.full(filler, IGNORED), np.zeros(filler))]
        lengths.append(filler)
    rows = [
        np.concatenate([chunk.tokens for chunk in chunks]),
        np.concatenate([chunk.labels for chunk in chunks]),
        np.concatenate([np.arange(length) for length in lengths]),
        np.repeat([chunk.domain for chunk in chunks], lengths),
    ]
    own = np.stack([np.split(row, parts)[part] for row in rows], dtype=np.int64)
    tokens, labels, positions, domains = to_device(torch.from_numpy(own), device)
    return MicroBatch(tokens, labels, positions, domains, tuple(lengths))


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """On CUDA, copy from pinned memory on a side stream, beside the work that is already queued."""
    if device.type != "cuda":
        return tensor
    with torch.cuda.stream(_copy_stream(device)):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    torch.cuda.current_stream(device).wait_stream(_copy_stream(device))
    moved.record_stream(torch.cuda.current_stream(device))
    return moved


@cache
def _copy_stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device)
