"""A run's length: how often it reads its text, and a recipe fitted to its corpus and its parent.

Only keys that the user has left to the recipe are fitted.
"""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nexa_ds.config import RunConfig, load_config
from nexa_ds.config.nexa_section import UNLABELLED, Batch, Nexa
from nexa_ds.corpus.conversations import longest_conversation
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.schedule import Mixtures, learned_domains
from nexa_ds.model.spec import model_sizes

MOST_EPOCHS = 4  # up to here, repeated text is nearly as good as new (Muennighoff et al., arXiv:2305.16264)
_TOKENS_PER_PARAMETER = 20  # of the active ones (Hoffmann et al., arXiv:2203.15556)
_SIZES = ("ultramax", "cot", "mini", "tiny")
_NAMES_SHOWN = 5
_ROUNDING = 1.1  # a resumed run counts what it has read in whole slots
STEPS, TOKENS, SEQ_LEN = "nexa.steps", "nexa.batch.tokens", "nexa.batch.seq_len"
RATE, EVERY, CONTEXT = "nexa.optimizer.lr", "nexa.eval.every", "nexa.model.max_position_embeddings"
FITTED_KEYS = (STEPS, TOKENS, SEQ_LEN, RATE, EVERY, CONTEXT)
_FEWEST_STEPS = 10  # to reach them, the batch shrinks
_FEWEST_EVALUATIONS, _MOST_EVALUATIONS = 4, 10  # that are added to catch the best step
_LONGEST_CHUNK, _MOST_GROWTH = 16_384, 4  # for conversations: in tokens, and as a multiple of the parent's context


class Epochs(NamedTuple):
    overall: float
    by_domain: dict[str, float]


class _Suggestion(NamedTuple):
    config: str
    steps: int
    open_model: bool  # the corpus is too small to teach a useful model its language


def tokens_by_step(batch: Batch, step: int) -> float:
    """The tokens in the steps up to `step`, with the batch's warm-up."""
    if not (ramp := batch.tokens_warmup):
        return batch.tokens * step
    ramped = min(step, ramp.steps)
    grown = (batch.tokens - ramp.start) * ramped * (ramped - 1) / (2 * ramp.steps)
    return ramp.start * ramped + grown + batch.tokens * (step - ramped)


def count_epochs(
    nexa: Nexa,
    mixtures: Mixtures,
    domains: Sequence[str],
    sizes: Sequence[int],
    step: int = 0,
    read: Sequence[float] = (),
) -> Epochs:
    """The epochs at the run's end. `sizes` are the domains' training tokens, and `read` those taken by `step`."""
    taken = np.array(read or [0] * len(domains), float)
    for last in [*(first - 1 for first in mixtures.phases if first <= nexa.steps), nexa.steps]:
        if last > step:
            tokens = tokens_by_step(nexa.batch, last) - tokens_by_step(nexa.batch, step)
            taken += tokens * np.array(mixtures.at(last))
            step = last
    counted = np.array([not (nexa.data.general_share and name == UNLABELLED) for name in domains]) * sizes
    by_domain = {
        name: own / size for name, own, size in zip(domains, taken.tolist(), counted.tolist(), strict=True) if size
    }
    return Epochs(float(taken[counted > 0].sum() / counted.sum()), by_domain)


def repetition_warning(epochs: Epochs, repeat: Mapping[str, float]) -> str:
    """Name the domains that are read too often, beyond what `repeat` asks for."""
    limits = {name: MOST_EPOCHS * max(1, repeat.get(name, 1)) * _ROUNDING for name in epochs.by_domain}
    repeated = sorted(((count, name) for name, count in epochs.by_domain.items() if count > limits[name]), reverse=True)
    if not repeated:
        return ""
    names = ", ".join(f"{name} {count:,.1f} times" for count, name in repeated[:_NAMES_SHOWN])
    names += f", and {len(repeated) - _NAMES_SHOWN:,} more domains" if len(repeated) > _NAMES_SHOWN else ""
    lighter = ", lower their weights in the mixture" if len(repeated) < len(epochs.by_domain) else ""
    return (
        f"Warning: text repeats more than {MOST_EPOCHS} times: {names}. Past that, a model gains little and starts to "
        f"memorise. Take fewer steps{lighter} or add text."
    )


