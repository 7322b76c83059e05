"""`torch.compile` of whole transformer blocks, for a few length buckets to which micro-batches are padded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nexa_ds.model import kernels
from nexa_ds.model.routing import router_losses

_MOST_BUCKETS = 6  # each takes a compilation
_HEADROOM, _MOST_PADDING = 1.02, 1.08
_MULTIPLE = 128

recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class CompiledBlocks:
    """Runs layers through one compiled graph per length bucket, or a dynamic one once the buckets are used up.

    `parts` is the sequence-parallel size.
    """

    def __init__(self, parts: int = 1) -> None:
        self._parts = parts
        self._buckets: list[int] = []  # in tokens of a whole sequence
        self._graphs: dict[Callable[..., Tensor], Callable[..., Tensor]] = {
            part: torch.compile(part, dynamic=False) for part in (_stock_forward, _attention_half, _expert_half)
        }
        self._router_losses = torch.compile(router_losses, dynamic=False)

    def padded_length(self, tokens: int) -> int:
        """Return the bucket to pad to. A new one gets some headroom, as micro-batches differ by a few percent."""
        unit = _MULTIPLE * self._parts
        if fitting := [length for length in self._buckets if tokens <= length <= _MOST_PADDING * tokens + unit]:
            return min(fitting)
        if len(self._buckets) == _MOST_BUCKETS:
            return tokens
        self._buckets.append(unit * (1 + int(_HEADROOM * tokens / unit)))
        return self._buckets[-1]

    def run(self, layer: Any, hidden: Tensor, **options: Any) -> Tensor:
        """The stock layer's forward pass on hidden [1, tokens, width]."""
        return self._run(_stock_forward, layer, hidden, options)

    def run_recomputing_experts(self, layer: Any, hidden: Tensor, **options: Any) -> Tensor:
        """As `run`, in two graphs, of which the experts' keeps only its input for the backward pass.

        The checkpoint is outside the graph, since inside one torch 2.11 frees next to nothing.
        """
        hidden = self._run(_attention_half, layer, hidden, options)
        return recomputed(self._run, _expert_half, layer, hidden, {})

    def _run(self, part: Callable[..., Tensor], layer: Any, hidden: Tensor, options: dict[str, Any]) -> Tensor:
        if not kernels.is_compiled():
            return part(layer, hidden, options)
        if hidden.shape[1] * self._parts not in self._buckets:
            for tensor in (hidden, *options.get("position_embeddings", ())):
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return self._graphs[part](layer, hidden, options)

    def router_losses(self, logits: Tensor, domains: Tensor, load: Tensor, owned: Tensor) -> Tensor:
        if not kernels.is_compiled():
            return router_losses(logits, domains, load, owned)
        torch._dynamo.maybe_mark_dynamic(logits, 1)
        torch._dynamo.maybe_mark_dynamic(domains, 0)
        return self._router_losses(logits, domains, load, owned)


def _stock_forward(layer: Any, hidden: Tensor, options: dict[str, Any]) -> Tensor:
    return type(layer).forward(layer, hidden, **options)


def _attention_half(layer: Any, hidden: Tensor, options: dict[str, Any]) -> Tensor:
    return hidden + layer.self_attn(layer.input_layernorm(hidden), **options)[0]


def _expert_half(layer: Any, hidden: Tensor, _: dict[str, Any]) -> Tensor:
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))
