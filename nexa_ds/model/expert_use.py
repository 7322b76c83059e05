"""Expert utilisation statistics."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_DEAD_BELOW = 0.01  # of the mean load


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
