"""The one map between a checkpoint's names for weights and those of Hugging Face.

A checkpoint has the names of the stock class, except that routers and experts have DeepSpeed's. `transformers` knows
how its own names become those on the Hub.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from nexa_ds.checkpoint.tensors import Piece
from nexa_ds.config.nexa_section import Model
from nexa_ds.model.build import empty_model, stock_config
from nexa_ds.model.families import family_of

MLP_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_MATRICES = {hub: own for own, hub in MLP_NAMES.items()} | {own: own for own in MLP_NAMES}


class HubTensor(NamedTuple):
    """A tensor of a Hugging Face file, which lies in the checkpoint's parameter `name` from element `start`."""

    key: str
    shape: list[int]
    name: str
    start: int = 0
    is_tied: bool = False  # it repeats another


def pieces_of(model: Model, name: str, shape: list[int], file: Path, key: str) -> Iterator[Piece]:
    """Where the stock class's parameter `name` belongs in a checkpoint. `file` holds it as `key`."""
    size = math.prod(shape)
    if not family_of(model.architecture).autoep:
        yield Piece(name, 0, size, file, key)
    elif name.endswith(".experts.gate_up_proj"):
        half = size // shape[0] // 2
        for index in range(2 * shape[0]):
            own = name.replace("gate_up_proj", ("w1", "w3")[index % 2])
            yield Piece(own, index // 2 * half, half, file, key, index * half)
    else:
        own = name.replace(".experts.down_proj", ".experts.w2").replace(".mlp.gate.", ".mlp.router.")
        yield Piece(own.replace(".router.weight", ".router.gate.weight"), 0, size, file, key)


def hub_tensors(model: Model) -> Iterator[HubTensor]:
    """The tensors that `transformers` would save. A tied head is among them, as the embedding."""
    from transformers.core_model_loading import revert_weight_conversion

    stock = empty_model(stock_config(model), torch.float32, "meta")
    first_names = {param: name for name, param in stock.named_parameters()}
    for name, tensor in stock.state_dict(keep_vars=True).items():
        shape, saved = list(tensor.shape), revert_weight_conversion(stock, {name: tensor})
        own = first_names.get(tensor, name)
        pieces = list(pieces_of(model, own, shape, Path(), name))
        if all(map(_expert_matrix, saved)):
            for key, matrix in saved.items():
                yield HubTensor(key, list(matrix.shape), *_place_of_expert(key, matrix.numel(), pieces))
        else:  # a conversion that is more than a new name is left to whoever loads it
            is_renamed = [list(one.shape) for one in saved.values()] == [shape]
            yield HubTensor(next(iter(saved)) if is_renamed else name, shape, pieces[0].name, 0, own != name)


def _expert_matrix(key: str) -> tuple[int, str] | None:
    found = re.search(r"\.experts\.(\d+)\.(\w+)\.weight$", key)
    return (int(found[1]), _MATRICES[found[2]]) if found and found[2] in _MATRICES else None


def _place_of_expert(key: str, size: int, pieces: list[Piece]) -> tuple[str, int]:
    """The stock class holds each expert's gate matrix and then its up matrix, for all experts in one tensor."""
    expert, matrix = _expert_matrix(key) or (0, "")
    index = 2 * expert + (matrix == "w3") if pieces[0].key.endswith("gate_up_proj") else expert
    if len(pieces) > 1:
        return pieces[index].name, pieces[index].start
    return pieces[0].name, 0 if pieces[0].length == size else index * size


def module_name(name: str) -> str:
    """The Hugging Face module of a checkpoint's parameter, with a layer's experts taken as one."""
    module, _, matrix = name.replace(".router.", ".").rpartition(".")
    return f"{module}.{MLP_NAMES[matrix]}" if matrix in MLP_NAMES else module
