"""The weights that a run with `--init-from` starts with, and what to tell the user about them."""

from pathlib import Path

from nexa_ds.checkpoint.restore import architecture_changes
from nexa_ds.checkpoint.tensors import RangeReader
from nexa_ds.cluster.ranks import Ranks
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.errors import InputError
from nexa_ds.hf.hub import weight_files
from nexa_ds.hf.settings import unused_settings
from nexa_ds.hf.stored import StoredModel
from nexa_ds.hf.weights import Upcycled
from nexa_ds.model.build import InitialWeights
from nexa_ds.model.spec import spec_of

_GENTLE_RATE = 5e-4


def initial_weights(parent: StoredModel, nexa: Nexa, source: Path, team: Ranks) -> tuple[RangeReader, str]:
    """Check that the run's model is the parent, or the parent with copies of its one expert. All ranks call it."""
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
    if not all(team.gather(bool(parent.manifest or weight_files(parent.path)))):
        raise InputError(f"Some nodes cannot see {parent.path}. Put the model, or HF_HOME, on storage that all share.")
    if not parent.is_nexas:
        from nexa_ds.hf.checks import check_source

        sentences += [team.from_first(lambda: check_source(parent, model, weights)), *_cautions(parent, nexa)]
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