def suggest_recipe(nexa: Nexa, epochs: Epochs, name: str, has_source: bool, vocab_size: int) -> _Suggestion:
    """The largest shipped model that the text can feed, at its mixture, and its steps. A given model stays."""
    room = tokens_by_step(nexa.batch, nexa.steps) * nexa.data.epochs / max(epochs.by_domain.values())
    if not has_source:
        for name in _SIZES:
            nexa = load_config(name).nexa
            if _TOKENS_PER_PARAMETER * model_sizes(nexa.model, vocab_size).active <= room:
                break
    steps = max(1, int(room // nexa.batch.tokens))
    if name != _SIZES[-1] and not has_source:  # the recipe of the smallest is a demo's, and too short
        steps = min(steps, nexa.steps)
    return _Suggestion(name, steps, name == _SIZES[-1] and not has_source)


def fitted(config: RunConfig, open_keys: Collection[str], corpus: Corpus, has_parent: bool) -> RunConfig:
    """The config of a new run on `corpus`. `open_keys` are those of FITTED_KEYS that the user has not set."""
    sizes = corpus.split("train", 1).tokens
    names, data = learned_domains(config.nexa, corpus.domains, sizes), config.nexa.data
    tokens = sum(sizes[corpus.domains.index(name)] for name in names) / (1 - data.general_share)  # of an epoch
    if has_parent and SEQ_LEN in open_keys:
        config = config.updated(_room_for(longest_conversation(corpus, names), config, open_keys))
    if STEPS in open_keys:
        config = config.updated(_length(tokens, config, TOKENS in open_keys, has_parent))
    nexa = config.nexa
    if EVERY in open_keys and (has_parent or STEPS in open_keys):
        every = max(
            1, round(tokens * data.epochs / _FEWEST_EVALUATIONS / nexa.batch.tokens), nexa.steps // _MOST_EVALUATIONS
        )
        config = config.updated({EVERY: min(nexa.eval.every, every)})
    return config


def _room_for(conversation: int, config: RunConfig, open_keys: Collection[str]) -> dict[str, Any]:
    """A sequence length that holds a conversation of so many tokens, as far as the model and the user's sizes allow."""
    batch, model = config.nexa.batch, config.nexa.model
    context = model.max_position_embeddings
    limits = [_LONGEST_CHUNK, model.position_limit, _MOST_GROWTH * context if CONTEXT in open_keys else context]
    limits += [
        None if TOKENS in open_keys else batch.tokens,
        batch.tokens_warmup.start if batch.tokens_warmup else None,
    ]
    limits += [batch.micro_tokens] if isinstance(batch.micro_tokens, int) else []
    seq_len = min(-(-conversation // 64) * 64, *filter(None, limits))
    if conversation <= batch.seq_len or seq_len <= batch.seq_len:
        return {}
    return {SEQ_LEN: seq_len, TOKENS: max(batch.tokens, seq_len), CONTEXT: max(context, seq_len)}


def _length(tokens: float, config: RunConfig, may_shrink: bool, has_parent: bool) -> dict[str, Any]:
    """The recipe's steps, or fewer if they would read the text too often. A parent reads all of it at least once."""
    batch, steps, most = config.nexa.batch, config.nexa.steps, config.nexa.data.epochs

    def steps_within(epochs: float) -> int:
        return bisect_right(range(1, 10**12), float(epochs * tokens), key=lambda step: tokens_by_step(batch, step))

    while may_shrink and not batch.tokens_warmup and steps_within(most) < _FEWEST_STEPS:
        if batch.tokens // 2 < batch.seq_len:
            break
        batch = batch.model_copy(update={"tokens": batch.tokens // 2})
    if has_parent:
        steps = max(steps, steps_within(1) + 1)
    # The rate ends at zero, so a single step would learn nothing.
    return {STEPS: max(2, min(steps, steps_within(most))), TOKENS: batch.tokens}
