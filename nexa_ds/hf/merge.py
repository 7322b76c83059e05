"""`nexa merge`: put the experts that were added to one parent side by side. It needs no data and no training.

An expert and its rows of the router depend on their own domain alone, so merging only lists them.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nexa_ds.checkpoint.lineage import Stage
from nexa_ds.checkpoint.manifest import run_of
from nexa_ds.checkpoint.tensors import RangeReader
from nexa_ds.checkpoint.trained_text import records_of
from nexa_ds.config.nexa_section import Added, Expert, Model, domain_name
from nexa_ds.errors import InputError, did_you_mean
from nexa_ds.hf.card import added_experts_card
from nexa_ds.hf.carrier import carrier_of, parent_of
from nexa_ds.hf.checksums import changed_files, recorded_source
from nexa_ds.hf.export import About, new_export, write_model
from nexa_ds.hf.frozen import Assembled, parent_digest
from nexa_ds.hf.stored import StoredModel, find_parent, open_files, public_lineage, with_origins
from nexa_ds.keys import key64
from nexa_ds.model.spec import stored_shapes
from nexa_ds.storage.files import is_vacant


class _Input(NamedTuple):
    source: Path
    stored: StoredModel
    added: Added


class _Placed(NamedTuple):
    """An expert under its name in the result, with the model that it comes from and its index there."""

    expert: Expert
    home: _Input
    number: int


def merge_models(
    sources: Sequence[tuple[str, Path]],
    out: Path,
    drop: Sequence[str],
    dtype: torch.dtype,
    notify: Callable[[str], None],
    overwrite: bool,
) -> list[str]:
    """Merge runs and exports, each with a new name for its domain or "". Returns the domains of the result."""
    with new_export(out := out.resolve()) as draft, ExitStack() as opened:
        inputs = [_open(source, notify, opened) for _, source in sources]
        for other in inputs[1:]:
            _check_same_parent(inputs[0], other)
        placed = _chosen([name for name, _ in sources], inputs, list(map(domain_name, drop)))
        experts, homes = [one.expert for one in placed], [one.home.stored for one in placed]
        first, width = placed[0].home.stored, max(expert.width for expert in experts)
        model = first.model.with_added(experts=experts).model_copy(update={"moe_intermediate_size": width})
        weights = Assembled(_parent(inputs, notify), [(one.home.stored.weights, one.number) for one in placed])
        source = {"stages": [], "recipe": {"merged": _identity(model, weights), "dtype": str(dtype)}}
        if not (overwrite or is_vacant(out) or (recorded_source(out) == source and not changed_files(out))):
            raise InputError(f"{out} holds another model. Pass --overwrite to replace it, or choose another --out.")
        lineage = [public_lineage(first)[0], Stage(kind="merge", run=", ".join(expert.domain for expert in experts))]
        settings = {"nexa_seq_len": max(home.seq_len for home in homes), "nexa_lineage": lineage}
        settings["nexa_experts"] = (model.added or Added()).by_domain
        trained = [record for home in homes for record in records_of(home.path, home.manifest)]
        about = About(added_experts_card(model, lineage), list(dict.fromkeys(trained)), source)
        write_model(StoredModel(out, model, first.tokenizer, weights, None, settings), about, draft, dtype)
    return [expert.domain for expert in experts]


def _identity(model: Model, weights: RangeReader) -> str:
    """It tells one merge from another, by its description and its last layer's experts."""
    shapes = {
        name: shape for name, shape in stored_shapes(model).items() if f".layers.{model.num_hidden_layers - 1}." in name
    }
    values = (weights.read(name, shape).numpy().tobytes() for name, shape in shapes.items())
    return f"{key64(model.model_dump_json(), *values):016x}"


def _open(source: Path, notify: Callable[[str], None], opened: ExitStack) -> _Input:
    stored = open_files(source, notify)
    opened.enter_context(closing(stored.weights))
    if not (added := with_origins(stored).added):
        raise InputError(
            f"{source} has no added experts. Only models of the recipe add-experts merge, which is the default of "
            "`nexa pretrain --init-from DENSE_MODEL`. They already hold their parent."
        )
    if not added.routed:
        raise InputError(f"The expert of {source} is always on, so it has no router to merge. Leave that model out.")
    return _Input(source, stored, added)


def _check_same_parent(first: _Input, other: _Input) -> None:
    one, two = first.stored.tokenizer, other.stored.tokenizer
    if first.added.parent.digest != other.added.parent.digest:
        parents = (f"{own.added.parent.name} (hash {own.added.parent.digest[:8]})" for own in (first, other))
        difference = "parents: " + " and ".join(parents)
    elif keys := [key for key, value in _computation(first).items() if _computation(other).get(key) != value]:
        difference = f"settings for their parent: {', '.join(keys)}"
    elif (one.fingerprint, one.chat_template.sample()) != (two.fingerprint, two.chat_template.sample()):
        difference = "tokenizers or chat templates"
    else:
        return
    raise InputError(
        f"{first.source} and {other.source} have different {difference}. An expert fits only the model that it was "
        f"trained on, so train the second again, with --init-from {first.source} --data NEW_NAME=PATH."
    )


def _computation(own: _Input) -> dict[str, Any]:
    """What the parent computes, however its config.json spells that, and where the experts begin."""
    return (carrier_of(parent_of(own.stored.model)).hf_config or {}) | {"first_layer": own.added.first_layer}


def _chosen(names: list[str], inputs: list[_Input], drop: list[str]) -> list[_Placed]:
    """The experts of the result, in the order of their names, so that the order of the inputs changes nothing."""
    placed: dict[str, _Placed] = {}
    known = set()
    for name, home in zip(names, inputs, strict=True):
        for number, expert in enumerate(home.added.experts):
            # A name goes before those of several domains.
            own = f"{name}/{expert.domain}" if name and len(home.added.experts) > 1 else name or expert.domain
            known.add(own)
            if own in placed:
                raise InputError(
                    f"{placed[own].home.source} and {home.source} both have a domain named {own}. Rename one by "
                    f"writing NAME={home.source}, or give it only once."
                )
            if own not in drop:
                placed[own] = _Placed(expert.model_copy(update={"domain": own}), home, number)
    for name in drop:
        if name not in known:
            raise InputError(f"--drop {name}: no model has that domain. {did_you_mean(name, known)}")
    if not placed:
        raise InputError(f"--drop leaves no domain. Use the parent, {inputs[0].added.parent.name}, or keep one.")
    return [placed[name] for name in sorted(placed)]


def _parent(inputs: list[_Input], notify: Callable[[str], None]) -> RangeReader:
    """From an export in fp32, or else from a run that can find it, as a colleague's may not, or else in bf16."""
    errors = []
    for source, stored, added in sorted(inputs, key=lambda one: (one.stored.is_rounded, bool(one.stored.manifest))):
        if not stored.manifest:
            if parent_digest(stored.model, stored.weights) != added.parent.digest:
                raise InputError(f"The parent's weights in {source} have changed since Nexa wrote it. Export it again.")
            return stored.weights
        try:
            return find_parent(stored.manifest, run_of(stored.path), notify)[1]
        except InputError as error:
            errors.append(error)
    raise errors[0]
