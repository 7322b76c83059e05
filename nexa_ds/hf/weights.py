"""Read a Hugging Face model's safetensors under checkpoint names, and make experts of a dense model's MLP."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nexa_ds.checkpoint.tensors import Piece, RangeReader, tensor_shapes
from nexa_ds.config.nexa_section import Model
from nexa_ds.errors import InputError
from nexa_ds.hf.hub import weight_files
from nexa_ds.hf.names import MLP_NAMES, hub_tensors, pieces_of
from nexa_ds.keys import blocks
from nexa_ds.model.build import InitialWeights, empty_model, stock_config
from nexa_ds.model.spec import is_expert_matrix, parameter_shapes

_TIED = "the tied head"
_NEVER_READ = [r"rotary_emb\.inv_freq$", r"\.attn\.(masked_)?bias$"]  # buffers that older versions saved
_COMPARED_AT_ONCE = 2**22


class Upcycled(RangeReader):
    """A dense model's weights, read as an MoE's: every expert is a copy of the MLP, and `router` draws the router.

    The chosen experts' weights add up to 1, so the model computes what the dense one does, whichever are chosen.
    """

    def __init__(self, dense: RangeReader, model: Model, router: InitialWeights) -> None:
        self._dense, self._router, self._size = dense, router, model.hidden_size * model.moe_intermediate_size
        self._has_stock_names = model.hf_config is not None  # or else it is an MoE with one expert

    def read_into(self, name: str, start: int, out: torch.Tensor) -> None:
        if name.endswith("router.gate.weight"):
            self._router.read_into(name, start, out)
        elif is_expert_matrix(name):
            if self._has_stock_names:
                module, _, matrix = name.rpartition(".experts.")
                name = f"{module}.{MLP_NAMES[matrix]}.weight"
            for _, within, done, count in blocks(start, len(out), self._size):
                self._dense.read_into(name, within, out[done : done + count])
        else:
            self._dense.read_into(name, start, out)

    @property
    def paths(self) -> set[Path]:
        return self._dense.paths

    def close(self) -> None:
        self._dense.close()


def stock_weights(folder: Path, model: Model, is_multimodal: bool = False) -> RangeReader:
    """Open the weights. Raises unless the files hold exactly the tensors that `model` has."""
    stock, shapes = empty_model(stock_config(model), torch.float32, "meta"), parameter_shapes(model)
    pieces = list(_pieces_in(folder, model, stock, is_multimodal))
    sizes: Counter[str] = Counter()
    for piece in pieces:
        sizes[piece.name] += piece.length
    for name, shape in shapes.items():
        if sizes[name] != math.prod(shape):
            raise InputError(
                f"{folder} has {sizes[name]:,} values of {name}, and config.json implies the shape {shape}. Copy or "
                "download the model again, with its own config.json."
            )
    reader = RangeReader(pieces)
    embedding = next(name for name, param in stock.named_parameters() if param is stock.get_input_embeddings().weight)
    if sizes[_TIED] and not _are_equal(reader, _TIED, embedding, sizes[embedding]):
        raise InputError(
            f"{folder}/config.json sets tie_word_embeddings, but the head differs from the embedding. Set it to false."
        )
    return reader


def _pieces_in(folder: Path, model: Model, stock: Any, is_multimodal: bool) -> Iterator[Piece]:
    """A file may have the Hub's names or the stock class's, and the decoder's may lack their prefix."""
    on_hub, in_class = {tensor.key: tensor for tensor in hub_tensors(model)}, stock.state_dict()
    ignored = [*_NEVER_READ, *(stock._keys_to_ignore_on_load_unexpected or ())]
    for file in weight_files(folder):
        for key, shape in tensor_shapes(file).items():
            own = key.replace("language_model.", "")
            name = own if own in on_hub or own in in_class else f"{stock.base_model_prefix}.{own}"
            if (tensor := on_hub.get(name)) and tensor.shape == shape:
                yield Piece(_TIED if tensor.is_tied else tensor.name, tensor.start, math.prod(shape), file, key)
            elif name in in_class and list(in_class[name].shape) == shape:
                yield from pieces_of(model, name, shape, file, key)
            elif not (is_multimodal and own == key) and not any(re.search(pattern, key) for pattern in ignored):
                raise InputError(
                    f"{file} holds {key} of shape {shape}, which the model in config.json does not have. "
                    "Give a causal language model, with its own config.json."
                )


def _are_equal(reader: RangeReader, first: str, second: str, size: int) -> bool:
    return all(
        torch.equal(reader.read(first, [count], start), reader.read(second, [count], start))
        for _, _, start, count in blocks(0, size, _COMPARED_AT_ONCE)
    )
