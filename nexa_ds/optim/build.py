"""The optimizer that a config names, and its parameter groups."""

from collections.abc import Iterable
from typing import Any

import torch

from nexa_ds.config.nexa_section import Nexa
from nexa_ds.model.roles import MATRICES, muon_scale, rate_multiples, role_of
from nexa_ds.optim.azure_sky import AzureSky

_ADAM_UPDATE = 0.2  # the usual root mean square of Adam's update, over its learning rate


def parameter_groups(named: Iterable[tuple[str, Any]], nexa: Nexa, decay: float) -> list[dict[str, Any]]:
    """Group the parameters that share their settings. A group's `rate` is its multiple of the schedule's rate.

    Weight decay follows the hidden matrices' rate in every group. At its own high rate, the embedding would forget.
    """
    settings, rates = nexa.optimizer, rate_multiples(nexa)
    decoupled = settings.name != "adam" and not settings.external
    hidden_rate = (rates["hidden"] or 1) * (muon_scale(nexa) / _ADAM_UPDATE if settings.uses_muon else 1)
    groups: dict[str, dict[str, Any]] = {}
    for name, param in named:
        role = role_of(name, nexa.model.tie_word_embeddings)
        own: dict[str, Any] = {"rate": rates[role], "weight_decay": 0.0 if "norm" in name else decay}
        if decoupled and rates[role]:
            own["weight_decay"] *= hidden_rate / rates[role]
        if settings.uses_muon:
            own["base"] = "muon" if role in MATRICES else "adamw"
        if settings.noise == "router" and role != "router" and not settings.external:
            own["temperature"] = 0.0
        groups.setdefault(str(own), own | {"name": role + str(len(groups)), "params": []})["params"].append(param)
    return list(groups.values())


def build_optimizer(groups: list[dict[str, Any]], nexa: Nexa) -> torch.optim.Optimizer:
    """Build fused Adam or AdamW, Muon or Azure Sky over PyTorch parameter groups."""
    settings = nexa.optimizer
    common: dict[str, Any] = {"lr": settings.lr, "betas": settings.betas, "eps": settings.eps, "fused": True}
    if settings.name in ("adam", "adamw"):
        return (torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW)(groups, **common)
    return AzureSky(
        groups,
        **common,
        base="muon" if settings.uses_muon else "adamw",
        momentum=settings.momentum,
        muon_scale=muon_scale(nexa),
        temperature=settings.temperature if settings.name == "azure_sky" else 0.0,  # Muon is V2 without noise
        explore_steps=max(1, nexa.steps // 4) if settings.explore_steps == "auto" else settings.explore_steps,
        noise="update" if settings.noise == "update" else "weights",
        seed=nexa.seed,
    )
