"""A model's tensors, with the names, layout and number formats of a GGUF file."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Format

from nexa_ds.errors import InputError
from nexa_ds.hf.gguf_architectures import Architecture
from nexa_ds.hf.names import module_name
from nexa_ds.hf.stored import StoredModel
from nexa_ds.model.families import family_of
from nexa_ds.model.spec import parameter_shapes

# The endings that the `gguf` package lacks, in a spelling that it has. Two names share a matrix's rows between them.
_SPELLINGS = {
    "router.e_score_correction_bias": ["gate.e_score_correction.bias"],
    "block_sparse_moe.router.weight": ["mlp.gate.weight"],
    "block_sparse_moe.experts.gate_up_proj": ["mlp.experts.w1", "mlp.experts.w3"],
    "block_sparse_moe.experts.down_proj": ["mlp.experts.w2"],
    "shared_mlp.input_linear.weight": ["mlp.shared_experts.gate_proj.weight", "mlp.shared_experts.up_proj.weight"],
}


class Tensor(NamedTuple):
    name: str
    shape: list[int]
    read: Callable[[], torch.Tensor]


def weight_tensors(stored: StoredModel, architecture: Architecture) -> Iterator[Tensor]:
    model, shapes = stored.model, parameter_shapes(stored.model)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == family_of(model.architecture).gguf)
    names = gguf.get_tensor_name_map(kind, model.num_hidden_layers)

    def read(name: str, part: int = 0, parts: int = 1) -> torch.Tensor:
        values = stored.weights.read(name, shapes[name])
        if architecture.pairs_neighbours and module_name(name).endswith(("q_proj", "k_proj")):
            return values.unflatten(0, (-1, 2, model.head_size // 2)).transpose(1, 2).reshape(shapes[name])
        if name.endswith("norm.weight"):
            return values + architecture.norm_offset
        return values if parts == 1 else values.chunk(parts, -2)[part].contiguous()

    for name, shape in shapes.items():
        parts = _spellings(name)
        own = shape if len(parts) == 1 else [*shape[:-2], shape[-2] // len(parts), shape[-1]]
        for index, part in enumerate(parts):
            suffix = ".bias" if part.endswith(".bias") else ".weight"
            yield Tensor(names[module_name(part)] + suffix, own, partial(read, name, index, len(parts)))
    if model.tie_word_embeddings and not architecture.ties_head:
        yield Tensor("output.weight", shapes["model.embed_tokens.weight"], partial(read, "model.embed_tokens.weight"))


def _spellings(name: str) -> list[str]:
    for ending, spellings in _SPELLINGS.items():
        if name.endswith(ending):
            return [name.removesuffix(ending) + spelling for spelling in spellings]
    return [name]


def format_of(tensor: Tensor, wanted: Format, is_tied: bool) -> Format:
    """Norms, biases and routers keep 32 bits, and the head at least 8. A row that blocks do not fill keeps 16."""
    if len(tensor.shape) == 1 or "ffn_gate_inp" in tensor.name:
        return Format.F32
    if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Format.F16
    is_head = tensor.name == "output.weight" or (is_tied and tensor.name == "token_embd.weight")
    return Format.Q8_0 if is_head and wanted == Format.Q4_0 else wanted


def encoded(tensor: Tensor, kind: Format) -> np.ndarray:
    values = tensor.read()
    if not (values.half() if kind == Format.F16 else values).isfinite().all():
        raise InputError(
            f"{tensor.name} holds values that {kind.name} cannot. Nothing was written. Try --dtype bfloat16, or an "
            "earlier checkpoint if the run has diverged."
        )
    return gguf.quantize(values.numpy(), kind)
