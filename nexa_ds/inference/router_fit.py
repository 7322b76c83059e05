"""The router of added experts, in closed form. It takes forward passes of the parent, and no training.

In each layer it is a linear discriminant on the MLP's input x. Let G be the mean of x xᵀ over general text, g that
text's mean, and m a domain's. The domain's score is (m − g)ᵀ G⁻¹ (x − t), with t a point between g and m. Stock routers
have no bias, so the constant is written as a multiple of cᵀx, where c = G⁻¹g / (gᵀG⁻¹g) makes that close to 1 on any
text. A row depends on its own domain and on general text alone, so rows that were fitted apart can be compared.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nexa_ds.corpus.chunks import IGNORED, Chunk
from nexa_ds.model.build import decoder_layers
from nexa_ds.tokenizer.tokenizer import Tokenizer

_RIDGE = 0.01  # of G's mean diagonal
# Where t lies, from general text at 0 to the domain at 1. A domain varies more than general text in its own direction.
_THRESHOLD = 0.35
# The scores grow with the width. Scaled and shifted like this, general text has a small sigmoid, and any two domains
# that both score high have about the same.
_SCALE_TIMES_WIDTH, _SHIFT = 115, 4.0
# A study's experts are strong, so a small weight on other text already does harm. From g to m its score rises by this.
_SHARP_THRESHOLD, _SHARP_SPAN = 0.6, 10
_QUESTION, _REPLY = 24, 56  # tokens
_BATCH_TOKENS = 2048


class Sample(NamedTuple):
    """A text, of which the tokens from `first` on are counted."""

    tokens: list[int]
    first: int = 0


class Moments(NamedTuple):
    """Of the MLPs' inputs: means [layers, hidden] and, if asked for, mean products [layers, hidden, hidden]."""

    mean: Tensor
    products: Tensor


def as_used(texts: Sequence[list[int]], tokenizer: Tokenizer, context: int, counts_template: bool) -> list[Sample]:
    """The texts, and the opening of every third again as a short question and its reply, in the chat template.

    A domain's text and general text are wrapped alike, so that being a conversation speaks for neither. The template's
    own opening belongs to no domain.
    """
    opening, samples = _opening(tokenizer), list(texts)
    for text in texts[::3]:
        if len(text) > _QUESTION and _shared(text, opening) != opening[: max(1, len(opening))]:
            question = tokenizer.chat_ids([{"role": "user", "content": tokenizer.decode(text[:_QUESTION])}])
            samples.append(question + text[_QUESTION : _QUESTION + _REPLY])
    return [Sample(text[:context], 0 if counts_template else len(_shared(text, opening))) for text in samples]


def as_studied(chunks: Sequence[Chunk], tokenizer: Tokenizer, is_general: bool) -> list[Sample]:
    """A study's material is mostly conversations. Its general text is mostly plain, with half of those that it has.

    So being a conversation speaks for the expert, and little plain text reaches it. A question's first words do not
    tell its subject, and there the expert must learn by itself when to change nothing.
    """
    opening = _opening(tokenizer)
    if not is_general:
        return [Sample(text, len(_shared(text, opening))) for text in (chunk.tokens.tolist() for chunk in chunks)]
    plain, chats = ([one for one in chunks if (one.labels[0] == IGNORED) == is_chat] for is_chat in (False, True))
    return [Sample(chunk.tokens.tolist()) for chunk in plain + chats[::2]]


def _opening(tokenizer: Tokenizer) -> list[int]:
    return _shared(*(tokenizer.chat_ids([{"role": "user", "content": text}]) for text in ("A", "B")))


def _shared(first: list[int], second: list[int]) -> list[int]:
    return list(os.path.commonprefix([first, second]))  # type: ignore[type-var]


@torch.no_grad()
def measure(
    model: Any, samples: Sequence[Sample], with_products: bool, progress: Callable[[int, int], None]
) -> Moments:
    layers, size = decoder_layers(model), model.config.hidden_size
    sums = torch.zeros(len(layers), size, device=model.device)
    products = sums.new_zeros(len(layers), size, size if with_products else 0)
    total, all_tokens = 0, sum(len(sample.tokens) for sample in samples)

    def note(index: int, counted: Tensor, _: Any, inputs: tuple[Tensor]) -> None:
        x = inputs[0][counted].float()
        sums[index] += x.sum(0)
        if with_products:
            products[index].addmm_(x.T, x)

    for tokens, counted in _batches(samples, model.device):
        hooks = [
            layer.mlp.register_forward_pre_hook(partial(note, index, counted)) for index, layer in enumerate(layers)
        ]
        model.base_model(tokens, use_cache=False)
        for hook in hooks:
            hook.remove()
        total += int(counted.sum())
        progress(total, all_tokens)
    return Moments(sums / max(1, total), products.div_(max(1, total)))


def _batches(samples: Sequence[Sample], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Tokens [rows, length], padded at the end, where a causal model does not see it; and which of them count."""
    left = sorted(samples, key=lambda sample: -len(sample.tokens))
    while left:
        width = len(left[0].tokens)
        own, left = left[: (rows := max(1, _BATCH_TOKENS // width))], left[rows:]
        tokens = [sample.tokens + [0] * (width - len(sample.tokens)) for sample in own]
        counted = [[sample.first <= place < len(sample.tokens) for place in range(width)] for sample in own]
        yield torch.tensor(tokens, device=device), torch.tensor(counted, device=device)


def router_rows(general: Moments, domain: Moments) -> Tensor:
    """A domain's two rows in each layer, as [layers, 2, hidden].

    Where the domain has products of its own, as a study does, G is the mean of both, and the scores are sharp.
    """
    rows, is_sharp = [], bool(domain.products.numel())
    for layer, products in enumerate(general.products):
        g, m, products = general.mean[layer].double(), domain.mean[layer].double(), products.double()
        constant = _solve(products, g)
        constant /= constant @ g
        if is_sharp:
            direction = _solve((products + domain.products[layer]) / 2, m - g)
            threshold, scale = _SHARP_THRESHOLD, _SHARP_SPAN / float(direction @ (m - g))
        else:
            direction, threshold, scale = _solve(products, m - g), _THRESHOLD, _SCALE_TIMES_WIDTH / len(g)
        own = direction - direction @ (g + threshold * (m - g)) * constant
        rows.append(torch.stack([torch.zeros_like(own), own * scale]) - _SHIFT * constant)
    return torch.stack(rows).bfloat16().float().cpu()  # so that an export in bf16 routes the same


def _solve(products: Tensor, target: Tensor) -> Tensor:
    ridge = _RIDGE * products.diagonal().mean()
    return torch.linalg.solve(products.diagonal_scatter(products.diagonal() + ridge), target)
