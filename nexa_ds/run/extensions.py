"""The user's own optimizer, loss terms and evaluations, as `Trainer` takes them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from nexa_ds.config import RunConfig
from nexa_ds.errors import InputError
from nexa_ds.model.objective import TokenOutputs
from nexa_ds.model.routing import TERMS
from nexa_ds.optim.external import ExternalOptimizer
from nexa_ds.terminal import say

Scorer = Callable[[Iterable[tuple[str, str]]], list[float]]  # from (prompt, completion) pairs to log-likelihoods


class Extensions:
    """Checks a Trainer's `optimizer`, `extra_losses` and `evaluations`, and names them in the run's recipe."""

    def __init__(
        self, optimizer: Callable[..., Any] | None, extra_losses: Mapping[str, Any], evaluations: Mapping[str, Any]
    ) -> None:
        for argument, given in (("extra_losses", extra_losses), ("evaluations", evaluations)):
            if not isinstance(given, Mapping) or not all(isinstance(k, str) and callable(given[k]) for k in given):
                raise InputError(f'{argument} is {given!r}. Pass functions by name, as {{"name": function}}.')
        for name in extra_losses:
            if not name.endswith("_loss") or name in (*TERMS, "val_loss"):
                raise InputError(f"An extra loss cannot be logged as {name!r}. Choose a new name that ends in _loss.")
        self.optimizer = None if optimizer is None else ExternalOptimizer(optimizer)
        self.extra_losses = {name: _CheckedLoss(name, extra_losses[name]) for name in sorted(extra_losses)}
        self.evaluations = dict(evaluations)

    def recorded_in(self, config: RunConfig) -> RunConfig:
        """Return `config` with the names of the code that changes what is learned, so that a resume compares them."""
        nexa, optimizer = config.nexa, self.optimizer.description if self.optimizer else ""
        missing = [name for name in nexa.extra_losses if name not in self.extra_losses]
        if nexa.optimizer.external and not optimizer:
            missing.append(nexa.optimizer.external)
        if missing:
            raise InputError(
                f"The config names {', '.join(missing)}, which is not part of Nexa. Pass it to Trainer in Python, "
                "or remove nexa.optimizer.external and nexa.extra_losses."
            )
        return config.updated({"nexa.optimizer.external": optimizer, "nexa.extra_losses": list(self.extra_losses)})


class _CheckedLoss:
    """A user's loss term. It must give a value for each token, and its first training call is checked further."""

    def __init__(self, name: str, term: Callable[[TokenOutputs], torch.Tensor]) -> None:
        self._name, self._term, self._is_checked = name, term, False

    def __call__(self, outputs: TokenOutputs) -> torch.Tensor:
        values = self._term(outputs)
        if not isinstance(values, torch.Tensor) or values.shape != outputs.tokens.shape:
            found = f"shape {list(values.shape)}" if isinstance(values, torch.Tensor) else f"a {type(values).__name__}"
            raise InputError(
                f"{self._name} returned {found} for {len(outputs.tokens)} tokens. Return a tensor with one value a "
                "token: a mean or a sum over the micro-batch would depend on how the batch is split."
            )
        if torch.is_grad_enabled() and not self._is_checked:
            self._is_checked = True
            if not values.requires_grad:
                say(f"nexa: Warning: {self._name} has no gradient, so it is logged but changes nothing.")
            if self._depends_on_other_tokens(outputs, values):
                say(
                    f"nexa: Warning: a token's {self._name} depends on other tokens or on chance, so the run will "
                    "differ between layouts. Compute each value from that token alone."
                )
        return values

    @torch.no_grad()
    def _depends_on_other_tokens(self, outputs: TokenOutputs, values: torch.Tensor) -> bool:
        hidden, logits, tokens, labels, domains = outputs
        some = slice(None, None, 3)
        again = self._term(TokenOutputs(hidden[some], logits[:, some], tokens[some], labels[some], domains[some]))
        rounding = max(1e-4, 4 * torch.finfo(hidden.dtype).eps)
        return bool((again.float() - values[some].float()).norm() > rounding * values[some].float().norm())


def measure_probe(name: str, evaluation: Callable[[Scorer], float], score: Scorer) -> float:
    value = evaluation(score)
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"The evaluation {name!r} returned {value!r:.80}. Return one number.") from None
