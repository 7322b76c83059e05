"""Write a checkpoint as a Hugging Face model, a tensor at a time."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from nexa_ds.checkpoint.manifest import Manifest
from nexa_ds.checkpoint.tensors import write_tensors
from nexa_ds.checkpoint.trained_text import records_of, write_for_export
from nexa_ds.errors import InputError
from nexa_ds.hf.card import model_card, server_caveats
from nexa_ds.hf.checks import check_export
from nexa_ds.hf.checksums import write_export_sums
from nexa_ds.hf.names import hub_tensors
from nexa_ds.hf.overwrite import check_holds_only_an_export, check_is_own_export, file_stamps, source_record
from nexa_ds.hf.stored import StoredModel, open_model, public_lineage
from nexa_ds.model.build import stock_config
from nexa_ds.model.spec import spec_of
from nexa_ds.storage.files import drafting, publish, sync, write_json, write_text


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
    out = out.resolve()
    with drafting(out) as draft:
        check_holds_only_an_export(out)
        stamps = file_stamps(out)
        stored = open_model(run, notify)
        if not (manifest := stored.manifest):
            raise InputError(f"{run} is already an export or an open model. Give the --out of `nexa pretrain`.")
        try:
            if not overwrite:
                check_is_own_export(out, stored, manifest)
            draft.mkdir()
            _write(stored, manifest, draft, dtype)
            difference = check_export(stored, draft, dtype)
        finally:
            stored.weights.close()
        if file_stamps(out) != stamps:
            raise InputError(
                f"Files in {out} changed during the export, so it is left as it is. Run the command again."
            )
        publish(draft, out)
    for caveat in server_caveats(stored.model):
        notify(f"Warning: {caveat}")
    return difference


def _write(stored: StoredModel, manifest: Manifest, out: Path, dtype: torch.dtype) -> None:
    tensors, tokenizer = list(hub_tensors(stored.model, manifest.shapes)), stored.tokenizer
    values = (stored.weights.read(name, shape, start) for _, name, shape, start in tensors)
    digest = write_tensors(out / "model.safetensors", {key: shape for key, _, shape, _ in tensors}, dtype, values)
    sync(out / "model.safetensors")
    write_json(out / "config.json", _settings(stored, manifest, dtype))
    named = {role: tokenizer.id_of(token) for role, token in tokenizer.named_tokens.items()}
    stops = tokenizer.stop_ids if len(tokenizer.stop_ids) > 1 else tokenizer.end_id
    GenerationConfig(
        bos_token_id=named.get("bos_token"), eos_token_id=stops, pad_token_id=named["pad_token"]
    ).save_pretrained(out)
    tokenizer.save(out, stored.model.max_position_embeddings)
    write_text(out / "README.md", model_card(stored, manifest))
    sync(out / "generation_config.json")
    write_for_export(records_of(stored.path, stored.manifest), out)
    write_export_sums(out, digest, source_record(stored, manifest))


def _settings(stored: StoredModel, manifest: Manifest, dtype: torch.dtype) -> dict[str, Any]:
    """The content of config.json, in the spellings of both transformers 4 and 5, since servers follow either."""
    config, tokenizer = stock_config(stored.model, stored.tokenizer.end_id), stored.tokenizer
    config.architectures, config.dtype = [spec_of(stored.model).classes + "ForCausalLM"], dtype
    if "bos_token" in tokenizer.named_tokens:
        config.bos_token_id = tokenizer.id_of(tokenizer.named_tokens["bos_token"])
    settings = json.loads(config.to_json_string())
    scaling = {key: value for key, value in config.rope_parameters.items() if key != "rope_theta"}
    return settings | {
        "num_experts": stored.model.num_experts,
        "torch_dtype": settings["dtype"],
        "rope_theta": config.rope_parameters["rope_theta"],
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
        "nexa_seq_len": stored.seq_len,
        "nexa_experts": manifest.experts,
        "nexa_lineage": public_lineage(stored),
    }
