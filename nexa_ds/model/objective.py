"""A stock model's forward pass on packed chunks, with the losses and counts that training needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nexa_ds.batching.packing import MicroBatch
from nexa_ds.corpus.chunks import IGNORED
from nexa_ds.model.attention import Attend
from nexa_ds.model.expert_use import expert_use
from nexa_ds.model.loss import head_loss
from nexa_ds.model.routing import TERMS, count_choices, router_losses


@dataclass
class Tally:
    """Sums over tokens. They add up across micro-batches and ranks."""

    losses: Tensor  # [domains]
    predicted: Tensor  # [domains]
    router: Tensor  # [3]
    choices: Tensor  # [domains, layers, experts]

    def flat(self) -> Tensor:
        return torch.cat(
            [part.detach().flatten().double() for part in (self.losses, self.predicted, self.router, self.choices)]
        )

    @classmethod
    def unflatten(cls, flat: Tensor, domains: int, experts: int) -> "Tally":
        losses, predicted, router, choices = flat.tensor_split([domains, 2 * domains, 2 * domains + len(TERMS)])
        return cls(losses, predicted, router, choices.view(domains, -1, experts))

    def evaluation(self, domains: Sequence[str]) -> dict[str, Any]:
        """The fields of a line in evals.jsonl."""
        present = [(index, name) for index, name in enumerate(domains) if self.predicted[index]]
        expert_tokens = {name: self.choices[index].long().tolist() for index, name in present}
        return {
            "val_loss": float(self.losses.sum() / self.predicted.sum()) if present else None,
            "val_loss_by_domain": {name: float(self.losses[index] / self.predicted[index]) for index, name in present},
            "val_tokens": int(self.predicted.sum()),
            **expert_use(expert_tokens),
            "expert_tokens": expert_tokens,
        }


class Objective(torch.nn.Module):
    """Takes over `model`: its head then gives losses, not logits."""

    def __init__(
        self, model: Any, bind_attention: Callable[[Sequence[int], torch.device], Attend], owned: Tensor
    ) -> None:
        super().__init__()
        self.config, self.model, self.lm_head = model.config, model.model, model.lm_head
        self.config._attn_implementation = "nexa"
        self.bind_attention, self._owned = bind_attention, owned
        # Called as a module, so that ZeRO-3 gathers its weight.
        self.lm_head.forward = lambda hidden, labels: head_loss(hidden, self.lm_head.weight, labels)
        self.router_losses = router_losses  # replaced where blocks are compiled
        self._logits: list[Tensor] = []
        self._chosen: list[Tensor] = []
        self._listening = False  # off during recomputation, which would count every token twice

    def note_logits(self, logits: Tensor) -> None:
        if self._listening:
            self._logits.append(logits)

    def note_choices(self, chosen: Tensor) -> None:
        if self._listening:
            self._chosen.append(chosen)

    def listen_to_stock_routers(self) -> None:
        def note(module: Any, inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
            self.note_logits(outputs[0])
            self.note_choices(outputs[2])

        for layer in self.model.layers:
            layer.mlp.gate.register_forward_hook(note)

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        attend = self.bind_attention(batch.lengths, batch.tokens.device)
        outputs = self.model(batch.tokens[None], position_ids=batch.positions[None], use_cache=False, attend=attend)
        return outputs.last_hidden_state.squeeze(0)

    def forward(self, batch: MicroBatch, load: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The loss to descend and a flat Tally. `weights` scales the language-model loss and each router term."""
        self._listening = True
        try:
            hidden = self.hidden_states(batch)
            logits, chosen = torch.stack(self._logits), torch.stack(self._chosen)
        finally:
            self._listening, self._logits, self._chosen = False, [], []
        loss, token_losses = self.lm_head(hidden, batch.labels)
        router = self.router_losses(logits, batch.domains, load, self._owned)
        per_token = torch.stack([token_losses, batch.labels != IGNORED], 1).double()
        sums = per_token.new_zeros(len(self._owned), 2).index_add_(0, batch.domains % len(self._owned), per_token)[:-1]
        tally = Tally(sums[:, 0], sums[:, 1], router, count_choices(chosen, batch.domains, self._owned))
        return loss * weights[0] + (router * weights[1:]).sum(), tally.flat()
