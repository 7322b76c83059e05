"""The model that a run begins from: its weights, and whether its name still means them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nexa_ds.arguments import split_step
from nexa_ds.checkpoint.choice import choose
from nexa_ds.checkpoint.lineage import Stage
from nexa_ds.checkpoint.manifest import Manifest, read_manifest
from nexa_ds.checkpoint.store import is_export
from nexa_ds.checkpoint.tensors import RangeReader
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.errors import InputError
from nexa_ds.hf.settings import unused_settings
from nexa_ds.hf.stored import StoredModel
from nexa_ds.hf.weights import Upcycled
from nexa_ds.keys import key64
from nexa_ds.model.build import InitialWeights
from nexa_ds.model.spec import spec_of
from nexa_ds.run.branch import branch_points
from nexa_ds.run.changes import architecture_changes
from nexa_ds.run.request import Request

_GENTLE_RATE = 5e-4
_SAMPLED_BYTES = 2**16


def initial_weights(parent: StoredModel, nexa: Nexa, source: Path) -> tuple[RangeReader, str]:
    """Check that the run's model is the parent, or the parent with copies of its one expert."""
    model, was, weights = nexa.model, parent.model, parent.weights
    sentences = [f"Starting from the model in {parent.path if parent.manifest else source}."]
    if was.num_experts == 1 < model.num_experts:
        if not model.norm_topk_prob:
            raise InputError("Upcycling needs router weights that add up to 1. Set nexa.model.norm_topk_prob=true.")
        made = {key: getattr(model, key) for key in ("num_experts", "num_experts_per_tok", "norm_topk_prob")}
        was, weights = was.model_copy(update=made), Upcycled(weights, was, InitialWeights.of(nexa))
        sentences.append(f"Each MLP becomes {model.num_experts} experts of a {spec_of(model).title}.")
    if changes := architecture_changes(was, model):
        raise InputError(f"{source} holds another model ({changes}). Its shape is kept, so leave those keys unset.")
    if not parent.is_nexas:
        from nexa_ds.hf.checks import check_source

        sentences += [check_source(parent, model, weights), *_cautions(parent, nexa)]
    return weights, " ".join(sentences)


def _cautions(parent: StoredModel, nexa: Nexa) -> list[str]:
    cautions = [f"Nexa trains without its {key}." for key in unused_settings(parent.path)]
    context = parent.model.max_position_embeddings
    if nexa.batch.seq_len > context and nexa.model.rope_parameters == parent.model.rope_parameters:
        cautions.append(f"Warning: nexa.batch.seq_len is past its context of {context:,}, which grows to match.")
    if nexa.optimizer.lr > _GENTLE_RATE:
        cautions.append(
            f"Warning: a rate of {nexa.optimizer.lr:g} may erase what it knows. Leave it unset for a gentler one."
        )
    return cautions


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
