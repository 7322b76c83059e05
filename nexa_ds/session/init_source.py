"""What `--init-from` decides of a config: the model's shape, and the recipe if none is named."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nexa_ds.checkpoint.hub import _hub_settings, _is_hub_name
from nexa_ds.checkpoint.stock_settings import _is_dense, _model_in, _read_settings
from nexa_ds.checkpoint.store import _newest_manifest, is_export, stored_architecture
from nexa_ds.config import RunConfig, load_config, parse_config
from nexa_ds.config.nexa_section import Model
from nexa_ds.errors import InputError

_OPEN_RECIPE = "upcycle"
_EXPERTS, _EXPERTS_USED = 4, 2  # made of a dense model, unless the user says otherwise
_UNSET = 2**31 - 1


class _Source(NamedTuple):
    """A model to start from, as far as its settings describe it."""

    model: Model
    is_dense: bool = False
    is_open: bool = False  # it, or the first of its lineage, was not trained by Nexa
    router_rate: float = 1.0  # for a router that is already trained; a new one has the recipe's
    is_continued: bool = False

    @classmethod
    def continuing(cls, run: Path) -> "_Source":
        """The model of a run that goes on, or branches."""
        source = cls.at(run)
        saved = _newest_manifest(run)["config"]["nexa"]["optimizer"]
        return source._replace(router_rate=saved["rates"]["router"], is_continued=True) if source.is_open else source

    @classmethod
    def at(cls, source: Path) -> "_Source":
        if not (_is_hub_name(source) or is_export(source)):
            return cls(stored_architecture(source), False, _began_open(_newest_manifest(source).get("lineage")))
        folder = _hub_settings(str(source)) if _is_hub_name(source) else source
        settings = _read_settings(folder)
        is_open = "nexa_seq_len" not in settings or _began_open(settings.get("nexa_lineage"))
        return cls(_model_in(folder), _is_dense(settings), is_open)

    def config(self, name: str | None, overrides: Sequence[str], version: int) -> RunConfig:
        """Load a config, with this model in place of the shipped config's own."""
        name = name or (_OPEN_RECIPE if self.is_open else "tiny")

        def load(**changes: int) -> RunConfig:
            model = self.model.model_dump() | changes | {"max_position_embeddings": _UNSET}
            return load_config(name, overrides, {"nexa": {"model": model, "optimizer": optimizer}}, version)

        may_upcycle = self.model.num_experts == 1 and not self.is_continued
        optimizer = {} if may_upcycle else {"rates": {"router": self.router_rate}}
        experts = _EXPERTS if self.is_dense else self.model.num_experts
        config = load(num_experts=experts)
        if may_upcycle and config.nexa.model.num_experts >= _EXPERTS_USED:
            config = load(num_experts=experts, num_experts_per_tok=_EXPERTS_USED)
        if config.nexa.model.max_position_embeddings == _UNSET:
            context = max(self.model.max_position_embeddings, config.nexa.batch.seq_len)
            config = parse_config(config.model_dump(), [f"nexa.model.max_position_embeddings={context}"])
        return config


def _new_config(
    name: str | None, overrides: Sequence[str], source: _Source | None, version: int | None = None
) -> RunConfig:
    """The config of a run from `source`, or from nothing. `version` is that of the shipped recipe, if it is fixed.

    From trained weights it is v1 by default: v2's rates suit its own starting sizes, and would erase what those know.
    """
    if source:
        return source.config(name, overrides, version or 1)
    if name == _OPEN_RECIPE:
        raise InputError(f"The config {_OPEN_RECIPE} has no model of its own. Pass --init-from MODEL.")
    return load_config(name or "tiny", overrides, recipe_version=version)


def _began_open(lineage: list[dict[str, Any]] | None) -> bool:
    return bool(lineage and lineage[0]["kind"] == "open")
