"""The router's auxiliary losses. Each is a sum over tokens, so none depends on how the global batch is split."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from nexa_ds.batching.packing import NO_DOMAIN

TERMS = ("balance_loss", "z_loss", "domain_loss")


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
