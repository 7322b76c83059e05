"""The optimizer that a config names."""

from typing import Any

import torch

from nexa_ds.config.nexa_section import Nexa
from nexa_ds.optim.azure_sky import AzureSky


def build_optimizer(groups: list[dict[str, Any]], nexa: Nexa) -> torch.optim.Optimizer:
    """Build fused Adam, AdamW or Azure Sky over PyTorch parameter groups."""
    settings = nexa.optimizer
    common: dict[str, Any] = {"lr": settings.lr, "betas": settings.betas, "eps": settings.eps, "fused": True}
    if settings.name == "azure_sky":
        explore = max(1, nexa.steps // 4) if settings.explore_steps == "auto" else settings.explore_steps
        return AzureSky(groups, **common, temperature=settings.temperature, explore_steps=explore, seed=nexa.seed)
    return (torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW)(groups, **common)
