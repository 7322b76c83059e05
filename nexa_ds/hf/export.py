"""Write a checkpoint as a Hugging Face model, a tensor at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from nexa_ds.checkpoint.tensors import write_tensors
from nexa_ds.checkpoint.trained_text import records_of, write_for_export
from nexa_ds.errors import InputError
from nexa_ds.hf.card import model_card, server_caveats
from nexa_ds.hf.checks import check_export
from nexa_ds.hf.checksums import write_export_sums
from nexa_ds.hf.names import hub_tensors
from nexa_ds.hf.overwrite import check_holds_only_an_export, check_is_own_export, file_stamps, source_record
from nexa_ds.hf.settings import ADDED
from nexa_ds.hf.stored import StoredModel, as_stock, experts_of, open_model, public_lineage, with_origins
from nexa_ds.model.build import empty_model, expert_layers, plain_rope, stock_config
from nexa_ds.storage.files import drafting, publish, sync, write_json, write_text


class About(NamedTuple):
    """What an export says of its model: the card, the records of its training text, and what it was made from."""

    card: str
    trained: list[Path]
    source: dict[str, Any]


def export(
    run: Path,
    out: Path,
    dtype: torch.dtype = torch.float32,
    notify: Callable[[str], None] = print,
    overwrite: bool = False,
) -> float:
    """Export a run or checkpoint as a Hugging Face model. Returns the largest difference between their logits.

    `out` appears only once the export has passed that comparison. Without `overwrite`, it replaces only an unedited
    export of the same run.
    """
    with new_export(out := out.resolve()) as draft, closing((stored := open_model(run, notify)).weights):
        if not (manifest := stored.manifest):
            again = " For another copy of added experts, use `nexa merge`." if stored.model.added else ""
            raise InputError(f"{run} is already an export or an open model. Give the --out of `nexa pretrain`.{again}")
        if not overwrite:
            check_is_own_export(out, stored, manifest)
        about = About(model_card(stored, manifest), records_of(stored.path, manifest), source_record(stored, manifest))
        difference = write_model(stored, about, draft, dtype)
    for caveat in server_caveats(stored.model):
        notify(f"Warning: {caveat}")
    return difference


@contextmanager
def new_export(out: Path) -> Iterator[Path]:
    """Give a draft folder, which takes the place of `out` if all goes well. Only an export is ever replaced."""
    with drafting(out) as draft:
        check_holds_only_an_export(out)
        stamps = file_stamps(out)
        draft.mkdir()
        yield draft
        if file_stamps(out) != stamps:
            raise InputError(
                f"Files in {out} changed during the export, so it is left as it is. Run the command again."
            )
        publish(draft, out)


def write_model(stored: StoredModel, about: About, out: Path, dtype: torch.dtype) -> float:
    """Write all files into `out`, and check them. Returns the largest difference from stock `transformers`' logits."""
    tokenizer, carrier = stored.tokenizer, as_stock(stored)
    stock = empty_model(stock_config(carrier.model), dtype, "meta")
    has_experts = bool(expert_layers(stock))  # SGLang never ties the head of an MoE
    tensors = [tensor for tensor in hub_tensors(carrier.model) if has_experts or not tensor.is_tied]
    values = (carrier.weights.read(tensor.name, tensor.shape, tensor.start) for tensor in tensors)
    shapes, buffers = {tensor.key: tensor.shape for tensor in tensors}, dict(stock.named_buffers())
    digest = write_tensors(out / "model.safetensors", shapes, dtype, values, in_fp32=buffers)
    sync(out / "model.safetensors")
    write_json(out / "config.json", _settings(carrier, type(stock).__name__, dtype) | _nexas_settings(stored))
    named = {role: tokenizer.id_of(token) for role, token in tokenizer.named_tokens.items()}
    stops = tokenizer.stop_ids if len(tokenizer.stop_ids) > 1 else tokenizer.end_id
    GenerationConfig(
        bos_token_id=named.get("bos_token"), eos_token_id=stops, pad_token_id=named["pad_token"]
    ).save_pretrained(out)
    tokenizer.save(out, stored.model.max_position_embeddings)
    write_text(out / "README.md", about.card)
    sync(out / "generation_config.json")
    write_for_export(about.trained, out)
    write_export_sums(out, digest, about.source)
    return check_export(stored, out, dtype)


def _settings(stored: StoredModel, stock_class: str, dtype: torch.dtype) -> dict[str, Any]:
    """The content of config.json, in the spellings of both transformers 4 and 5, since servers follow either."""
    model, tokenizer = stored.model, stored.tokenizer
    config = stock_config(model, tokenizer.end_id)
    config.architectures, config.dtype = [stock_class], dtype
    if model.hf_config is None and "bos_token" in tokenizer.named_tokens:
        config.bos_token_id = tokenizer.id_of(tokenizer.named_tokens["bos_token"])
    settings = (model.hf_config or {"num_experts": model.num_experts}) | json.loads(config.to_json_string())
    if plain_rope(config):
        rope = config.rope_parameters
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        settings |= {
            "rope_theta": rope["rope_theta"],
            "rope_scaling": None if rope["rope_type"] == "default" else scaling,
        }
    return settings | {"torch_dtype": settings["dtype"]}


def _nexas_settings(stored: StoredModel) -> dict[str, Any]:
    own = {"nexa_seq_len": stored.seq_len, "nexa_experts": experts_of(stored), "nexa_lineage": public_lineage(stored)}
    return own | ({ADDED: with_origins(stored).model_dump(mode="json")} if stored.model.added else {})
