"""How a router's logits choose and weigh experts, as the stock classes do it."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from nexa_ds.model.families import family_of


class Router(NamedTuple):
    """A softmax router or, as in GLM and DeepSeek, a sigmoid one that first chooses among groups of experts."""

    top_k: int
    normalise: bool
    is_sigmoid: bool = False
    scale: float = 1.0
    groups: int = 1
    groups_used: int = 1

    @classmethod
    def of(cls, config: Any) -> Self:
        top_k, normalise = config.num_experts_per_tok, config.model_type == "mixtral" or config.norm_topk_prob
        if not family_of(config.model_type).has_sigmoid_router:
            return cls(top_k, normalise)
        return cls(top_k, normalise, True, config.routed_scaling_factor, config.n_group, config.topk_group)

    def route(self, module: Any, x: Tensor, chosen: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits for the router's losses, and the weights and experts [tokens, k] for x [tokens, hidden].

        `module` holds the router's weights. Experts that are already `chosen` are only weighed.
        """
        if self.is_sigmoid:
            logits = module.gate(x.float())
            scores = logits.sigmoid()
            ranks = self._within_best_groups(scores.detach() + module.e_score_correction_bias)
            # The losses see each expert's share of the scores. A z-loss on the logits would move every sigmoid.
            logits = torch.nn.functional.logsigmoid(logits).log_softmax(-1)
        else:
            logits = module.gate(x)
            scores = logits.float().softmax(-1)
            ranks = scores.detach()
        if chosen is None:
            chosen = ranks.topk(self.top_k, sorted=False).indices
        weights = scores.gather(1, chosen)
        if self.normalise:
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, weights if self.scale == 1 else weights * self.scale, chosen

    def _within_best_groups(self, ranks: Tensor) -> Tensor:
        """A group is as good as its two best experts together."""
        if self.groups_used == self.groups:
            return ranks
        grouped = ranks.unflatten(-1, (self.groups, -1))
        worst = grouped.topk(2).values.sum(-1).topk(self.groups - self.groups_used, largest=False).indices
        return grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[-1]), -torch.inf).flatten(1)
