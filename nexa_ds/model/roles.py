"""A parameter's role, which sets its starting size and its learning rate, and how both change with the width.

The width rule is that of muP (Yang et al., arXiv:2203.03466): each layer's output, and what a step adds to it, stay the
same size as the model widens. So the best settings of a narrow model are also those of a wide one.
"""

from nexa_ds.config.nexa_section import Nexa

MATRICES = ("hidden", "output")  # the roles that Muon updates
# The power of the width by which each role's starting size, and its learning rate, fall.
_SIZE_POWER = {"embedding": 0, "head": 1, "hidden": 0.5, "output": 0.5, "router": 0.5, "gain": 0}
_RATE_POWER = {"embedding": 0, "head": 1, "hidden": 1, "output": 1, "router": 1, "gain": 0}
_ENDINGS = {
    "embed_tokens.weight": "embedding",
    "lm_head.weight": "head",
    "norm.weight": "gain",
    "gate.weight": "router",
    "router.weight": "router",
    "o_proj.weight": "output",
    "experts.w2": "output",
    "down_proj.weight": "output",
    ".down": "output",
    "bias": "gain",
}


def role_of(name: str, tied: bool) -> str:
    """Return the role of a parameter, by its name in a checkpoint."""
    if tied and name == "model.norm.weight":  # all that a tied head has of its own: it scales the logits
        return "head"
    return next((role for ending, role in _ENDINGS.items() if name.endswith(ending)), "hidden")


def initial_scales(nexa: Nexa) -> dict[str, float]:
    """Each role's starting size at the model's width, as a multiple of `initializer_range`, or of 1 for a gain."""
    return {role: scale / _widening(nexa) ** _SIZE_POWER[role] for role, scale in nexa.init}


def rate_multiples(nexa: Nexa) -> dict[str, float]:
    """Each role's learning rate at the model's width, as a multiple of `nexa.optimizer.lr`."""
    return {role: rate / _widening(nexa) ** _RATE_POWER[role] for role, rate in nexa.optimizer.rates}


def muon_scale(nexa: Nexa) -> float:
    """Muon's scale at the model's width. Its update has full rank, so it need only shrink as the width's root."""
    return nexa.optimizer.muon_scale * _widening(nexa) ** 0.5


def proxy_settings(nexa: Nexa, width: int) -> list[str]:
    """The overrides that take a model to another width. Heads keep their size, and experts their proportions."""
    model, ratio = nexa.model, width / nexa.model.hidden_size
    key_heads = max(1, round(model.num_key_value_heads * ratio))
    shape = {
        "hidden_size": width,
        "head_dim": model.head_size,
        "num_key_value_heads": key_heads,
        "num_attention_heads": key_heads * max(1, round(model.num_attention_heads * ratio / key_heads)),
        "moe_intermediate_size": 8 * max(1, round(model.moe_intermediate_size * ratio / 8)),
    }
    settings = [f"nexa.reference_width={nexa.reference_width or model.hidden_size}", "nexa.sequence_parallel=1"]
    return settings + [f"nexa.model.{key}={value}" for key, value in shape.items()]


def _widening(nexa: Nexa) -> float:
    return nexa.model.hidden_size / (nexa.reference_width or nexa.model.hidden_size)
