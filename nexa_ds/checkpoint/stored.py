"""Load a trained model from a run, a checkpoint or an export."""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nexa_ds.checkpoint.restore import state_readers
from nexa_ds.checkpoint.store import (
    _has_diverged,
    candidates,
    find_damage,
    is_export,
    no_model,
    read_manifest,
    stored_architecture,
)
from nexa_ds.checkpoint.tensors import Piece, RangeReader, tensor_shapes
from nexa_ds.config.nexa_section import Model
from nexa_ds.corpus.tokenizer import Tokenizer, _saved_tokenizer
from nexa_ds.model.build import empty_model, stock_config
from nexa_ds.model.sizes import model_sizes

# DeepSpeed's name for each expert matrix, and that of a Qwen3-MoE on the Hugging Face Hub.
EXPERT_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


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
        return json.loads((self.path / "config.json").read_bytes()).get(
            "nexa_seq_len", self.model.max_position_embeddings
        )

    @property
    def _is_nexas(self) -> bool:
        return bool(self.manifest) or "nexa_seq_len" in json.loads((self.path / "config.json").read_bytes())

    @property
    def parameters(self) -> int:
        return model_sizes(self.model, self.model.vocab_size or 0).total


def open_model(path: Path, notify: Callable[[str], None] = print) -> StoredModel:
    """Open an export, a checkpoint or a run's newest intact checkpoint. Read-only, so safe during training."""
    if is_export(path):
        pieces = [piece for file in sorted(path.glob("model*.safetensors")) for piece in _pieces(file)]
        return StoredModel(path, stored_architecture(path), _saved_tokenizer(path), RangeReader(pieces), {})
    for directory in candidates(path):
        if problems := find_damage(directory):
            notify(f"{directory} is damaged ({'; '.join(problems)}), and is skipped.")
            continue
        if _has_diverged(directory):
            notify(f"Warning: {directory} had diverged. `nexa verify` lists a run's healthy checkpoints.")
        manifest = read_manifest(directory)
        weights = state_readers(directory, manifest)["weight"]
        return StoredModel(directory, stored_architecture(directory), _saved_tokenizer(directory), weights, manifest)
    raise no_model(path)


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


def _pieces(file: Path) -> Iterator[Piece]:
    matrices = {hub: own for own, hub in EXPERT_NAMES.items()}
    for key, shape in tensor_shapes(file).items():
        size = math.prod(shape)
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", key):
            yield Piece(f"{match[1]}.{matrices[match[3]]}", int(match[2]) * size, size, file, key)
        elif key.endswith("gate_up_proj"):  # as transformers holds them in memory
            half = size // shape[0] // 2
            for index in range(2 * shape[0]):
                name = key.replace("gate_up_proj", ("w1", "w3")[index % 2])
                yield Piece(name, index // 2 * half, half, file, key, index * half)
        else:
            yield Piece(key.replace("down_proj", "w2").replace("mlp.gate.", "mlp.router.gate."), 0, size, file, key)
