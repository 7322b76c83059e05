"""A request's config: the run's saved settings, its parent's, or a named recipe that takes the parent's shape."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nexa_ds.checkpoint.choice import choose
from nexa_ds.checkpoint.lineage import Stage
from nexa_ds.checkpoint.manifest import Manifest, RunRecord
from nexa_ds.checkpoint.store import accepted_record, candidates, is_export, newest_manifest
from nexa_ds.config import RunConfig, load_config, parse_config
from nexa_ds.config.loading import check_same_version, override_key, own_keys, recipe_version_in, written_settings
from nexa_ds.config.nexa_section import OWN_ARCHITECTURES, Expert, Model
from nexa_ds.errors import InputError, require
from nexa_ds.hf.carrier import carrier_of, parent_of
from nexa_ds.hf.hub import hub_settings, is_hub_name, no_model
from nexa_ds.hf.settings import has_stock_settings, model_in, read_settings, upcyclable
from nexa_ds.ingest.inputs.listing import studies_among
from nexa_ds.model.families import family_of, is_tested
from nexa_ds.planning.length import CONTEXT, FITTED_KEYS, RATE, SEQ_LEN, TOKENS
from nexa_ds.run.branch import branch_points
from nexa_ds.run.request import Request

_FULL_RECIPE, _ADDED_RECIPE, _STUDY_RECIPE = "upcycle", "add-experts", "study"
_EXPERTS, _EXPERTS_USED = 4, 2  # made of a dense model, unless the user says otherwise
_COUNT, _KIND = "nexa.model.num_experts", "nexa.model.architecture"
_ROUTED = "nexa.model.added.routed"
_MEASURED_WIDTH = 576  # of the parent on which the rates of added experts are tuned
_ADDED_SHARE, _WIDEST_ADDED = 8, 256  # an added expert is an eighth of its parent's MLP, up to this width
_BLIND_SHARE = 7  # in the first seventh of the layers, a router sees little but the token, and cannot tell a domain
_UNSET = 2**31 - 1
# Adam moves every weight by about the rate, so what a layer's output moves by grows with the width.
_RATE_TIMES_WIDTH, _HIGHEST_OPEN_RATE = 0.06, 1e-4
_SET_WHOLE = ("nexa.data.mixture", "nexa.data.repeat", "nexa.routing.experts")  # such a table replaces the saved one


def config_of(request: Request, ranks: int = 1) -> RunConfig:
    """Load the config for a job of `ranks`. A run that has begun keeps its model, and its version of the recipe."""
    own = candidates(request.out)
    points = own or (branch_points(request.branch_from) if request.branch_from else [])
    manifest = next(filter(None, map(newest_manifest, points)), None)
    saved = accepted_record(request.out) if own or request.is_repeat else manifest
    if request.config is None and saved:
        config = _inherited(saved, request.overrides, ranks, is_new_branch=saved is manifest and not own)
    else:
        if manifest and (request.init_from or manifest.init_from):  # its source may be gone, or have changed
            source: InitSource | None = InitSource.continuing(manifest)
        else:
            source = InitSource.at(request.init_from) if request.init_from else None
        begun = manifest.config.nexa.recipe_version if manifest else recipe_version_in(request.out / "config.json")
        name = recipe_for(request.config, request.data, source, request.overrides)
        config = new_config(name, request.overrides, source, begun, manifest.fitted if manifest else None)
    for monitor in ("tensorboard", "wandb"):
        if getattr(config, monitor).enabled:
            require(monitor, monitor)
    return config


def _inherited(record: RunRecord, overrides: Sequence[str], ranks: int, is_new_branch: bool) -> RunConfig:
    """Apply overrides to saved settings. A time limit belongs to one job, and parallelism shrinks to fit `ranks`."""
    saved, keys = record.config, set(map(override_key, overrides))
    for_this_job = {key: math.gcd(size, ranks) for key, size in _parallelism(record).items()}
    for_this_job["nexa.time_limit_minutes"] = 0
    settings = saved.updated(for_this_job | {key: {} for key in _SET_WHOLE if key in keys}).model_dump(mode="json")
    config = parse_config(settings, overrides, "The saved settings")
    check_same_version(settings, {"nexa": {"recipe_version": config.nexa.recipe_version}})
    sets_mixture = any(key.startswith("nexa.data.mixture") for key in keys) and "nexa.data.phases" not in keys
    if sets_mixture and (is_new_branch or config.nexa.data.mixture != saved.nexa.data.mixture):
        return config.updated({"nexa.data.phases": []})  # or an inherited phase would override what was just asked for
    return config


def _parallelism(record: RunRecord) -> dict[str, int]:
    config = record.config
    return {
        "expert_parallel.autoep_size": config.expert_parallel.autoep_size,
        "nexa.sequence_parallel": config.nexa.sequence_parallel,
    } | record.parallelism


def lasting_parallelism(request: Request) -> dict[str, int]:
    """The run's saved parallelism, where this request leaves it alone. It holds again once the ranks allow."""
    if request.config or not (saved := accepted_record(request.out)):
        return {}
    keys = set(map(override_key, request.overrides))
    return {key: size for key, size in _parallelism(saved).items() if key not in keys}


