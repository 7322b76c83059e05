"""Domain routing: which experts belong to which domain, the router's auxiliary losses, and how experts are used.

Each loss is a sum over tokens, so none depends on how the global batch is split.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nexa_ds.batching.packing import NO_DOMAIN
from nexa_ds.config.nexa_section import UNLABELLED, Routing
from nexa_ds.errors import InputError, did_you_mean

TERMS = ("balance_loss", "z_loss", "domain_loss")
_DEAD_BELOW = 0.01  # of the mean load


def ownership(domains: Sequence[str], assigned: Mapping[str, list[int]], experts: int) -> Tensor:
    """Build the mask [domains + 1, experts] of each domain's experts.

    Domains without experts own all of them, which makes their domain loss 0. The last row is for padding, which has no
    loss. It holds the experts of domains that have left the corpus, so that they still count as specialists.
    """
    absent = [expert for name, own in assigned.items() if name not in domains for expert in own]
    rows = [assigned.get(name, range(experts)) for name in domains] + [absent or range(experts)]
    return torch.tensor([[expert in own for expert in range(experts)] for own in rows])


def router_losses(logits: Tensor, domains: Tensor, load: Tensor, owned: Tensor) -> Tensor:
    """Return the load-balancing loss, z-loss and domain loss, summed over tokens and averaged over layers.

    logits is [layers, tokens, experts], domains [tokens], and owned the mask from `ownership`. load is [layers,
    experts]: each expert's fraction of the previous global batch.
    """
    logits = logits.float()
    normaliser = logits.logsumexp(-1)
    probabilities = (logits - normaliser[..., None]).exp()
    balance = (probabilities * load[:, None]).sum(-1) * logits.shape[-1]
    # Only the choice among specialists is judged. Counting general experts as wrong would starve them.
    specialised = probabilities * (owned & ~owned.all(1, keepdim=True)).any(0) + 1e-9
    away = specialised.sum(-1).log() - (specialised * owned[domains]).sum(-1).log()
    return (torch.stack([balance, normaliser.square(), away]).mean(1) * (domains != NO_DOMAIN)).sum(-1)


def count_choices(chosen: Tensor, domains: Tensor, owned: Tensor) -> Tensor:
    """Count routed tokens as [domains, layers, experts] from chosen [layers, tokens, k], without a host sync."""
    (rows, experts), layers = owned.shape, len(chosen)
    layer = torch.arange(layers, device=chosen.device)[:, None, None]
    cells = (((domains % rows)[:, None] * layers + layer) * experts + chosen).flatten()
    counts = cells.new_zeros(rows * layers * experts).scatter_add_(0, cells, torch.ones_like(cells))
    return counts.view(rows, layers, experts)[:-1]


def assign_experts(
    domains: Sequence[str], shares: Sequence[float], experts: int, routing: Routing
) -> dict[str, list[int]]:
    """Assign experts to domains in proportion to their mixture shares. Unassigned experts are general.

    Domains take consecutive intervals of the specialist experts, so small domains share one.
    """
    _check_names(routing, domains)
    present = {name: share for name, share in zip(domains, shares, strict=True) if share}
    if not routing.domain_weight or len(present) < 2 or experts < 2:
        return {}
    taken = {expert for own in routing.experts.values() for expert in own}
    free = [expert for expert in _spread(experts) if expert not in taken]
    general = max(1, experts // 4) if routing.general_experts == "auto" else routing.general_experts
    specialists = len(free) - general
    others = {name: share for name, share in present.items() if name not in routing.experts}
    assigned, start = dict(routing.experts), 0.0
    for name in sorted(others, key=lambda name: (-others[name], name)):
        end = start + others[name] / sum(others.values()) * specialists
        if specialists > 0 and name != UNLABELLED:
            middle = min(int((start + end) / 2), specialists - 1)
            assigned[name] = sorted(free[round(start) : round(end)] or [free[middle]])
        start = end
    return dict(sorted(assigned.items()))


def inherited_experts(
    domains: Sequence[str], shares: Sequence[float], experts: int, routing: Routing, trained: Mapping[str, list[int]]
) -> dict[str, list[int]]:
    """As `assign_experts`, unless experts have been `trained` for domains. Then only `routing.experts` changes any."""
    if not trained:
        return assign_experts(domains, shares, experts, routing)
    _check_names(routing, [*domains, *trained])
    return dict(sorted({**trained, **routing.experts}.items()))


def _check_names(routing: Routing, domains: Sequence[str]) -> None:
    for name in routing.experts:
        if name not in domains:
            raise InputError(
                f"nexa.routing.experts.{name} is not a domain of the corpus. {did_you_mean(name, set(domains))}"
            )


def _spread(experts: int) -> list[int]:
    """Order the experts by bit reversal, so that neighbours fall in different halves, quarters and so on.

    A rank holds a contiguous range, so this spreads a domain over the ranks without knowing their number.
    """
    reversed_bits = [f"{index:032b}"[::-1] for index in range(experts)]
    return [sorted(reversed_bits).index(bits) for bits in reversed_bits]


def expert_use(expert_tokens: Mapping[str, Any]) -> dict[str, Any]:
    """Compute specialisation, peak load and dead experts from {domain: [layer][expert] token counts}.

    Specialisation is the mutual information of domain and expert, over the domains' entropy. It and the busiest
    expert's load are means over layers.
    """
    counts = np.array(list(expert_tokens.values()), float)
    if not counts.sum():
        return {"specialisation": None, "busiest_expert_load": None, "dead_experts": []}
    joint = counts / counts.sum((0, 2), keepdims=True)
    by_domain, by_expert = joint.sum(2), joint.sum(0)
    information = _entropy(by_domain, 0) + _entropy(by_expert, 1) - _entropy(joint, (0, 2))
    load = by_expert * counts.shape[2]
    return {
        "specialisation": float((information / _entropy(by_domain, 0)).mean())
        if (by_domain[:, 0] > 0).sum() > 1
        else 0.0,
        "busiest_expert_load": float(load.max(1).mean()),
        "dead_experts": np.argwhere(load < _DEAD_BELOW).tolist(),
    }


def _entropy(probabilities: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    return -(probabilities * np.log(np.where(probabilities > 0, probabilities, 1))).sum(axis)
