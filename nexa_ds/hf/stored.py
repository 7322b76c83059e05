"""Load a trained model from a run, a checkpoint or a Hugging Face model, such as an export."""

import html
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from nexa_ds.checkpoint.choice import choose
from nexa_ds.checkpoint.lineage import Stage, outside_run
from nexa_ds.checkpoint.manifest import Manifest, RunRecord, read_manifest, read_run_record, run_of
from nexa_ds.checkpoint.restore import state_readers
from nexa_ds.checkpoint.store import find_damage, has_diverged, is_export, lease_checkpoint
from nexa_ds.checkpoint.tensors import EXPORT_SUMS, RangeReader, RankFiles
from nexa_ds.config.nexa_section import Added, Model
from nexa_ds.errors import InputError
from nexa_ds.hf.carrier import carried, carrier_of, taken_apart
from nexa_ds.hf.checksums import export_damage
from nexa_ds.hf.frozen import Assembled, parent_digest
from nexa_ds.hf.hub import hub_model, hub_settings, is_hub_name, no_model
from nexa_ds.hf.names import pieces_of
from nexa_ds.hf.settings import model_in, read_settings
from nexa_ds.hf.weights import stock_weights
from nexa_ds.model.build import decoder_layers, model_of
from nexa_ds.model.spec import model_sizes
from nexa_ds.privacy import Redactor
from nexa_ds.storage.files import unmoved
from nexa_ds.tokenizer.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class StoredModel:
    """A trained model on disk. `weights` always uses checkpoint names. An export has `settings`, and no `manifest`."""

    path: Path
    model: Model
    tokenizer: Tokenizer
    weights: RangeReader
    manifest: Manifest | None
    settings: dict[str, Any] = field(default_factory=dict)  # its config.json
    parent_folder: Path | None = None  # of a run's frozen parent, unless that came from the Hub

    @property
    def seq_len(self) -> int:
        """The training sequence length, or the context length if that was not recorded."""
        if self.manifest:
            return self.manifest.config.nexa.batch.seq_len
        return self.settings.get("nexa_seq_len", self.model.longest_chunk)

    @property
    def is_nexas(self) -> bool:
        return bool(self.manifest) or "nexa_seq_len" in self.settings

    @property
    def is_rounded(self) -> bool:
        """Whether it is an export in bf16, in which a parent of more bits has lost some."""
        return self.is_nexas and self.settings.get("dtype") == "bfloat16"

    @property
    def parameters(self) -> int:
        return model_sizes(self.model, self.model.vocab_size or 0).total


def open_model(path: Path, notify: Callable[[str], None] = print) -> StoredModel:
    """Open a Hugging Face name or folder, a checkpoint, or a run's chosen step. It is safe during training."""
    stored = open_files(path, notify)
    if not (stored.manifest and stored.model.added):
        return stored
    folder, parent = find_parent(stored.manifest, run_of(stored.path), notify)
    experts = [(stored.weights, index) for index in range(len(stored.model.added.experts))]
    return replace(stored, weights=Assembled(parent, experts), parent_folder=folder)


def find_parent(
    record: RunRecord, run: Path, notify: Callable[[str], None], given: Path | None = None
) -> tuple[Path | None, RangeReader]:
    """Open the frozen parent of a run, from the first place that still has it. Also returns its folder, if not the Hub.

    Those are where the run last found it, where it would be if it had moved with the run, `given`, and the Hub.
    """
    wanted, latest = (record.config.nexa.model.added or Added()).parent, read_run_record(run) or record
    folders = [Path(own.parent_folder) for own in (latest, record) if own.parent_folder]
    if record.parent_folder and record.corpus.run:
        folders.append(run / os.path.relpath(record.parent_folder, record.corpus.run))
    problem = f"is no longer at {folders[0]}" if folders else "is missing"
    places = [given] if given and is_export(given) else []
    for place in (*dict.fromkeys(map(Path.resolve, [*folders, *places])), None):
        if place is None and wanted.revision:
            stored = _open_folder(hub_model(wanted.name, notify, wanted.revision), notify)
        elif place and is_export(place):
            stored = _open_folder(place, notify)
        else:
            continue
        if parent_digest(stored.model, stored.weights) == wanted.digest:
            if stored.is_rounded:
                notify(f"The parent is read from {place}, which holds it in bfloat16.")
            return place, stored.weights
        problem = f"has changed: {stored.path} now holds other weights"
    raise InputError(
        f"{run} holds only its experts, and their parent {wanted.name} {problem}. Put it back, or say where it is, "
        f"or an export that was made with it, by `nexa pretrain --out {run} --init-from FOLDER`."
    )


def as_stock(stored: StoredModel) -> StoredModel:
    """The model as an export holds it, which differs only for added experts."""
    if not stored.model.added:
        return stored
    return replace(stored, model=carrier_of(stored.model), weights=carried(stored.model, stored.weights))