class InitSource(NamedTuple):
    """A model to start from, as far as its settings describe it."""

    model: Model
    is_new_to_nexa: bool = False
    is_open: bool = False  # it, or the first of its lineage, was not trained by Nexa
    router_rate: float = 1.0  # for a router that is already trained; a new one has the recipe's
    is_continued: bool = False
    seq_len: int | None = None  # that Nexa trained it at

    @classmethod
    def continuing(cls, manifest: Manifest) -> "InitSource":
        """The model of a run that goes on, or branches."""
        return cls._in(manifest)._replace(router_rate=manifest.config.nexa.optimizer.rates.router, is_continued=True)

    @classmethod
    def _in(cls, manifest: Manifest) -> "InitSource":
        nexa = manifest.config.nexa
        return cls(nexa.model, False, _began_open(manifest.lineage), seq_len=nexa.batch.seq_len)

    @classmethod
    def at(cls, source: Path) -> "InitSource":
        if not (is_hub_name(source) or is_export(source) or has_stock_settings(source)):
            choice = choose(source)
            if not (manifest := (choice and newest_manifest(choice.directory)) or newest_manifest(source)):
                raise no_model(source)
            return cls._in(manifest)
        folder = hub_settings(str(source)) if is_hub_name(source) else source
        settings = read_settings(folder)
        is_open = "nexa_seq_len" not in settings or _began_open(settings.get("nexa_lineage"))
        return cls(model_in(folder), "nexa_seq_len" not in settings, is_open, seq_len=settings.get("nexa_seq_len"))

    def gentle_settings(self, name: str | None, overrides: Sequence[str], version: int) -> dict[str, Any]:
        """A rate that keeps what the model knows, and a sequence length that it can read."""
        written = written_settings(_recipe_name(name, self, overrides), overrides, version)
        sizes = {key: value for key, value in written.items() if type(value) is int and value > 1}
        rate = min(_RATE_TIMES_WIDTH / self.model.hidden_size, _HIGHEST_OPEN_RATE if self.is_open else 1)
        if _ROUTED in written and type(written.get(RATE)) is float:  # an expert starts from nothing
            rate = written[RATE] * min(1, _MEASURED_WIDTH / self.model.hidden_size)
        seq_len = self.seq_len if self.seq_len and not name and not self.is_open else sizes.get(SEQ_LEN, 256)
        limits = (sizes.get(key, seq_len) for key in (TOKENS, "nexa.batch.micro_tokens", CONTEXT))
        return {RATE: float(f"{rate:.2g}"), SEQ_LEN: min(seq_len, self.model.longest_chunk, *limits)}

    def config(self, name: str, overrides: Sequence[str], version: int) -> RunConfig:
        """Load a config, with this model in place of the shipped config's own."""

        def load(**changes: int) -> RunConfig:
            model = (
                base.model_dump(exclude=set() if base.added else {"added"})
                | changes
                | {"max_position_embeddings": _UNSET}
            )
            return load_config(name, overrides, {"nexa": {"model": model, "optimizer": optimizer}}, version)

        may_upcycle = self.model.num_experts == 1 and not self.is_continued
        optimizer = {} if may_upcycle else {"rates": {"router": self.router_rate}}
        base, experts = self.model, self.model.num_experts
        written = written_settings(name, overrides, version)
        if not self.is_continued and (base.added or _ROUTED in written):
            base, may_upcycle, optimizer = self._frozen(written), False, {}
        elif may_upcycle and base.hf_config:
            base, experts = self._dense_or_upcycled(own_keys(name, overrides), written)
        config = load(num_experts=experts)
        if may_upcycle and config.nexa.model.num_experts >= _EXPERTS_USED:
            config = load(num_experts=experts, num_experts_per_tok=_EXPERTS_USED)
        if config.nexa.model.max_position_embeddings == _UNSET:
            context = max(self.model.max_position_embeddings, config.nexa.batch.seq_len)
            config = config.updated({CONTEXT: context})
        if added := config.nexa.model.added:
            if base.added and added.first_layer != base.added.first_layer:
                raise InputError("nexa.model.added.first_layer follows the parent. Leave it unset.")
            carrier_of(config.nexa.model)  # so that no run begins that could not be exported
        return config

    def _frozen(self, written: Mapping[str, Any]) -> Model:
        """The model with room for added experts. Until the corpus is known, it counts as one domain."""
        model = self.model
        if _ROUTED not in written:
            raise InputError(
                f"This model's parent is frozen, so it trains only by {_ADDED_RECIPE}. Leave out --config."
            )
        if not _takes_added_experts(model) or written.get(_COUNT, 1) != 1:
            raise InputError(
                f"The recipe {_ADDED_RECIPE} gives each domain one expert, beside a dense open model of a family that "
                f"Nexa has tested. For any other, or to set {_COUNT}, pass --config {_FULL_RECIPE}."
            )
        share = min(parent_of(model).moe_intermediate_size // _ADDED_SHARE, _WIDEST_ADDED)
        width = written.get("nexa.model.moe_intermediate_size", share // 32 * 32 or 8)
        model = model.model_copy(update={"moe_intermediate_size": width})
        if model.added:
            return model
        first = model.num_hidden_layers // _BLIND_SHARE if written[_ROUTED] else 0
        return model.with_added(first_layer=first, experts=[Expert.model_construct(domain="", width=width)])

    def _dense_or_upcycled(self, own: set[str], written: Mapping[str, Any]) -> tuple[Model, int]:
        """The model that a dense one trains as, and its experts. Unasked, it is upcycled only if that can be done."""
        if _COUNT in own:
            is_moe = written[_COUNT] != 1 or (_KIND in own and written[_KIND] in OWN_ARCHITECTURES)
            return upcyclable(self.model) if is_moe else self.model, 1
        if self.is_new_to_nexa:
            with suppress(InputError):
                return upcyclable(self.model), _EXPERTS
        return self.model, 1


def new_config(
    name: str | None,
    overrides: Sequence[str],
    source: InitSource | None,
    version: int | None = None,
    fitted: Mapping[str, Any] | None = None,
) -> RunConfig:
    """The config of a run from `source`, or from nothing. `version` is that of the shipped recipe, if it is fixed.

    From trained weights it is v1 by default: v2's rates suit its own starting sizes, and would erase what those know.
    A run that has begun passes what was `fitted` to it then, which holds wherever the user says nothing.
    """
    if fitted is None:
        fitted = source.gentle_settings(name, overrides, version or 1) if source else {}
    left = [key for key in keys_to_fit(name, overrides, source) if key in fitted and key != CONTEXT]
    overrides = [*(f"{key}={json.dumps(fitted[key])}" for key in left), *overrides]
    if source:
        return source.config(_recipe_name(name, source, overrides), overrides, version or 1)
    if name in (_FULL_RECIPE, _ADDED_RECIPE, _STUDY_RECIPE):
        raise InputError(f"The config {name} has no model of its own. Pass --init-from MODEL.")
    return load_config(_recipe_name(name, None, overrides), overrides, recipe_version=version)


def keys_to_fit(name: str | None, overrides: Sequence[str], source: InitSource | None) -> list[str]:
    """Those of the keys that follow the corpus and the parent which the user has left to the recipe."""
    own = own_keys(_recipe_name(name, source, overrides), overrides)
    return [key for key in FITTED_KEYS if key not in own]


def recipe_for(
    name: str | None, data: Sequence[str], source: InitSource | None, overrides: Sequence[str]
) -> str | None:
    """The config that the user has named or, for added experts on a study, the recipe that teaches facts."""
    if name is None and _recipe_name(None, source, overrides) == _ADDED_RECIPE and studies_among(data):
        return _STUDY_RECIPE
    return name


def _recipe_name(name: str | None, source: InitSource | None, overrides: Sequence[str]) -> str:
    """An open model gains experts where it can. To set their number is to ask for full training."""
    if name or not (source and source.is_open):
        return name or "tiny"
    is_fresh = (
        source.is_new_to_nexa and _takes_added_experts(source.model) and _COUNT not in own_keys("tiny", overrides)
    )
    return _ADDED_RECIPE if is_fresh or source.model.added else _FULL_RECIPE


def _takes_added_experts(model: Model) -> bool:
    return is_tested(model) and family_of(model.architecture).is_dense


def _began_open(lineage: list[Stage] | None) -> bool:
    return bool(lineage and lineage[0]["kind"] == "open")
