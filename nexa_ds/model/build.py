"""Build the `transformers` model, and initialise its weights independently of the parallel layout."""

import json
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from pydantic import ValidationError
from torch import nn

from nexa_ds.config.nexa_section import Model, Nexa, Rope
from nexa_ds.errors import InputError
from nexa_ds.keys import blocks, key64
from nexa_ds.model.added import add_experts
from nexa_ds.model.families import family_of
from nexa_ds.model.roles import initial_scales, role_of

_NOT_IN_CONFIG = {"architecture", "hf_config", "position_limit", "packed", "added"}
_USUAL_IN_ROPE = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_INIT_BLOCK = 2**18

# MKL picks its vector maths kernels on their first call. If several threads make that call, one may get a kernel that
# is off by 1e-4 (PyTorch issue 188792), and a resume would not be exact. One element takes one thread.
for _function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh):
    _function(torch.ones(1, device="cpu"))


def stock_config(model: Model, end_id: int = 0) -> Any:
    """Convert Nexa's model section to its config in `transformers`. An open model's has its own end token."""
    from transformers import AutoConfig

    rope = model.rope_parameters.model_dump(exclude_none=True)
    if rope["rope_type"] == "yarn":
        rope.setdefault("original_max_position_embeddings", round(model.max_position_embeddings / rope["factor"]))
    if model.hf_config is None:
        fields = model.model_dump(exclude_none=True, exclude=_NOT_IN_CONFIG) | {"rope_parameters": rope}
        fields |= {"head_dim": model.head_size, "intermediate_size": model.moe_intermediate_size}
        fields["num_local_experts"] = fields.pop("num_experts")
        return AutoConfig.for_model(model.architecture, **fields, bos_token_id=None, eos_token_id=end_id)
    config = AutoConfig.for_model(model.architecture, **json.loads(json.dumps(model.hf_config), object_hook=_infinite))
    if not model.position_limit:
        config.max_position_embeddings = model.max_position_embeddings
    if model.rope_parameters != (plain_rope(config) or Rope()):
        if not plain_rope(config):
            raise InputError("This model has a kind of RoPE that cannot be changed. Leave rope_parameters unset.")
        kept = {key: value for key, value in config.rope_parameters.items() if key == "partial_rotary_factor"}
        config.rope_parameters = rope | kept
    return config


def _infinite(value: dict[str, Any]) -> Any:
    """JSON has no infinity, and this is how `transformers` spells it."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def plain_rope(config: Any) -> Rope | None:
    """The config's RoPE as `nexa.model.rope_parameters`, or None if that cannot describe it."""
    given = {key: value for key, value in (getattr(config, "rope_parameters", None) or {}).items() if value is not None}
    if given.get("rope_type") == "default":
        return Rope(rope_theta=given["rope_theta"])
    if getattr(config, key := "original_max_position_embeddings", given.get(key)) != given.get(key):
        return None  # the stock class lets the outer one win
    unusual = {key: value for key, value in given.items() if _USUAL_IN_ROPE.get(key) != value}
    try:
        own = {key: value for key, value in unusual.items() if key not in ("type", "partial_rotary_factor")}
        return Rope(**own) if "rope_type" in own else None
    except ValidationError:
        return None


def empty_model(config: Any, dtype: torch.dtype, device: str = "cpu") -> Any:
    """Build a model with uninitialised weights. On a CPU they take no memory until they are written.

    Buffers, such as RoPE's frequencies, have their values and their own precision.
    """
    from transformers import AutoModelForCausalLM

    def to_meta(module: nn.Module, name: str, param: Any) -> Any:
        return None if param.is_meta else nn.Parameter(param.to("meta"))

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    made = {param: nn.Parameter(torch.empty(param.shape, dtype=dtype, device=device)) for param in model.parameters()}
    for module in model.modules():
        for name, param in list(module.named_parameters(recurse=False)):
            setattr(module, name, made[param])
    return model.eval()  # also in training, since dropout would make a run depend on its layout


def model_of(shape: Model, dtype: torch.dtype, device: str = "cpu", end_id: int = 0) -> Any:
    """As `empty_model`, from Nexa's model section, with any experts that are added to a frozen parent."""
    model = empty_model(stock_config(shape, end_id), dtype, device)
    if shape.added:
        add_experts(model, decoder_layers(model), shape.added)
    return model


def training_model(shape: Model, dtype: torch.dtype, device: str = "cpu") -> Any:
    """As `model_of`, with each layer's router and experts laid out as DeepSpeed does it, but without DeepSpeed."""
    model = model_of(shape, dtype, device)
    experts, width, hidden = shape.num_experts, shape.moe_intermediate_size, shape.hidden_size
    for layer in expert_layers(model):
        stock, moe = layer.mlp, nn.Module()
        moe.router, moe.experts, moe.ep_size = nn.Module(), nn.Module(), 1  # type: ignore[assignment]
        moe.router.gate = nn.Linear(hidden, experts, False, device, dtype)
        for name, buffer in stock.gate.named_buffers():
            moe.router.register_buffer(name, buffer)
        for name, size in (("w1", (width, hidden)), ("w2", (hidden, width)), ("w3", (width, hidden))):
            setattr(moe.experts, name, nn.Parameter(torch.empty(experts, *size, device=device, dtype=dtype)))
        moe.shared_experts = getattr(stock, "shared_experts", None)  # type: ignore[assignment]
        layer.mlp = moe
    return model


def decoder_layers(model: Any) -> list[Any]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def expert_layers(model: Any) -> list[Any]:
    """The layers whose experts Nexa runs. Those of a family that it has not tested stay in the stock module."""
    if not family_of(model.config.model_type).autoep:
        return []
    return [layer for layer in decoder_layers(model) if hasattr(layer.mlp, "experts")]


class InitialWeights:
    """Random initial weights. Each depends only on seed, tensor name and index, so a rank draws just its own shard."""

    def __init__(
        self, seed: int, deviation: float, scales: Mapping[str, float] | None = None, tied: bool = True
    ) -> None:
        self._seed, self._deviation, self._scales, self._tied = seed, deviation, scales or {}, tied

    @classmethod
    def of(cls, nexa: Nexa) -> Self:
        return cls(nexa.seed, nexa.model.initializer_range, initial_scales(nexa), nexa.model.tie_word_embeddings)

    def read_into(self, name: str, start: int, out: torch.Tensor) -> None:
        scale = self._scales.get(role_of(name, self._tied), 1.0)
        if name.endswith("norm.weight") or not scale:
            out.fill_(scale)
            return
        deviation = np.float32(self._deviation * scale)
        for block, within, done, count in blocks(start, len(out), _INIT_BLOCK):
            generator = np.random.Generator(np.random.PCG64(key64(self._seed, name, block)))
            values = generator.standard_normal(within + count, np.float32)[within:] * deviation
            out[done : done + count] = torch.from_numpy(values)
