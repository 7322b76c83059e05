"""Write a model as one GGUF file, for llama.cpp and Ollama, a tensor at a time."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Format

from nexa_ds.config.nexa_section import Model
from nexa_ds.errors import InputError
from nexa_ds.hf.checksums import recorded_source
from nexa_ds.hf.gguf_vocabulary import write_vocabulary
from nexa_ds.hf.names import module_name
from nexa_ds.hf.overwrite import has_kept_weights, is_same_source, source_record
from nexa_ds.hf.stored import StoredModel, open_model
from nexa_ds.model.build import empty_model, stock_config
from nexa_ds.model.spec import parameter_shapes, spec_of
from nexa_ds.privacy import Redactor
from nexa_ds.storage.files import drafting, publish_file

_FORMATS = {
    "float16": (Format.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (Format.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "float32": (Format.F32, gguf.LlamaFileType.ALL_F32),
    "q8_0": (Format.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_MARK = b"nexa.exported"
_SOURCE = "nexa.source"
_HEADER_BYTES = 4096
# These keep 32 bits in every format, so they show which model a file holds.
_COMPARED = {
    "output_norm.weight": "model.norm.weight",
    "blk.0.ffn_gate_inp.weight": "model.layers.0.mlp.router.gate.weight",
}


class _Tensor(NamedTuple):
    name: str
    shape: list[int]
    read: Callable[[], torch.Tensor]


def export_gguf(
    run: Path, out: Path, dtype: str, allow_inexact: bool, notify: Callable[[str], None], overwrite: bool = False
) -> None:
    """Export a run, a checkpoint or a Hugging Face model. The file `out` appears only once it is whole.

    Without `overwrite`, it replaces only an export of the same run or model.
    """
    if out.exists() and not _is_an_export(out):
        what = "a folder, and a GGUF is one file" if out.is_dir() else "not an earlier export"
        raise InputError(
            f"{out} is {what}. Choose another --out, such as {out / 'model' if out.is_dir() else 'model'}.gguf."
        )
    out = out.resolve()  # a link stays a link
    with drafting(out) as draft:
        stored = open_model(run, notify)
        if not overwrite and out.exists() and out.stat().st_size and not _is_export_of(out, stored):
            raise InputError(
                f"{out} is the export of another model, or cannot be traced to {run}. Pass --overwrite to replace it, "
                "or choose another --out."
            )
        _write_gguf(stored, draft, dtype, allow_inexact, notify)
        publish_file(draft, out)


def _source_of(stored: StoredModel) -> dict[str, Any] | None:
    return source_record(stored, stored.manifest) if stored.manifest else recorded_source(stored.path)


def _is_export_of(file: Path, stored: StoredModel) -> bool:
    with suppress(ValueError, LookupError, TypeError):  # it is damaged
        reader = gguf.GGUFReader(file)
        if (recorded := reader.get_field(_SOURCE)) and (source := _source_of(stored)):
            return is_same_source(json.loads(recorded.contents()), source)
        tensors = {tensor.name: tensor.data for tensor in reader.tensors}
        return has_kept_weights(stored, {name: torch.tensor(tensors[key]) for key, name in _COMPARED.items()})
    return False


def _write_gguf(
    stored: StoredModel, draft: Path, dtype: str, allow_inexact: bool, notify: Callable[[str], None]
) -> None:
    model, (wanted, file_type) = stored.model, _FORMATS[dtype]
    if not model.norm_topk_prob and model.num_experts > 1:
        raise InputError(
            "llama.cpp always normalises the router's weights, and norm_topk_prob is false. Use --format hf."
        )
    writer = gguf.GGUFWriter(None, spec_of(model).gguf)
    writer.add_bool(_MARK.decode(), True)
    writer.add_name(Redactor().name(draft.stem))
    if source := _source_of(stored):
        writer.add_string(_SOURCE, json.dumps(source))
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _write_shape(writer, model)
    notices = [write_vocabulary(writer, stored.tokenizer, model.vocab_size or 0, allow_inexact)]
    if model.longest_chunk < model.max_position_embeddings:
        notices.append(f"llama.cpp ignores sliding_window, so the file's context is {model.longest_chunk:,} tokens.")
    tensors = [(tensor, _format_of(tensor, wanted)) for tensor in _tensors(stored)]
    for tensor, kind in tensors:
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        writer.add_tensor_info(f"{tensor.name}.weight", tensor.shape, np.dtype(np.float32), size, kind)
    with closing(writer):
        writer.write_header_to_file(draft)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, kind in tensors:
            writer.write_tensor_data(_encoded(tensor, kind))
    for notice in filter(None, notices):
        notify(notice)


def _is_an_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
    return not header or (header.startswith(b"GGUF") and _MARK in header)


def _write_shape(writer: gguf.GGUFWriter, model: Model) -> None:
    writer.add_vocab_size(model.vocab_size or 0)
    writer.add_context_length(model.longest_chunk)
    writer.add_embedding_length(model.hidden_size)
    writer.add_block_count(model.num_hidden_layers)
    writer.add_feed_forward_length(model.moe_intermediate_size)
    writer.add_expert_feed_forward_length(model.moe_intermediate_size)
    writer.add_expert_count(model.num_experts)
    writer.add_expert_used_count(model.num_experts_per_tok)
    writer.add_head_count(model.num_attention_heads)
    writer.add_head_count_kv(model.num_key_value_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_layer_norm_rms_eps(model.rms_norm_eps)
    writer.add_rope_dimension_count(model.head_size)
    rope = stock_config(model, 0).rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _tensors(stored: StoredModel) -> Iterator[_Tensor]:
    model = stored.model

    def read(name: str, shape: list[int]) -> torch.Tensor:
        values = stored.weights.read(name, shape)
        if spec_of(model).gguf == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its RoPE turns neighbouring pairs, where that of transformers pairs a head's two halves.
            return values.view(-1, 2, model.head_size // 2, shape[1]).transpose(1, 2).reshape(shape)
        return values

    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == spec_of(model).gguf)
    names = gguf.get_tensor_name_map(kind, model.num_hidden_layers)
    for name, shape in parameter_shapes(model).items():
        yield _Tensor(names[module_name(name)], shape, partial(read, name, shape))
    if model.rope_parameters.rope_type == "llama3":
        if spec_of(model).gguf != "llama":
            raise InputError("llama.cpp has no llama3 RoPE scaling for Qwen3-MoE. Use --format hf.")
        yield _Tensor("rope_freqs", [model.head_size // 2], partial(_slowdowns, model))


def _slowdowns(model: Model) -> torch.Tensor:
    """By how much the scaling slows each of RoPE's frequencies."""
    scaled = empty_model(stock_config(model, 0), torch.float32, "meta").model.rotary_emb.inv_freq
    return model.rope_parameters.rope_theta ** -(torch.arange(0, model.head_size, 2) / model.head_size) / scaled


def _format_of(tensor: _Tensor, wanted: Format) -> Format:
    """Norms and routers keep 32 bits. Q8_0 works on blocks of a row, so a row that they do not fill keeps 16."""
    if len(tensor.shape) == 1 or tensor.name.endswith("ffn_gate_inp"):
        return Format.F32
    return Format.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _encoded(tensor: _Tensor, kind: Format) -> np.ndarray:
    values = tensor.read()
    if not (values.half() if kind == Format.F16 else values).isfinite().all():
        raise InputError(
            f"{tensor.name} holds values that {kind.name} cannot. Nothing was written. Try --dtype bfloat16, or an "
            "earlier checkpoint if the run has diverged."
        )
    return gguf.quantize(values.numpy(), kind)
