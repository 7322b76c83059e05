"""Load a run or an export for inference, in fp32, in bf16 or, through torchao, in int8."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nexa_ds.cluster.devices import usable_gpus
from nexa_ds.cluster.precision import has_fast_bf16
from nexa_ds.errors import InputError, did_you_mean, require
from nexa_ds.hf.stored import StoredModel, load_stock_model
from nexa_ds.model.spec import has_expert_matrices

DTYPES = ("auto", "float32", "bfloat16", "int8")
_SMALL_BYTES = 2**28


def load_on_device(stored: StoredModel, dtype: str) -> Any:
    """Onto the GPU if there is one. `auto` is bfloat16 where the hardware has it, unless that saves little."""
    device = torch.device("cuda" if usable_gpus() else "cpu")
    if dtype == "auto":
        dtype = "bfloat16" if has_fast_bf16(device) and 4 * stored.parameters > _SMALL_BYTES else "float32"
    compute = torch.float32 if dtype == "float32" else torch.bfloat16
    quantize = partial(quantize_layer, has_experts=has_expert_matrices(stored.model))
    model = load_stock_model(stored, compute, quantize if dtype == "int8" else lambda layer: None)
    return model.to(device)


def check_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise InputError(f"{dtype} is not a weight format. {did_you_mean(dtype, DTYPES)}")


class _LinearExperts(nn.Module):
    """A layer's experts as `nn.Linear` modules, which torchao can quantize."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.gate_up, self.down = (
            nn.ModuleList(map(_linear, weights)) for weights in (experts.gate_up_proj, experts.down_proj)
        )

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(hidden)
        for expert in chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == expert)
            gate, up = self.gate_up[expert](hidden[tokens]).chunk(2, -1)
            out.index_add_(0, tokens, self.down[expert](nn.functional.silu(gate) * up) * weights[tokens, ranks, None])
        return out


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def quantize_layer(layer: Any, has_experts: bool = True) -> None:
    """Quantize a layer's attention and experts to int8, per row. Routers, norms and the embedding keep 16 bits."""
    require("torchao", "int8")
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    if has_experts and hasattr(layer.mlp, "experts"):
        layer.mlp.experts = _LinearExperts(layer.mlp.experts)
    quantize_(layer, Int8WeightOnlyConfig(set_inductor_config=False))
