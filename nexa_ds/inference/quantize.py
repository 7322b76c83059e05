"""int8 weights through torchao. It quantizes Linear layers, so each expert becomes a pair of them."""

from typing import Any

import torch
from torch import Tensor, nn

from nexa_ds.errors import require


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


def quantize_layer(layer: Any) -> None:
    """Quantize a layer's attention and experts to int8, per row. Routers, norms and the embedding keep 16 bits."""
    require("torchao", "int8")
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layer.mlp.experts = _LinearExperts(layer.mlp.experts)
    quantize_(layer, Int8WeightOnlyConfig(set_inductor_config=False))
