"""A frozen parent's identity, and the weights of a model that is put together from a parent and experts."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import xxhash

from nexa_ds.checkpoint.tensors import RangeReader
from nexa_ds.config.nexa_section import Model
from nexa_ds.keys import blocks
from nexa_ds.model.added import is_added
from nexa_ds.model.spec import parameter_shapes

_HASHED_AT_ONCE = 2**26


def parent_digest(model: Model, weights: RangeReader) -> str:
    """A hash of the parent's weights, rounded to bf16, so that it is the same within any export that carries them."""
    digest = xxhash.xxh3_128()
    for name, shape in parameter_shapes(model).items():
        for _, _, start, count in () if is_added(name) else blocks(0, math.prod(shape), _HASHED_AT_ONCE):
            digest.update(weights.read(name, [count], start).bfloat16().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Assembled(RangeReader):
    """A parent's weights, with each expert's from wherever it lies: as a reader, and its index in that one."""

    def __init__(self, parent: RangeReader, experts: Sequence[tuple[RangeReader, int]]) -> None:
        self._parent, self._experts = parent, experts

    def read_into(self, name: str, start: int, out: torch.Tensor) -> None:
        reader = self._parent
        if is_added(name):
            experts, index, part = name.rsplit(".", 2)
            reader, own = self._experts[int(index)]
            name = f"{experts}.{own}.{part}"
        reader.read_into(name, start, out)

    @property
    def paths(self) -> set[Path]:
        return self._parent.paths

    def close(self) -> None:
        for reader in (self._parent, *(reader for reader, _ in self._experts)):
            reader.close()


class NewExperts(RangeReader):
    """Experts that add nothing yet. Gate and up start as some of the parent's rows, and the down projection at zero.

    `keys` choose each expert's rows, and `routers` holds each one's router, as [layers, 2, hidden].
    """

    def __init__(
        self, parent: RangeReader, model: Model, keys: Sequence[int], routers: Mapping[int, torch.Tensor]
    ) -> None:
        self._parent, self._model, self._keys, self._routers = parent, model, keys, routers

    def read_into(self, name: str, start: int, out: torch.Tensor) -> None:
        mlp, _, index, part = name.rsplit(".", 3)
        shapes, layer = parameter_shapes(self._model), int(mlp.split(".")[-2])
        if part == "down":
            out.zero_()
            return
        if part == "router":
            values = self._routers[int(index)][layer]
        else:
            size = shapes[f"{mlp}.down_proj.weight"][1]
            source = next(one for one in (f"{mlp}.{part}_proj.weight", f"{mlp}.gate_up_proj.weight") if one in shapes)
            matrix = self._parent.read(source, shapes[source]).split(size)[-1 if part == "up" else 0]
            order = np.random.default_rng([self._keys[int(index)], layer]).permutation(size)
            values = matrix[np.resize(order, shapes[name][0])]
        out.copy_(values.flatten()[start : start + len(out)])

    def close(self) -> None:
        self._parent.close()
