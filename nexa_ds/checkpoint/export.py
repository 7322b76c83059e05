"""Write a checkpoint as a Hugging Face model, a tensor at a time."""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from transformers import GenerationConfig

from nexa_ds.checkpoint.card import _TUNED_MARK, CARD_MARK, model_card
from nexa_ds.checkpoint.export_check import check_export
from nexa_ds.checkpoint.lineage import _lineage_of
from nexa_ds.checkpoint.stored import EXPERT_NAMES, StoredModel, open_model
from nexa_ds.checkpoint.tensors import write_tensors
from nexa_ds.errors import InputError
from nexa_ds.files import is_vacant, publish, sync, write_json, write_text
from nexa_ds.model.build import stock_config

_EXPORT_FILES = {
    "model.safetensors",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "README.md",
}


def export(run: Path, out: Path, dtype: torch.dtype = torch.float32, notify: Callable[[str], None] = print) -> float:
    """Export a run or checkpoint as a Hugging Face model. Returns the largest difference between their logits.

    `out` appears only once the export has passed that comparison.
    """
    out = out.resolve()
    if not is_vacant(out) and not _is_only_an_export(out):
        raise InputError(f"{out} holds files other than an earlier export. Choose another --out.")
    stored = open_model(run, notify)
    if not stored.manifest:
        raise InputError(f"{run} is already an export. Give the --out of `nexa pretrain`.")
    draft = out.with_name(f".{out.name}.partial")
    draft.mkdir(parents=True, exist_ok=True)
    try:
        _write(stored, draft, dtype)
        difference = check_export(stored, draft, dtype)
        publish(draft, out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return difference


def _is_only_an_export(out: Path) -> bool:
    return (
        out.is_dir()
        and {path.name for path in out.iterdir()} == _EXPORT_FILES
        and any(mark in (out / "README.md").read_text("utf-8") for mark in (CARD_MARK, _TUNED_MARK))
    )


def _write(stored: StoredModel, out: Path, dtype: torch.dtype) -> None:
    tensors = list(_hub_tensors(stored.manifest["shapes"]))
    values = (stored.weights.read(name, shape, start) for _, name, shape, start in tensors)
    write_tensors(out / "model.safetensors", {key: shape for key, _, shape, _ in tensors}, dtype, values)
    sync(out / "model.safetensors")
    end_id = stored.tokenizer.end_id
    config = stock_config(stored.model, end_id)
    config.architectures, config.dtype = ["Qwen3MoeForCausalLM"], dtype
    config.nexa_seq_len, config.nexa_experts = stored.seq_len, stored.manifest["experts"]
    config.nexa_lineage = _lineage_of(stored)
    # Servers look for num_experts, and transformers saves it under another name.
    write_json(out / "config.json", json.loads(config.to_json_string()) | {"num_experts": stored.model.num_experts})
    GenerationConfig(eos_token_id=end_id, pad_token_id=end_id).save_pretrained(out)
    stored.tokenizer.save(out, stored.model.max_position_embeddings)
    write_text(out / "README.md", model_card(stored))


def _hub_tensors(shapes: dict[str, list[int]]) -> Iterator[tuple[str, str, list[int], int]]:
    """Yield (name on the Hub, name in the checkpoint, shape, start) for each exported tensor."""
    for name, shape in shapes.items():
        module, _, matrix = name.rpartition(".")
        if matrix in EXPERT_NAMES:
            for expert in range(shape[0]):
                yield f"{module}.{expert}.{EXPERT_NAMES[matrix]}.weight", name, shape[1:], expert * math.prod(shape[1:])
        else:
            yield name.replace("mlp.router.gate.", "mlp.gate."), name, shape, 0
