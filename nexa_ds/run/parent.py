"""The model that a run begins from: its weights, and whether its name still means them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nexa_ds.arguments import split_step
from nexa_ds.checkpoint.choice import choose
from nexa_ds.checkpoint.lineage import Stage
from nexa_ds.checkpoint.manifest import Manifest, read_manifest
from nexa_ds.checkpoint.store import is_export
from nexa_ds.checkpoint.tensors import RangeReader
from nexa_ds.cluster.precision import has_fast_bf16
from nexa_ds.config import RunConfig
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.corpus.store import Corpus
from nexa_ds.errors import InputError
from nexa_ds.hf.carrier import parent_of
from nexa_ds.hf.settings import unused_settings, upcyclable
from nexa_ds.hf.stored import StoredModel, load_stock_model
from nexa_ds.hf.weights import Upcycled
from nexa_ds.inference.general_text import Writer
from nexa_ds.keys import key64
from nexa_ds.model.build import InitialWeights
from nexa_ds.model.families import family_of, is_tested
from nexa_ds.run.branch import branch_points
from nexa_ds.run.changes import architecture_changes
from nexa_ds.run.corpora import Feedback
from nexa_ds.run.request import Request
from nexa_ds.telemetry.probes import device_bytes

_GENTLE_RATE = 5e-4
_SAMPLED_BYTES = 2**16
_ROOM = 0.8  # of a device's memory
_REMEMBERED_TEXTS, _REMEMBERED_LENGTH = range(10_000, 10_032), 64  # other numbers than those that a router is fitted on


def initial_weights(parent: StoredModel, nexa: Nexa, source: Path) -> tuple[RangeReader, bool, str]:
    """Check that the run's model is the parent, or the parent with copies of its one expert.

    Returns its weights, whether its documents may be packed, and what to tell the user.
    """
    model, was, weights, packed = nexa.model, parent.model, parent.weights, parent.model.packed
    sentences = [f"Starting from the model in {parent.path if parent.manifest else source}."]
    if model.added:
        if was.added and was.added.routed != model.added.routed:
            raise InputError(f"The experts of {source} stay routed or always on. Leave nexa.model.added.routed unset.")
        was, model = (parent_of(own) for own in (was, model))
    if was.num_experts == 1 and (model.num_experts > 1 or (was.hf_config and not model.hf_config)):
        if not model.norm_topk_prob:
            raise InputError("Upcycling needs router weights that add up to 1. Set nexa.model.norm_topk_prob=true.")
        made = {key: getattr(model, key) for key in ("num_experts", "num_experts_per_tok", "norm_topk_prob")}
        weights = Upcycled(weights, was, InitialWeights.of(nexa))
        was = (upcyclable(was) if was.hf_config else was).model_copy(update=made)
        sentences.append(f"Each MLP becomes {model.num_experts} experts of a {family_of(model.architecture).title}.")
    if changes := architecture_changes(was, model):
        raise InputError(f"{source} holds another model ({changes}). Its shape is kept, so leave those keys unset.")
    if not parent.manifest and not (parent.is_nexas and is_tested(model)):
        from nexa_ds.hf.checks import check_source

        packed, verdict = check_source(parent, model, weights)
        sentences += [verdict, *_cautions(parent, nexa)]
    return weights, packed, " ".join(sentences)


def check_layout(config: RunConfig) -> None:
    """Refuse what only works for the families that Nexa has tested."""
    nexa, model = config.nexa, config.nexa.model
    refused = {
        "Sequence parallelism": (nexa.sequence_parallel > 1, "nexa.sequence_parallel=1"),
        "Muon": (nexa.optimizer.uses_muon, "nexa.optimizer.name=adamw"),  # it must know which weights are matrices
        # Ranks would gather weights for different numbers of rows.
        "ZeRO stage 3": (config.zero_optimization.stage == 3 and not model.packed, "zero_optimization.stage=2"),
    }
    for name, (is_used, remedy) in refused.items():
        if is_used and not is_tested(model):
            raise InputError(f"{name} cannot train {model.architecture}, which Nexa has not tested. Set {remedy}.")


def _cautions(parent: StoredModel, nexa: Nexa) -> list[str]:
    cautions = [f"Nexa trains without its {key}." for key in unused_settings(parent.settings)]
    if "text_config" in parent.settings:
        cautions.append("Only its language model is trained and exported.")
    if not is_tested(nexa.model):
        cautions.append(f"Nexa has not tested {nexa.model.architecture}, so it takes the plain path.")
    context = parent.model.max_position_embeddings
    if nexa.batch.seq_len > context and nexa.model.rope_parameters == parent.model.rope_parameters:
        cautions.append(f"Warning: nexa.batch.seq_len is past its context of {context:,}, which grows to match.")
    if nexa.optimizer.lr > _GENTLE_RATE and not nexa.model.added:
        cautions.append(
            f"Warning: a rate of {nexa.optimizer.lr:g} may erase what it knows. Leave it unset for a gentler one."
        )
    return cautions


def loaded_parent(parent: StoredModel, config: RunConfig, device: torch.device) -> Any:
    """The model, without any added experts, on the device. None if it must be spread over several to fit."""
    dense = replace(parent, model=parent_of(parent.model)) if parent.model.added else parent
    is_narrow = config.precision(device.type, has_fast_bf16(device)) != "fp32"
    dtype = torch.bfloat16 if is_narrow else torch.float32
    if dense.parameters * dtype.itemsize > _ROOM * device_bytes(device, 1) and not config.nexa.model.added:
        return None
    return load_stock_model(dense, dtype).to(device)


def text_to_remember(parent: Any, corpus: Corpus, nexa: Nexa, feedback: Feedback) -> list[list[int]]:
    """General text by the loaded `parent`, on which the run measures what it forgets."""
    if parent is None:
        feedback.say("The parent does not fit one device, so the run does not measure what it forgets.")
        return []
    length = max(min(_REMEMBERED_LENGTH, nexa.batch.seq_len), len(corpus.tokenizer.start_ids) + 2)
    digest = nexa.model.added.parent.digest if nexa.model.added else ""
    return Writer(parent, corpus.tokenizer, feedback.progress, digest).documents(_REMEMBERED_TEXTS, length)


def names_the_same(source: Path, recorded: Sequence[str]) -> bool:
    """Whether `source` is the recorded model, or another step of the same run."""
    run = split_step(source)[0]
    return bool({str(run), str(run.resolve())} & {str(split_step(Path(name))[0]) for name in recorded})


def weights_id(model: Path) -> str:
    """A name for the weights of a checkpoint or a model's folder, from its checksums or a sample of its bytes."""
    if not is_export(model):
        return f"{key64(sorted(read_manifest(model).model_dump()['files'].items())):016x}"
    samples = []
    for path in sorted(model.glob("model*.safetensors")):
        with open(path, "rb") as file:
            for part in range(8):
                file.seek(path.stat().st_size * part // 8)
                samples.append(file.read(_SAMPLED_BYTES))
    return f"{key64(samples):016x}"


def moved_notice(request: Request, manifest: Manifest) -> str:
    """For a command that names the parent again, say if that name has come to mean other weights."""
    with suppress(InputError, OSError):  # the run no longer needs its parent
        if request.init_from and (change := _change_of_source(request.init_from, manifest.lineage)):
            return _notice(request.init_from, change, "start")
        if request.branch_from and (origin := manifest.branch_from):
            now = read_manifest(branch_points(request.branch_from)[0]).step
            if origin.asked_step not in (None, now):
                return _notice(request.branch_from, f"from step {origin.asked_step} to step {now}", "branch")
    return ""


def _change_of_source(source: Path, lineage: list[Stage]) -> str:
    starts = [index for index, stage in enumerate(lineage) if stage["kind"] == "init"]
    choice = None if is_export(source) else choose(source)
    if not starts or not (choice or is_export(source)):
        return ""
    then, weights = lineage[starts[-1] - 1].get("last_step"), lineage[starts[-1]].get("parent_weights")
    if choice and then not in (None, now := read_manifest(choice.directory).step):
        return f"from step {then} to step {now}"
    return "to other weights" if weights not in (None, weights_id(choice.directory if choice else source)) else ""


def _notice(parent: object, change: str, verb: str) -> str:
    return (
        f"The parent {parent} has moved since this run began, {change}. This run keeps the earlier weights. "
        f"To {verb} from the present ones, choose another --out."
    )
