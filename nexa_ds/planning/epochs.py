"""How often a run reads its text, and which model and length suit a corpus."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nexa_ds.config import load_config
from nexa_ds.config.nexa_section import Batch, Nexa
from nexa_ds.dispatch.mixture import _Mixtures
from nexa_ds.model.sizes import model_sizes

MOST_EPOCHS = 4  # up to here, repeated text is nearly as good as new (Muennighoff et al., arXiv:2305.16264)
_TOKENS_PER_PARAMETER = 20  # of the active ones (Hoffmann et al., arXiv:2203.15556)
_SIZES = ("ultramax", "cot", "mini", "tiny")
_NAMES_SHOWN = 5
_ROUNDING = 1.1  # a resumed run counts what it has read in whole slots


class _Epochs(NamedTuple):
    overall: float
    by_domain: dict[str, float]


class _Suggestion(NamedTuple):
    config: str
    steps: int
    open_model: bool  # the corpus is too small to teach a useful model its language


def _tokens_by_step(batch: Batch, step: int) -> float:
    """The tokens in the steps up to `step`, with the batch's warm-up."""
    if not (ramp := batch.tokens_warmup):
        return batch.tokens * step
    ramped = min(step, ramp.steps)
    grown = (batch.tokens - ramp.start) * ramped * (ramped - 1) / (2 * ramp.steps)
    return ramp.start * ramped + grown + batch.tokens * (step - ramped)


def _epochs(
    nexa: Nexa,
    mixtures: _Mixtures,
    domains: Sequence[str],
    sizes: Sequence[int],
    step: int = 0,
    read: Sequence[float] = (),
) -> _Epochs:
    """The epochs at the run's end. `sizes` are the domains' training tokens, and `read` those taken by `step`."""
    taken = np.array(read or [0] * len(domains), float)
    for last in [*(first - 1 for first in mixtures.phases if first <= nexa.steps), nexa.steps]:
        if last > step:
            tokens = _tokens_by_step(nexa.batch, last) - _tokens_by_step(nexa.batch, step)
            taken += tokens * np.array(mixtures.at(last))
            step = last
    by_domain = {name: own / size for name, own, size in zip(domains, taken.tolist(), sizes, strict=True) if size}
    return _Epochs(float(taken.sum()) / sum(sizes), by_domain)


def _repetition_warning(epochs: _Epochs, repeat: Mapping[str, float]) -> str:
    """Name the domains that are read too often, beyond what `repeat` asks for."""
    limits = {name: MOST_EPOCHS * max(1, repeat.get(name, 1)) * _ROUNDING for name in epochs.by_domain}
    repeated = sorted(((count, name) for name, count in epochs.by_domain.items() if count > limits[name]), reverse=True)
    if not repeated:
        return ""
    names = ", ".join(f"{name} {count:,.1f} times" for count, name in repeated[:_NAMES_SHOWN])
    names += f", and {len(repeated) - _NAMES_SHOWN:,} more domains" * (len(repeated) > _NAMES_SHOWN)
    lighter = ", lower their weights in the mixture" * (len(repeated) < len(epochs.by_domain))
    return (
        f"Warning: text repeats more than {MOST_EPOCHS} times: {names}. Past that, a model gains little and starts to "
        f"memorise. Take fewer steps{lighter} or add text."
    )


def _suggestion(nexa: Nexa, epochs: _Epochs, name: str, has_source: bool, vocab_size: int) -> _Suggestion:
    """The largest shipped model that the text can feed, at its mixture, and its steps. A given model stays."""
    room = _tokens_by_step(nexa.batch, nexa.steps) * MOST_EPOCHS / max(epochs.by_domain.values())
    if not has_source:
        for name in _SIZES:
            nexa = load_config(name).nexa
            if _TOKENS_PER_PARAMETER * model_sizes(nexa.model, vocab_size).active <= room:
                break
    steps = max(1, int(room // nexa.batch.tokens))
    if name != _SIZES[-1] and not has_source:  # the recipe of the smallest is a demo's, and too short
        steps = min(steps, nexa.steps)
    return _Suggestion(name, steps, name == _SIZES[-1] and not has_source)