def open_files(path: Path, notify: Callable[[str], None]) -> StoredModel:
    """As `open_model`, but a run of added experts lacks the weights of its frozen parent."""
    if is_hub_name(path):
        model_in(hub_settings(str(path)))  # an unusable model is refused before it is downloaded
        path = hub_model(str(path), notify)
    if is_export(path):
        return unmoved(path, lambda: _open_folder(path, notify))
    tried: set[Path] = set()
    while choice := choose(path, tried):  # anew for each, since a run in progress prunes one as it saves the next
        tried.add(directory := choice.directory)
        lease, files = lease_checkpoint(directory), RankFiles()
        if problems := find_damage(directory, digest=files.digest):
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
        return StoredModel(directory, manifest.config.nexa.model, load_tokenizer(directory), weights, manifest)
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
    model, settings = model_in(folder), read_settings(folder)
    if model.added:
        weights = taken_apart(model, stock_weights(folder, carrier_of(model)))
    else:
        weights = stock_weights(folder, model, "text_config" in settings)
    tokenizer = load_tokenizer(folder)
    if tokenizer.size > (model.vocab_size or 0):
        raise InputError(
            f"The tokenizer of {folder} has {tokenizer.size:,} tokens, but its embedding has {model.vocab_size:,}. "
            "After adding tokens, call the model's resize_token_embeddings and save it again."
        )
    return StoredModel(folder, model, tokenizer, weights, None, settings)


def load_stock_model(
    stored: StoredModel, dtype: torch.dtype, per_module: Callable[[Any], None] = lambda module: None
) -> Any:
    """Load the weights into a `transformers` model. `per_module` may quantize each layer before the next is loaded."""
    model = model_of(stored.model, dtype, end_id=stored.tokenizer.end_id).requires_grad_(False)
    # Reversed, so that a tied head has the embedding's name.
    unfilled = {tensor: name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    for module in [*decoder_layers(model), model]:
        for tensor in module.state_dict(keep_vars=True).values():
            name = unfilled.pop(tensor, None)
            for piece in pieces_of(stored.model, name, list(tensor.shape), stored.path, name) if name else ():
                stored.weights.read_into(piece.name, piece.start, tensor.view(-1)[piece.offset :][: piece.length])
        if module is not model:
            per_module(module)
    return model


def lineage_of(stored: StoredModel, source: Path | None = None) -> list[Stage]:
    """`source` is how the user named the model, which may be a name on the Hub."""
    if stored.manifest:
        return stored.manifest.lineage_so_far
    on_hub = source is not None and is_hub_name(source)
    name = str(source) if on_hub else stored.path.resolve().name
    if not stored.is_nexas:
        return [{"kind": "open", "run": name, "on_hub": on_hub}]
    return stored.settings.get("nexa_lineage") or [outside_run(name)]


def experts_of(stored: StoredModel) -> dict[str, list[int]]:
    """Each domain's experts in a checkpoint or an export. Some exports list them in the model card alone."""
    if stored.manifest:
        return stored.manifest.experts
    settings, card = stored.settings, stored.path / "README.md"
    if "nexa_experts" in settings or not stored.is_nexas or not card.is_file():
        return settings.get("nexa_experts", {})
    experts: dict[str, list[int]] = {}
    for expert, names in re.findall(r"(?m)^\| (\d+) \| (.*) \|$", card.read_text("utf-8").partition("## Experts")[2]):
        for name in html.unescape(names.replace("\\|", "|")).split(", ") if names != "general" else ():
            experts.setdefault(name, []).append(int(expert))
    return experts


def public_lineage(stored: StoredModel) -> list[Stage]:
    """The model's lineage without paths or account names. A name on the Hub is public, and stays."""
    redactor, stages = Redactor([stored.path]), []
    for stage in lineage_of(stored):
        stage = stage.copy()
        if not stage.get("on_hub"):
            stage["run"] = redactor.name(stage["run"])
        if "data" in stage:
            stage["data"] = [redactor.name(name) for name in stage["data"]]
        if "changes" in stage:
            stage["changes"] = redactor.values(stage["changes"])
        stages.append(stage)
    return stages


def with_origins(stored: StoredModel) -> Model:
    """The model, with the experts that its run has trained described, and all of them counted as inherited."""
    if not (added := stored.model.added):
        return stored.model
    origin = ""
    if stored.manifest:
        lineage = public_lineage(stored)
        stages = lineage[max(index for index, stage in enumerate(lineage) if stage["kind"] == "init") :]
        data = ", ".join(dict.fromkeys(name for stage in stages for name in stage["data"]))
        tokens = sum(stage["tokens"] for stage in stages)
        origin = f"step {stored.manifest.step:,} of the run {stages[-1]['run']}, which read {tokens:,} tokens of {data}"
    experts = [
        expert.model_copy(update={"is_trained": False, "origin": "; then ".join(filter(None, [expert.origin, origin]))})
        if expert.is_trained
        else expert
        for expert in added.experts
    ]
    return stored.model.with_added(experts=experts)
