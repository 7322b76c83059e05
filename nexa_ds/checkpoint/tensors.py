"""Safetensors files, written as a stream and read by range."""

import json
import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from nexa_ds.checkpoint.direct_file import write_direct
from nexa_ds.errors import InputError

_TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}


def write_tensors(
    path: Path, shapes: Mapping[str, Sequence[int]], dtype: torch.dtype, values: Iterable[torch.Tensor]
) -> str:
    """Stream tensors to a safetensors file one at a time, which the library cannot. Returns the file's checksum."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape in shapes.items():
        end = offset + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _TYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    head = np.frombuffer(struct.pack("<Q", len(text)) + text, np.uint8)
    tensors = (tensor.to(dtype).reshape(-1).view(torch.uint8).numpy() for _, tensor in zip(shapes, values, strict=True))
    return write_direct(path, chain([head], tensors))


class Piece(NamedTuple):
    """A range of a parameter: `length` elements from `start`, at `offset` in the file's flattened tensor `key`."""

    name: str
    start: int
    length: int
    path: Path
    key: str
    offset: int = 0


class RangeReader:
    """Reads any range of any parameter, however it was sharded when saved."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._pieces = defaultdict(list)
        for piece in pieces:
            self._pieces[piece.name].append(piece)

    def read_into(self, name: str, start: int, out: torch.Tensor) -> None:
        """Fill the 1-D tensor `out` from the flattened parameter `name`, beginning at element `start`."""
        reached, end = start, start + len(out)
        for piece in sorted(self._pieces[name]):
            last = min(end, piece.start + piece.length)
            if piece.start <= reached < last:
                at = piece.offset + reached - piece.start
                with safe_open(piece.path, "pt") as file:
                    out[reached - start : last - start] = file.get_tensor(piece.key).view(-1)[at : at + last - reached]
                reached = last
        if reached != end:
            raise InputError(f"The stored model lacks {name} from element {reached}. Use a complete one.")

    def read(self, name: str, shape: Sequence[int], start: int = 0) -> torch.Tensor:
        out = torch.empty(math.prod(shape))
        self.read_into(name, start, out)
        return out.view(*shape)


def tensor_shapes(path: Path) -> dict[str, list[int]]:
    """Read the names and shapes of a safetensors file's tensors, without loading them."""
    try:
        with safe_open(path, "numpy") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a complete safetensors file ({error}). Copy or export it again.") from None
