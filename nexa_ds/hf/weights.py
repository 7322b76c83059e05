"""Read a Hugging Face model's safetensors under checkpoint names, and make experts of a dense model's MLP."""

import math
from collections import Counter
from pathlib import Path

import torch

from nexa_ds.checkpoint.tensors import Piece, RangeReader, tensor_shapes
from nexa_ds.config.nexa_section import Model
from nexa_ds.errors import InputError
from nexa_ds.hf.hub import weight_files
from nexa_ds.hf.names import pieces_of
from nexa_ds.keys import blocks
from nexa_ds.model.build import InitialWeights
from nexa_ds.model.spec import parameter_shapes

_HEAD, _EMBEDDING, _ROUTER = "lm_head.weight", "model.embed_tokens.weight", "router.gate.weight"
_COMPARED_AT_ONCE = 2**22


class Upcycled(RangeReader):
    """A dense model's weights, read as an MoE's: every expert is a copy of the MLP, and `router` draws the router.

    The chosen experts' weights add up to 1, so the model computes what the dense one does, whichever are chosen.
    """

    def __init__(self, dense: RangeReader, model: Model, router: InitialWeights) -> None:
        self._dense, self._router, self._size = dense, router, model.hidden_size * model.moe_intermediate_size

    def read_into(self, name: str, start: int, out: torch.Tensor) -> None:
        if name.endswith(_ROUTER):
            self._router.read_into(name, start, out)
        elif ".experts." in name:
            for _, within, done, count in blocks(start, len(out), self._size):
                self._dense.read_into(name, within, out[done : done + count])
        else:
            self._dense.read_into(name, start, out)

    @property
    def paths(self) -> set[Path]:
        return self._dense.paths

    def close(self) -> None:
        self._dense.close()


def stock_weights(folder: Path, model: Model, is_dense: bool) -> RangeReader:
    """Open the weights. Raises unless the files hold exactly the tensors that `model` has."""
    shapes, pieces = parameter_shapes(model), list[Piece]()
    if is_dense:
        shapes = {name: shape for name, shape in shapes.items() if not name.endswith(_ROUTER)}
    allowed = shapes | {_HEAD: shapes[_EMBEDDING]}
    for file in weight_files(folder):
        for key, shape in tensor_shapes(file).items():
            for piece in () if key.endswith("rotary_emb.inv_freq") else pieces_of(file, key, shape):
                if piece.name not in allowed or shape[-1:] != allowed[piece.name][-1:]:
                    raise InputError(
                        f"{file} holds {key} of shape {shape}, which the model in config.json does not have. "
                        "Give a causal language model, with its own config.json."
                    )
                pieces.append(piece)
    sizes: Counter[str] = Counter()
    for piece in pieces:
        sizes[piece.name] += piece.length
    for name, shape in allowed.items():
        if sizes[name] != math.prod(shape) and (name in shapes or sizes[name]):
            raise InputError(
                f"{folder} has {sizes[name]:,} values of {name}, and config.json implies the shape {shape}. Copy or "
                "download the model again, with its own config.json."
            )
    reader = RangeReader(pieces)
    if model.tie_word_embeddings and sizes[_HEAD] and not _are_equal(reader, _HEAD, _EMBEDDING, sizes[_HEAD]):
        raise InputError(
            f"{folder}/config.json sets tie_word_embeddings, but {_HEAD} differs from the embedding. Set it to false."
        )
    return Upcycled(reader, model, InitialWeights(0, 0.0)) if is_dense else reader


def _are_equal(reader: RangeReader, first: str, second: str, size: int) -> bool:
    return all(
        torch.equal(reader.read(first, [count], start), reader.read(second, [count], start))
        for _, _, start, count in blocks(0, size, _COMPARED_AT_ONCE)
    )
