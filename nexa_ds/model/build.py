"""Build the `transformers` model, and initialise its weights independently of the parallel layout."""

from collections.abc import Mapping
from types import MethodType
from typing import Any, Self

import numpy as np
import torch

from nexa_ds.config.nexa_section import Model, Nexa
from nexa_ds.keys import blocks, key64
from nexa_ds.model.roles import initial_scales, role_of
from nexa_ds.model.spec import ARCHITECTURES, spec_of

_INIT_BLOCK = 2**18

# MKL picks its vector maths kernels on their first call. If several threads make that call, one may get a kernel that
# is off by 1e-4 (PyTorch issue 188792), and a resume would not be exact. One element takes one thread.
for _function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh):
    _function(torch.ones(1, device="cpu"))


def stock_config(model: Model, end_id: int) -> Any:
    """Convert Nexa's model section to its architecture's config in `transformers`."""
    fields: dict[str, Any] = model.model_dump(exclude_none=True, exclude={"architecture"})
    rope = fields["rope_parameters"]
    if rope["rope_type"] == "yarn":
        rope.setdefault("original_max_position_embeddings", round(model.max_position_embeddings / rope["factor"]))
    fields |= {"head_dim": model.head_size, "intermediate_size": model.moe_intermediate_size}
    fields["num_local_experts"] = fields.pop("num_experts")
    return spec_of(model).stock("Config")(**fields, bos_token_id=None, eos_token_id=end_id)


def empty_model(config: Any, dtype: torch.dtype, device: str = "cpu") -> Any:
    """Build a model with uninitialised weights. On a CPU they take no memory until they are written."""
    with torch.device("meta"):
        model = ARCHITECTURES[config.model_type].stock("ForCausalLM")(config).to(dtype)
    model.to_empty(device=device)
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    model.model.rotary_emb.forward = MethodType(_rotation, model.model.rotary_emb)
    return model


def _rotation(rope: Any, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """RoPE's cosines and sines. transformers 5.17 takes the angles by a matmul, which TF32 rounds past 2,048."""
    angles = position_ids[..., None].float() * rope.inv_freq.to(x.device, torch.float32)
    angles = torch.cat([angles, angles], -1)
    return (angles.cos() * rope.attention_scaling).to(x.dtype), (angles.sin() * rope.attention_scaling).to(x.dtype)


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
