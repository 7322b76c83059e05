"""The user's own optimizer, loss terms and evaluations, as `Trainer` takes them."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from nexa_ds.config import RunConfig, parse_config
from nexa_ds.corpus.chunks import IGNORED, Chunk
from nexa_ds.errors import InputError
from nexa_ds.keys import key64
from nexa_ds.model.objective import TokenOutputs
from nexa_ds.model.routing import TERMS
from nexa_ds.optim.external import ExternalOptimizer
from nexa_ds.run.validation import log_likelihoods
from nexa_ds.terminal import say

if TYPE_CHECKING:
    from nexa_ds.run.run import Run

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
        if missing := missing + [nexa.optimizer.external] * bool(nexa.optimizer.external and not optimizer):
            raise InputError(
                f"The config names {', '.join(missing)}, which is not part of Nexa. Pass it to Trainer in Python, "
                "or remove nexa.optimizer.external and nexa.extra_losses."
            )
        names = {"nexa.optimizer.external": optimizer, "nexa.extra_losses": list(self.extra_losses)}
        return parse_config(config.model_dump(), [f"{key}={json.dumps(value)}" for key, value in names.items()])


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


def run_scorers(run: "Run", pairs: Iterable[tuple[str, str]]) -> list[float]:
    """Return each completion's log-likelihood after its prompt. The ranks share the work, and all get the result."""
    tokenizer, nexa, team = run.start.corpus.tokenizer, run.start.config.nexa, run.opened.world.team
    chunks = []
    for pair in pairs:
        if isinstance(pair, str) or len(pair) != 2 or not all(isinstance(text, str) for text in pair):
            raise InputError(f"score takes a list of (prompt, completion) pairs of text, and got {pair!r:.80} in it.")
        prompt, whole = tokenizer.prompt_ids(pair[0]), tokenizer.prompt_ids(pair[0] + pair[1])
        # Encoded alone, a completion can gain a space that the text does not have.
        tokens = np.array(
            whole if pair[0] and whole[: len(prompt)] == prompt else prompt + tokenizer.encode(pair[1]), np.int32
        )
        if len(tokens) > nexa.batch.seq_len:
            raise InputError(
                f"The pair that begins {pair[0][:40]!r} has {len(tokens):,} tokens, and nexa.batch.seq_len is "
                f"{nexa.batch.seq_len:,}. Shorten it."
            )
        labels = np.full_like(tokens, IGNORED)
        labels[len(prompt) - 1 : -1] = tokens[len(prompt) :]
        chunks.append(Chunk(0, tokens, labels, np.zeros(len(tokens), np.uint8)))
    if len(set(team.gather(key64([chunk.labels.tolist() + chunk.tokens.tolist() for chunk in chunks])))) > 1:
        raise InputError("The ranks gave score different pairs. Give each the same list, in the same order.")
    return log_likelihoods(run, chunks) if chunks else []
