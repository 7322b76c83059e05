"""Write a model as one GGUF file, for llama.cpp and Ollama, a tensor at a time."""

import json
import math
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Format

from nexa_ds.errors import InputError
from nexa_ds.hf.checksums import recorded_source
from nexa_ds.hf.gguf_architectures import architecture_of
from nexa_ds.hf.gguf_settings import write_context, write_rope, write_shape
from nexa_ds.hf.gguf_tensors import encoded, format_of, weight_tensors
from nexa_ds.hf.gguf_vocabulary import write_vocabulary
from nexa_ds.hf.overwrite import has_kept_weights, is_same_source, source_record
from nexa_ds.hf.stored import StoredModel, as_stock, open_model
from nexa_ds.model.build import stock_config
from nexa_ds.model.families import family_of
from nexa_ds.privacy import Redactor
from nexa_ds.storage.files import drafting, publish_file

_FORMATS = {
    "float16": (Format.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (Format.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "float32": (Format.F32, gguf.LlamaFileType.ALL_F32),
    "q8_0": (Format.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "q4_0": (Format.Q4_0, gguf.LlamaFileType.MOSTLY_Q4_0),
}
_MARK = b"nexa.exported"
_SOURCE = "nexa.source"
_HEADER_BYTES = 4096
# These keep 32 bits in every format, so they show which run a file holds.
_COMPARED = {
    "output_norm.weight": "model.norm.weight",
    "blk.0.ffn_gate_inp.weight": "model.layers.0.mlp.router.gate.weight",
}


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
        stored = as_stock(open_model(run, notify))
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
        held = {tensor.name: tensor for tensor in reader.tensors}
        if stored.manifest:
            return has_kept_weights(stored, {name: torch.tensor(held[key].data) for key, name in _COMPARED.items()})
        return all(
            encoded(tensor, held[tensor.name].tensor_type).tobytes() == held[tensor.name].data.tobytes()
            for tensor in weight_tensors(stored, architecture_of(stored.model, stock_config(stored.model)))
        )
    return False


def _write_gguf(
    stored: StoredModel, draft: Path, dtype: str, allow_inexact: bool, notify: Callable[[str], None]
) -> None:
    model, (wanted, file_type) = stored.model, _FORMATS[dtype]
    config = stock_config(model)
    architecture = architecture_of(model, config)
    writer = gguf.GGUFWriter(None, family_of(model.architecture).gguf)
    writer.add_bool(_MARK.decode(), True)
    if source := _source_of(stored):
        writer.add_string(_SOURCE, json.dumps(source))
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    weights = [*weight_tensors(stored, architecture), *write_rope(writer, model, config, architecture)]
    write_shape(writer, model, config, architecture, weights)
    notices = [
        write_context(writer, model, config, architecture),
        write_vocabulary(writer, stored.tokenizer, config.vocab_size, Redactor().name(draft.stem), allow_inexact),
    ]
    tensors = [(tensor, format_of(tensor, wanted, model.tie_word_embeddings)) for tensor in weights]
    for tensor, kind in tensors:
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
    with closing(writer):
        writer.write_header_to_file(draft)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, kind in tensors:
            writer.write_tensor_data(encoded(tensor, kind))
    for notice in filter(None, notices):
        notify(notice)


def _is_an_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
    return not header or (header.startswith(b"GGUF") and _MARK in header)
