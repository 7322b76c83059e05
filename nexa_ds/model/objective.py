"""A stock model's forward pass on packed chunks, with the losses and counts that training needs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from nexa_ds.batching.packing import NO_DOMAIN, MicroBatch
from nexa_ds.corpus.chunks import IGNORED
from nexa_ds.model.added import AddedExperts, rows_by_domain
from nexa_ds.model.attention import Bind
from nexa_ds.model.build import expert_layers
from nexa_ds.model.kernels import compiled_kernels
from nexa_ds.model.loss import Head
from nexa_ds.model.routing import TERMS, count_choices, router_losses


class TokenOutputs(NamedTuple):
    """What an extra loss term sees of a micro-batch. Its tokens are packed from several documents, and padded."""

    hidden: Tensor  # [tokens, hidden_size], after the last norm
    router_logits: Tensor  # [layers, tokens, experts]
    tokens: Tensor  # [tokens]
    labels: Tensor  # [tokens]: the next token, or -100 where none is predicted
    domains: Tensor  # [tokens]: an index into the corpus's sorted domains, or -1 for padding


@dataclass
class TokenSums:
    """A batch's losses and counts, summed over tokens so that they add up across micro-batches and ranks."""

    losses: Tensor  # [domains]: cross-entropy
    predicted: Tensor  # [domains]: tokens with a label
    router: Tensor  # the router's three auxiliary losses, then any extra ones
    choices: Tensor  # [domains, layers, experts]: tokens routed

    @property
    def mean_loss(self) -> float:
        return float(self.losses.sum()) / max(1, int(self.predicted.sum()))

    def flat(self) -> Tensor:
        """Concatenate the fields, for one all-reduce."""
        return torch.cat(
            [part.detach().flatten().double() for part in (self.losses, self.predicted, self.router, self.choices)]
        )

    @classmethod
    def unflatten(cls, flat: Tensor, domains: int, experts: int, terms: int = len(TERMS)) -> "TokenSums":
        """Undo `flat`."""
        losses, predicted, router, choices = flat.tensor_split([domains, 2 * domains, 2 * domains + terms])
        return cls(losses, predicted, router, choices.view(domains, len(choices) // (domains * experts), experts))


class _Parts(NamedTuple):
    """A stock model's modules, which families name differently."""

    embedding: Any
    decoder: Any
    head: Any


class Objective(torch.nn.Module):
    """The module that DeepSpeed trains: `model` with its losses. It changes `model`, whose head then gives no logits.

    `owned` is the mask of each domain's experts, from `ownership`. Without `bind_attention`, the model keeps its own
    attention, and reads each chunk as a row of its own. On the text of `general_domain`, added experts learn to predict
    what their parent does. They then train under their router, whose mistakes are what that text is there to mend.
    """

    def __init__(
        self,
        model: Any,
        bind_attention: Bind | None,
        owned: Tensor,
        extra_losses: Mapping[str, Callable[[TokenOutputs], Tensor]] | None = None,
        general_domain: int | None = None,
    ) -> None:
        super().__init__()
        self._extra_losses, self._general_domain = extra_losses or {}, general_domain
        self.config, self.bind_attention, self._owned = model.config, bind_attention, owned
        for name, child in model.named_children():  # so that parameters keep their stock names
            self.add_module(name, child)
        head = model.get_output_embeddings()
        self.parts = _Parts(model.get_input_embeddings(), model.base_model, head)
        if bind_attention:
            self.config._attn_implementation = "nexa"
        head.forward = partial(Head.of(self.config).loss, head)  # called as a module, so that ZeRO-3 gathers its weight
        self.router_losses = router_losses  # replaced where blocks are compiled
        self._logits: list[Tensor] = []
        self._chosen: list[Tensor] = []
        self._added = [module for module in self.modules() if isinstance(module, AddedExperts) and module.is_routed]
        self._listening = False  # off during recomputation, which would count every token twice

    def train(self, mode: bool = True) -> Self:
        """The stock modules stay in evaluation mode, in which they apply no dropout."""
        self.training = mode
        return self

    def note_logits(self, logits: Tensor) -> None:
        if self._listening:
            self._logits.append(logits)

    def note_choices(self, chosen: Tensor) -> None:
        if self._listening:
            self._chosen.append(chosen)

    def listen_to_stock_routers(self) -> None:
        """Collect router logits from a model whose MoE layers DeepSpeed has not replaced."""

        def note(module: Any, inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
            self.note_logits(outputs[0])
            self.note_choices(outputs[2])

        for layer in expert_layers(self):
            layer.mlp.gate.register_forward_hook(note)

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        """Run the decoder, and return its output [tokens, hidden_size]."""
        decoder = partial(self.parts.decoder, use_cache=False)
        if not self.bind_attention:
            return torch.cat([decoder(row[None]).last_hidden_state[0] for row in batch.tokens.split(batch.lengths)])
        attend = self.bind_attention(batch.lengths, batch.tokens.device)
        outputs = decoder(batch.tokens[None], position_ids=batch.positions[None], attend=attend)
        return outputs.last_hidden_state.squeeze(0)

    def forward(
        self, batch: MicroBatch, load: Tensor | None = None, weights: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the training loss and a flat TokenSums.

        `load` is the previous step's expert load. `weights` scales the cross-entropy and each further term. Without
        them, as in evaluation, it returns each token's cross-entropy, and its experts as [layers, tokens, used].
        """
        general = None if weights is None else self._general_domain
        by_domain = weights is not None and general is None
        hidden, logits, chosen = self._with_added(batch, by_domain) if self._added else self._routed(batch)
        if general is None:
            loss, token_losses = self.parts.head(hidden, batch.labels)
        else:
            loss, token_losses = self._held_to_parent(hidden, batch, batch.domains == general)
        if load is None or weights is None:
            return token_losses, chosen
        router = (
            self.router_losses(logits, batch.domains, load, self._owned) if len(logits) else loss.new_zeros(len(TERMS))
        )
        if self._extra_losses:
            outputs = TokenOutputs(hidden, logits, batch.tokens, batch.labels, batch.domains)
            router = torch.cat([router, torch.stack([self._extra_loss(name, outputs) for name in self._extra_losses])])
        per_token = torch.stack([token_losses, batch.labels != IGNORED], 1).double()
        sums = per_token.new_zeros(len(self._owned), 2).index_add_(0, batch.domains % len(self._owned), per_token)[:-1]
        totals = TokenSums(sums[:, 0], sums[:, 1], router, count_choices(chosen, batch.domains, self._owned))
        return loss * weights[0] + (router * weights[1:]).sum(), totals.flat()

    def _routed(self, batch: MicroBatch) -> tuple[Tensor, Tensor, Tensor]:
        """The hidden states, and the routers' logits and choices as [layers, tokens, experts or experts used]."""
        self._listening = True
        try:
            hidden = self.hidden_states(batch)
            if not self._logits:  # a dense model
                return hidden, hidden.new_zeros(0, len(hidden), 1), batch.tokens.new_zeros(0, len(hidden), 1)
            return hidden, torch.stack(self._logits), torch.stack(self._chosen)
        finally:
            self._listening, self._logits, self._chosen = False, [], []

    def _with_added(self, batch: MicroBatch, by_domain: bool) -> tuple[Tensor, Tensor, Tensor]:
        """As `_routed`, for added experts. Their routers are not trained, and so give no logits."""
        assigned = self._owned.int().argmax(1)[batch.domains]  # 0, for a domain that has no expert
        self._added[0].assignment.rows = rows_by_domain(self._added[0], assigned) if by_domain else None
        hidden = self.hidden_states(batch)
        chosen = torch.stack([assigned if by_domain else layer.chosen for layer in self._added])
        return hidden, hidden.new_zeros(0, len(hidden), 1), chosen[..., None]

    def _held_to_parent(self, hidden: Tensor, batch: MicroBatch, is_general: Tensor) -> tuple[Tensor, Tensor]:
        """As the head's loss, but on general text it is the divergence from the parent, which reads that text too."""
        loss, token_losses = self.parts.head(hidden, batch.labels.masked_fill(is_general, IGNORED))
        lengths = tuple(len(chunk) for chunk in is_general.cpu().split(batch.lengths) if chunk[0])
        # With no general text the parent reads one token, since under ZeRO-3 all ranks must call the same modules.
        tokens, labels, positions, domains = (values[is_general if lengths else slice(1)] for values in batch[:4])
        assignment = next(module.assignment for module in self.modules() if isinstance(module, AddedExperts))
        assignment.is_off = True
        try:
            with torch.no_grad(), compiled_kernels(False):
                parent = self.hidden_states(MicroBatch(tokens, labels, positions, domains, lengths or (1,)))
        finally:
            assignment.is_off = False
        if not lengths:
            return loss, token_losses
        rows = (is_general & (batch.labels != IGNORED)).nonzero()[:, 0]
        divergence = Head.of(self.config).divergence(self.parts.head, hidden[rows], parent[labels != IGNORED])
        return loss + divergence.sum(), token_losses.index_add(0, rows, divergence.detach().to(token_losses.dtype))

    def _extra_loss(self, name: str, outputs: TokenOutputs) -> Tensor:
        return self._extra_losses[name](outputs).float().where(outputs.domains != NO_DOMAIN, 0).sum()
