"""Load a trained model from a run, a checkpoint or a Hugging Face model, such as an export."""

import contextlib
import html
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from nexa_ds.checkpoint.choice import choose
from nexa_ds.checkpoint.lineage import Stage, lineage_in, outside_run, run_of
from nexa_ds.checkpoint.restore import state_readers
from nexa_ds.checkpoint.store import (
    Damaged,
    find_damage,
    has_diverged,
    is_export,
    lease_checkpoint,
    newest_first,
    read_manifest,
)
from nexa_ds.checkpoint.tensors import EXPORT_SUMS, RangeReader, RankFiles
from nexa_ds.config.nexa_section import Model
from nexa_ds.errors import InputError
from nexa_ds.hf.checksums import export_damage
from nexa_ds.hf.hub import hub_model, hub_settings, is_hub_name, no_safetensors
from nexa_ds.hf.settings import is_dense, model_in, read_settings
from nexa_ds.hf.weights import stock_weights
from nexa_ds.model.build import empty_model, stock_config
from nexa_ds.model.spec import model_sizes
from nexa_ds.storage.files import unmoved
from nexa_ds.tokenizer.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class StoredModel:
    """A trained model on disk. `weights` always uses checkpoint names, and `manifest` is empty for an export."""

    path: Path
    model: Model
    tokenizer: Tokenizer
    weights: RangeReader
    manifest: dict[str, Any]

    @property
    def seq_len(self) -> int:
        """The training sequence length, or the context length if that was not recorded."""
        if self.manifest:
            return self.manifest["config"]["nexa"]["batch"]["seq_len"]
        return self._settings.get("nexa_seq_len", self.model.longest_chunk)

    @property
    def is_nexas(self) -> bool:
        return bool(self.manifest) or "nexa_seq_len" in self._settings

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return read_settings(self.path)

    @property
    def parameters(self) -> int:
        return model_sizes(self.model, self.model.vocab_size or 0).total


def open_model(path: Path, notify: Callable[[str], None] = print) -> StoredModel:
    """Open a Hugging Face name or folder, a checkpoint, or a run's chosen step. It is safe during training."""
    if is_hub_name(path):
        model_in(hub_settings(str(path)))  # an unusable model is refused before it is downloaded
        path = hub_model(str(path), notify)
    if is_export(path):
        return unmoved(path, lambda: _open_folder(path, notify))
    tried: set[Path] = set()
    while choice := choose(path, tried):  # anew for each, since a run in progress prunes one as it saves the next
        tried.add(directory := choice.directory)
        lease, files = lease_checkpoint(directory), RankFiles()
        if problems := find_damage(directory, _files=files):
            if os.path.lexists(directory):  # or the run has pruned it since
                notify(f"{directory} is damaged ({'; '.join(problems)}), and is skipped.")
            continue
        if choice.reason:
            notify(choice.reason)
        if has_diverged(directory):
            notify(f"Warning: {directory} had diverged. `nexa verify` lists a run's healthy checkpoints.")
        manifest = read_manifest(directory)
        weights = state_readers(directory, manifest, files)["weight"]
        weights.lease = lease
        return StoredModel(directory, stored_architecture(directory), load_tokenizer(directory), weights, manifest)
    raise no_model(path)


def _open_folder(folder: Path, notify: Callable[[str], None]) -> StoredModel:
    if problems := export_damage(folder) if (folder / EXPORT_SUMS).exists() else []:
        message = f"{folder} is damaged or has been edited: {'; '.join(problems)}."
        message += f" Export or copy it again, or if you meant the change, delete its {EXPORT_SUMS}."
        if problems[0].startswith("model.safetensors"):
            raise InputError(message)
        notify(f"Warning: {message}")
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} has an adapter (adapter_config.json), which Nexa does not apply. Merge it first.")
    model = model_in(folder)
    weights, tokenizer = stock_weights(folder, model, is_dense(read_settings(folder))), load_tokenizer(folder)
    if tokenizer.size > (model.vocab_size or 0):
        raise InputError(
            f"The tokenizer of {folder} has {tokenizer.size:,} tokens, but its embedding has {model.vocab_size:,}. "
            "After adding tokens, call the model's resize_token_embeddings and save it again."
        )
    stored = StoredModel(folder, model, tokenizer, weights, {})
    _ = stored._settings  # now, since the folder may be replaced
    return stored


def load_stock_model(
    stored: StoredModel, dtype: torch.dtype, per_module: Callable[[Any], None] = lambda module: None
) -> Any:
    """Load the weights into a `transformers` model. `per_module` may quantize each layer before the next is loaded."""
    model = empty_model(stock_config(stored.model, stored.tokenizer.end_id), dtype).requires_grad_(False).eval()

    def fill(name: str, param: torch.Tensor) -> None:
        if name.endswith("gate_up_proj"):
            for half, matrix in zip(param.chunk(2, 1), ("w1", "w3"), strict=True):
                half.copy_(stored.weights.read(name.replace("gate_up_proj", matrix), half.shape))
        else:
            own = name.replace("down_proj", "w2").replace("mlp.gate.", "mlp.router.gate.")
            stored.weights.read_into(own, 0, param.view(-1))

    for name, param in model.named_parameters():
        if ".layers." not in name:
            fill(name, param)
    for index, layer in enumerate(model.model.layers):
        for name, param in layer.named_parameters(f"model.layers.{index}"):
            fill(name, param)
        per_module(layer)
    return model


def no_model(path: Path) -> InputError:
    """Build the error for a path that holds nothing to load."""
    if any(path.glob("pytorch_model*.bin")):
        return no_safetensors(path)
    clash = len(path.parts) == 2 and not path.exists() and path.parent.is_dir()
    return InputError(
        f"{path} holds no usable checkpoint and no exported model. Give the --out of `nexa pretrain` or `nexa export`, "
        "a folder with config.json and model.safetensors, or a Hugging Face name as OWNER/NAME."
        + f" Since {path.parent} is a folder here, this was taken as a path."
        * clash
    )


def stored_architecture(path: Path) -> Model:
    """Read the architecture of a run, checkpoint or export, without loading its weights."""
    if is_export(path):
        return model_in(path)
    for directory in newest_first(path):
        with contextlib.suppress(Damaged):
            return Model.model_validate(read_manifest(directory)["config"]["nexa"]["model"])
    raise no_model(path)


def lineage_of(stored: StoredModel, source: Path | None = None) -> list[Stage]:
    """`source` is how the user named the model, which may be a name on the Hub."""
    if stored.manifest:
        return lineage_in(stored.manifest, run_of(stored.path))
    on_hub = source is not None and is_hub_name(source)
    name = str(source) if on_hub else stored.path.resolve().name
    if not stored.is_nexas:
        return [{"kind": "open", "run": name, "on_hub": on_hub}]
    return stored._settings.get("nexa_lineage") or [outside_run(name)]


def experts_of(stored: StoredModel) -> dict[str, list[int]]:
    """Each domain's experts in a checkpoint or an export. Some exports list them in the model card alone."""
    if stored.manifest:
        return stored.manifest["experts"]
    settings, card = stored._settings, stored.path / "README.md"
    if "nexa_experts" in settings or not stored.is_nexas or not card.is_file():
        return settings.get("nexa_experts", {})
    experts: dict[str, list[int]] = {}
    for expert, names in re.findall(r"(?m)^\| (\d+) \| (.*) \|$", card.read_text("utf-8").partition("## Experts")[2]):
        for name in html.unescape(names.replace("\\|", "|")).split(", ") if names != "general" else ():
            experts.setdefault(name, []).append(int(expert))
    return experts
