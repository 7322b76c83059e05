"""Small experts beside the MLPs of a frozen parent: each layer computes `parent's MLP + the chosen experts`.

In training on plain text a token's domain chooses its expert, so each expert learns alone, whatever others there are.
On a study, and after training, the router chooses, as it does in an export. Each domain brings two rows to it: one for
its expert, and one for general text, which stands for an expert of zeros. A token takes the two highest scores, with
weights that add up to 1. So text between two close subjects gets both their experts, which does better than either, and
general text gets none. But a study's expert recites, and a blend garbles that. So beside one, a token takes the two
rows of its best domain, whose expert then has the weight that it was trained with.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from nexa_ds.config.nexa_section import Added, Expert


@dataclass
class Assignment:
    """During training, the tokens of the micro-batch that each expert takes. All layers share it."""

    rows: list[Tensor | slice | None] | None = None
    is_off: bool = False  # the model is then its parent


class _Expert(nn.Module):
    def __init__(self, expert: Expert, like: Tensor, is_routed: bool) -> None:
        super().__init__()
        hidden = like.shape[-1]
        for name in ("gate", "up", "down"):
            shape = (hidden, expert.width) if name == "down" else (expert.width, hidden)
            if expert.is_trained:
                self.register_parameter(name, nn.Parameter(like.new_empty(shape)))
            else:  # in fp32, so that a checkpoint passes it on unrounded
                self.register_buffer(name, like.new_empty(shape, dtype=torch.float32))
        if is_routed:  # the rows for general text and for this expert
            self.register_buffer("router", like.new_empty(2, hidden, dtype=torch.float32))

    def forward(self: Any, x: Tensor, activation: Any) -> Tensor:
        gate, up, down = self.gate.to(x.dtype), self.up.to(x.dtype), self.down.to(x.dtype)
        return linear(activation(linear(x, gate)) * linear(x, up), down)


class AddedExperts(nn.ModuleList):
    """A layer's experts. `chosen` is the router's latest first choice for each token: 0 for none, or counted from 1."""

    def __init__(self, added: Added, like: Tensor, assignment: Assignment) -> None:
        super().__init__(_Expert(expert, like, added.routed) for expert in added.experts)
        self.is_routed, self.is_sigmoid = added.routed, added.weighing == "sigmoid"
        self.takes_one_domain, self.assignment, self.chosen = added.takes_one_domain, assignment, torch.zeros(0)

    def forward(self, x: Tensor, out: Tensor, activation: Any) -> Tensor:
        """Add the experts' output for x to the parent's `out`. Both are [tokens, hidden]."""
        if self.assignment.is_off:
            return out
        rows = self.assignment.rows if self.is_routed else [slice(None)]
        if not rows:
            return self._routed(x, out, activation)
        for expert, own in zip(self, rows, strict=True):
            if isinstance(own, slice):
                out = out + expert(x, activation)
            elif own is not None:
                out = _add_to_rows(out, own, expert, x, activation)
        return out

    def _routed(self, x: Tensor, out: Tensor, activation: Any) -> Tensor:
        rows = torch.stack([expert.get_buffer("router") for expert in self], 1).flatten(0, 1)  # the general ones first
        scores = linear(x.float(), rows)
        self.chosen = (scores.argmax(-1) + 1 - len(self)).clamp(min=0)
        if self.is_sigmoid:
            sigmoids = scores.sigmoid()
            chosen = self._chosen_rows(sigmoids)
            best = sigmoids.gather(1, chosen)
            shares = best / (best.sum(-1, keepdim=True) + 1e-20)
        else:
            best, chosen = scores.topk(2, sorted=False)
            shares = best.softmax(-1)
        weights = torch.zeros_like(scores).scatter(1, chosen, shares)[:, len(self) :].to(x.dtype)
        if len(self) == 1:  # every token takes both rows, so there is nothing to gather, and no host sync
            return out + self[0](x, activation) * weights
        return self._gathered(x, out, weights, activation)

    def _chosen_rows(self, sigmoids: Tensor) -> Tensor:
        """[tokens, 2], as the exported class chooses them. There a domain's two rows are neighbours, and a group."""
        breakers = tie_breakers(2 * len(self), sigmoids.device)
        if not self.takes_one_domain:
            return (sigmoids + breakers).topk(2, sorted=False).indices
        domain = (sigmoids.unflatten(1, (2, -1)).mT + breakers.view(-1, 2)).sum(-1).argmax(1)
        return torch.stack([domain, domain + len(self)], 1)

    @torch.compiler.disable  # its shapes depend on the router
    def _gathered(self, x: Tensor, out: Tensor, weights: Tensor, activation: Any) -> Tensor:
        for expert, own, is_used in zip(self, weights.T, weights.any(0).tolist(), strict=True):
            if is_used or expert.gate.requires_grad:  # under ZeRO-3 every rank must call a trained expert
                tokens = own.nonzero()[:, 0]
                out = out.index_add(0, tokens, expert(x[tokens], activation) * own[tokens, None])
        return out


def tie_breakers(experts: int, device: torch.device | None = None) -> Tensor:
    """Added to the sigmoids, for the choice alone. Several may round to 1, and each server would then take others."""
    return -(2.0**-21) * torch.arange(experts, device=device)


@torch.compiler.disable  # its shapes depend on the domains
def _add_to_rows(out: Tensor, rows: Tensor, expert: nn.Module, x: Tensor, activation: Any) -> Tensor:
    return out.index_add(0, rows, expert(x.index_select(0, rows), activation))


def add_experts(model: Any, layers: Sequence[Any], added: Added) -> None:
    """Give each layer's MLP the experts, as `mlp.added`. Their values are not set."""
    assignment, like = Assignment(), model.get_input_embeddings().weight
    for layer in layers[added.first_layer :]:
        layer.mlp.added = AddedExperts(added, like, assignment)
        layer.mlp.__class__ = _with_experts(layer.mlp.__class__)


@cache
def _with_experts(kind: Any) -> type:
    def forward(mlp: Any, x: Tensor) -> Tensor:
        activation = mlp.act_fn if hasattr(mlp, "act_fn") else mlp.activation_fn
        return mlp.added(x.flatten(0, -2), kind.forward(mlp, x).flatten(0, -2), activation).view_as(x)

    return type(kind.__name__, (kind,), {"forward": forward})


def is_added(name: str) -> bool:
    """Whether a tensor belongs to an added expert, by its name in a checkpoint."""
    return ".mlp.added." in name


def freeze_parent(model: Any) -> None:
    """Turn the parent's parameters into buffers, so that ZeRO gives them no gradient, state or fp32 copy."""
    frozen = {param: param.data for name, param in model.named_parameters() if not is_added(name)}
    for module in model.modules():
        for name, param in list(module.named_parameters(recurse=False)):
            if param in frozen:
                delattr(module, name)
                module.register_buffer(name, frozen[param])


def rows_by_domain(experts: AddedExperts, chosen: Tensor) -> list[Tensor | slice | None]:
    """For `Assignment`, from the expert of each token's domain. A lone trained expert takes all, with no host sync."""
    trained = [isinstance(expert.gate, nn.Parameter) for expert in experts]
    if sum(trained) == 1:
        return [slice(None) if is_trained else None for is_trained in trained]
    return [(chosen == index).nonzero()[:, 0] if is_trained else None for index, is_trained in enumerate(trained, 1)]
