"""Fit a recipe to its corpus and its parent. Only keys that the user has left to the recipe are fitted."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from typing import Any

from nexa_ds.config import RunConfig
from nexa_ds.corpus.long_prompts import longest_conversation
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.mixture import _mixtures
from nexa_ds.planning.epochs import MOST_EPOCHS, _tokens_by_step

STEPS, TOKENS, SEQ_LEN = "nexa.steps", "nexa.batch.tokens", "nexa.batch.seq_len"
RATE, EVERY, CONTEXT = "nexa.optimizer.lr", "nexa.eval.every", "nexa.model.max_position_embeddings"
FITTED_KEYS = (STEPS, TOKENS, SEQ_LEN, RATE, EVERY, CONTEXT)
_FEWEST_STEPS = 10  # to reach them, the batch shrinks
_MOST_EVALUATIONS = 10  # that are added to catch the best step
_LONGEST_CHUNK, _MOST_GROWTH = 16_384, 4  # for conversations: in tokens, and as a multiple of the parent's context


def fitted(
    config: RunConfig, open_keys: Collection[str], corpus: Corpus, has_parent: bool, known: Sequence[str] = ()
) -> RunConfig:
    """The config of a new run on `corpus`. `open_keys` are those of FITTED_KEYS that the user has not set."""
    sizes = corpus.split("train", 1).tokens
    mixtures = _mixtures(config.nexa, corpus.domains, sizes, known)
    is_used = [any(shares) for shares in zip(mixtures.base, *mixtures.phases.values(), strict=True)]
    tokens = sum(size for size, used in zip(sizes, is_used, strict=True) if used)
    if has_parent and SEQ_LEN in open_keys:
        names = [name for name, used in zip(corpus.domains, is_used, strict=True) if used]
        config = config.updated(_room_for(longest_conversation(corpus, names), config, open_keys))
    if STEPS in open_keys:
        config = config.updated(_length(tokens, config, TOKENS in open_keys, has_parent))
    nexa = config.nexa
    if EVERY in open_keys and (has_parent or STEPS in open_keys):
        every = max(1, round(tokens / nexa.batch.tokens), nexa.steps // _MOST_EVALUATIONS)
        config = config.updated({EVERY: min(nexa.eval.every, every)})
    return config


def _room_for(conversation: int, config: RunConfig, open_keys: Collection[str]) -> dict[str, Any]:
    """A sequence length that holds a conversation of so many tokens, as far as the model and the user's sizes allow."""
    batch, model = config.nexa.batch, config.nexa.model
    context = model.max_position_embeddings
    limits = [_LONGEST_CHUNK, model.sliding_window, _MOST_GROWTH * context if CONTEXT in open_keys else context]
    limits += [
        None if TOKENS in open_keys else batch.tokens,
        batch.tokens_warmup.start if batch.tokens_warmup else None,
    ]
    limits += [batch.micro_tokens] if isinstance(batch.micro_tokens, int) else []
    seq_len = min(-(-conversation // 64) * 64, *filter(None, limits))
    if conversation <= batch.seq_len or seq_len <= batch.seq_len:
        return {}
    return {SEQ_LEN: seq_len, TOKENS: max(batch.tokens, seq_len), CONTEXT: max(context, seq_len)}


def _length(tokens: int, config: RunConfig, may_shrink: bool, has_parent: bool) -> dict[str, Any]:
    """The recipe's steps, or fewer if they would read the text too often. A parent reads all of it at least once."""
    batch, steps = config.nexa.batch, config.nexa.steps

    def steps_within(epochs: int) -> int:
        return bisect_right(range(1, 10**12), float(epochs * tokens), key=lambda step: _tokens_by_step(batch, step))

    while may_shrink and not batch.tokens_warmup and steps_within(MOST_EPOCHS) < _FEWEST_STEPS:
        if batch.tokens // 2 < batch.seq_len:
            break
        batch = batch.model_copy(update={"tokens": batch.tokens // 2})
    if has_parent:
        steps = max(steps, steps_within(1) + 1)
    # The rate ends at zero, so a single step would learn nothing.
    return {STEPS: max(2, min(steps, steps_within(MOST_EPOCHS))), TOKENS: batch.tokens}
