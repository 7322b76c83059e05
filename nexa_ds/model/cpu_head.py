"""The LM head's loss and gradients on a CPU in bf16, for compiled kernels.

With AMX, oneDNN multiplies at about half its rate when the left matrix is transposed or has very long rows. So the
logits are kept as [vocabulary, tokens], and the one matmul that sums over the vocabulary takes it in panels. The
softmax is never normalised: the smaller matrices beside it are scaled instead.
"""

import torch
from torch import Tensor

from nexa_ds.model.kernels import _fused, accumulate_

_PANEL = 2048  # the most vocabulary entries in a panel
_STRIP = 32  # vocabulary entries that are reduced at once: walking down a whole column would miss the cache


def _by_columns(hidden: Tensor, weight: Tensor, labels: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's cross-entropy, and the gradients of their sum for hidden and weight, `rows` tokens at a time."""
    vocabulary, panels = len(weight), -(-len(weight) // _PANEL)
    if padding := -vocabulary % (panels * _STRIP):
        weight = torch.nn.functional.pad(weight, (0, 0, 0, padding))
    losses, grad_hidden = [], torch.empty_like(hidden)
    grad_weight, product = torch.zeros_like(weight, dtype=torch.float32), torch.empty_like(weight)
    space = hidden.new_empty(len(weight) * min(rows, len(hidden)))
    transposed = _transposed(weight.unflatten(0, (panels, -1)))
    for block, targets, grad in zip(hidden.split(rows), labels.split(rows), grad_hidden.split(rows), strict=True):
        logits = torch.mm(weight, block.T, out=space[: len(weight) * len(block)].view(len(weight), -1))
        logits[vocabulary:] = -torch.inf
        places, strips = (targets.clamp(min=0), torch.arange(len(block))), logits.unflatten(0, (-1, _STRIP))
        picked, largest = logits[places], _strip_maxima(strips).amax(0)
        _exponentiate_(strips, largest)
        total, counted = _strip_sums(strips).sum(0), targets >= 0
        losses.append((total.log() + (largest - picked)) * counted)
        logits[places] = (torch.expm1(-losses[-1]) * total).to(logits.dtype)  # subtracts the label's 1 in fp32
        scale = (counted / total)[:, None]
        _sum_panels_(grad, torch.bmm(transposed, logits.unflatten(0, (panels, -1))), scale)
        accumulate_(grad_weight, torch.mm(logits, (block * scale).to(block.dtype), out=product))
    return torch.cat(losses), grad_hidden, grad_weight[:vocabulary]


@_fused(1)
def _transposed(panels: Tensor) -> Tensor:
    return panels.mT.contiguous()


@_fused(2)
def _strip_maxima(strips: Tensor) -> Tensor:
    return strips.float().amax(1)


@_fused(2, 0)
def _exponentiate_(strips: Tensor, largest: Tensor) -> None:
    strips.copy_((strips.float() - largest).exp())


@_fused(2)
def _strip_sums(strips: Tensor) -> Tensor:
    """Apart from `_exponentiate_`, since the compiler would keep an fp32 copy of the logits between the two."""
    return strips.float().sum(1)


@_fused(0, 2, 0)
def _sum_panels_(out: Tensor, parts: Tensor, scale: Tensor) -> None:
    out.copy_(parts.float().sum(0).T * scale)
