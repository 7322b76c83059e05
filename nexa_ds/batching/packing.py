"""Sequence packing: concatenate chunks into the tensors of one micro-batch."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from nexa_ds.corpus.chunks import IGNORED, Chunk
from nexa_ds.dispatch.stored import StoredChunks, chunk_lengths

NO_DOMAIN = -1
ALIGNMENT = 32  # keeps the number of matmul shapes small


class MicroBatch(NamedTuple):
    """A packed sequence. Tensors are this rank's part, each [tokens]; `lengths` lists all the sequence's chunks."""

    tokens: torch.Tensor
    labels: torch.Tensor
    positions: torch.Tensor
    domains: torch.Tensor
    lengths: tuple[int, ...]


def pack(
    chunks: Sequence[Chunk],
    device: torch.device,
    part: int = 0,
    parts: int = 1,
    round_up: Callable[[int], int] | None = None,
) -> MicroBatch:
    """Pack chunks into one micro-batch on `device`. Under sequence parallelism, keep slice `part` of `parts`.

    Unlabelled padding chunks extend the sequence to `round_up(tokens)`, then to a multiple of ALIGNMENT * parts. None
    is longer than that unit or the longest real chunk, so padding does not raise the cost of attention.
    """
    real = chunk_lengths(chunks)
    count, unit = int(real.sum()), ALIGNMENT * parts
    padded = -(-max(1, count, round_up(count) if round_up else 0) // unit) * unit
    longest = int(real.max(initial=unit))
    filler = [min(longest, padded - start) for start in range(count, padded, longest)]
    lengths = np.array([*real.tolist(), *filler])
    rows = np.empty((4, padded), np.int64)
    tokens, labels, positions, domains = rows
    if isinstance(chunks, StoredChunks):
        chunks.write_to(tokens[:count], labels[:count])
        domains[:count] = chunks.spans.domain.repeat(real)
    elif chunks:
        tokens[:count] = np.concatenate([chunk.tokens for chunk in chunks])
        labels[:count] = np.concatenate([chunk.labels for chunk in chunks])
        domains[:count] = np.repeat([chunk.domain for chunk in chunks], real)
    tokens[count:], labels[count:], domains[count:] = 0, IGNORED, NO_DOMAIN
    np.subtract(np.arange(padded), (lengths.cumsum() - lengths).repeat(lengths), out=positions)
    own = to_device(torch.from_numpy(np.ascontiguousarray(rows.reshape(4, parts, -1)[:, part])), device)
    return MicroBatch(own[0], own[1], own[2], own[3], tuple(lengths.tolist()))


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a host tensor to `device`. On CUDA the copy is pinned and on a side stream, so it overlaps queued work."""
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
