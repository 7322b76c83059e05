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

from nexa_ds.model.build import decoder_layers
from nexa_ds.tokenizer.tokenizer import Tokenizer

_RIDGE = 0.01  # of G's mean diagonal
# Where t lies, from general text at 0 to the domain at 1. A domain varies more than general text in its own direction.
_THRESHOLD = 0.35
# The scores grow with the width. Scaled and shifted like this, general text has a small sigmoid, and any two domains
# that both score high have about the same.
_SCALE_TIMES_WIDTH, _SHIFT = 115, 4.0
_QUESTION, _REPLY = 24, 56  # tokens
_BATCH_TOKENS = 2048


class Sample(NamedTuple):
    """A text, of which the tokens from `first` on are counted."""

    tokens: list[int]
    first: int = 0


class Moments(NamedTuple):
    """Of the MLPs' inputs: means [layers, hidden] and, for general text, mean products [layers, hidden, hidden]."""

    mean: Tensor
    products: Tensor


def as_used(texts: Sequence[list[int]], tokenizer: Tokenizer, context: int, counts_template: bool) -> list[Sample]:
    """The texts, and the opening of every third again as a short question and its reply, in the chat template.

    A domain's text and general text are wrapped alike, so that being a conversation speaks for neither. The template's
    own opening belongs to no domain.
    """
    opening = _shared(*(tokenizer.chat_ids([{"role": "user", "content": text}]) for text in ("A", "B")))
    samples = list(texts)
    for text in texts[::3]:
        if len(text) > _QUESTION and _shared(text, opening) != opening[: max(1, len(opening))]:
            question = tokenizer.chat_ids([{"role": "user", "content": tokenizer.decode(text[:_QUESTION])}])
            samples.append(question + text[_QUESTION : _QUESTION + _REPLY])
    return [Sample(text[:context], 0 if counts_template else len(_shared(text, opening))) for text in samples]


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


def router_rows(general: Moments, means: Tensor) -> Tensor:
    """From each domain's `means` [domains, layers, hidden], its two rows as [domains, layers, 2, hidden]."""
    rows = []
    for layer, products in enumerate(general.products):
        g, m, products = general.mean[layer].double(), means[:, layer].double(), products.double()
        products.diagonal().add_(_RIDGE * products.diagonal().mean())
        solved = torch.linalg.solve(products, torch.cat([g[None], m - g]).T).T
        constant, directions = solved[0] / (solved[0] @ g), solved[1:]
        own = directions - (directions * (g + _THRESHOLD * (m - g))).sum(1, keepdim=True) * constant
        rows.append(torch.stack([torch.zeros_like(own), own * _SCALE_TIMES_WIDTH / len(g)], 1) - _SHIFT * constant)
    return torch.stack(rows, 1).bfloat16().float().cpu()  # so that an export in bf16 routes the same
