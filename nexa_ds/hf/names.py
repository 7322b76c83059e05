"""The one map between a checkpoint's names for weights, which are DeepSpeed's, and those of Hugging Face."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from nexa_ds.checkpoint.tensors import Piece
from nexa_ds.config.nexa_section import Model
from nexa_ds.model.spec import MLP_NAMES, spec_of

_MATRICES = {hub: own for own, hub in MLP_NAMES.items()} | {own: own for own in MLP_NAMES}


def pieces_of(file: Path, key: str, shape: list[int]) -> Iterator[Piece]:
    """Where the values of a Hugging Face tensor belong in a checkpoint's parameters."""
    size, name = math.prod(shape), key.replace(".block_sparse_moe.", ".mlp.")
    match = re.fullmatch(r"(.*\.mlp)(?:\.experts\.(\d+))?\.(\w+)\.weight", name)
    if match and match[3] in _MATRICES:  # an expert's matrix, or a dense MLP's
        yield Piece(f"{match[1]}.experts.{_MATRICES[match[3]]}", int(match[2] or 0) * size, size, file, key)
    elif name.endswith("gate_up_proj"):  # as transformers holds them in memory
        half = size // shape[0] // 2
        for index in range(2 * shape[0]):
            own = name.replace("gate_up_proj", ("w1", "w3")[index % 2])
            yield Piece(own, index // 2 * half, half, file, key, index * half)
    else:
        yield Piece(name.replace("down_proj", "w2").replace("mlp.gate.", "mlp.router.gate."), 0, size, file, key)


def hub_tensors(model: Model, shapes: dict[str, list[int]]) -> Iterator[tuple[str, str, list[int], int]]:
    """Yield (name on the Hub, name in the checkpoint, shape, start) for each exported tensor."""
    architecture = spec_of(model)
    for name, shape in shapes.items():
        key = name.replace(".router.", ".").replace(".mlp.", f".{architecture.block}.")
        module, _, matrix = key.rpartition(".")
        if matrix in architecture.experts:
            for expert in range(shape[0]):
                key = f"{module}.{expert}.{architecture.experts[matrix]}.weight"
                yield key, name, shape[1:], expert * math.prod(shape[1:])
        else:
            yield key, name, shape, 0
    if model.tie_word_embeddings:  # SGLang never ties the head of an MoE
        yield "lm_head.weight", "model.embed_tokens.weight", shapes["model.embed_tokens.weight"], 0


def module_name(name: str) -> str:
    """The Hugging Face module of a checkpoint's parameter, with a layer's experts taken as one."""
    module, _, matrix = name.replace(".router.", ".").rpartition(".")
    return f"{module}.{MLP_NAMES[matrix]}" if matrix in MLP_NAMES else module
