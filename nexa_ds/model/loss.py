"""The LM head fused with cross-entropy, a block of tokens at a time, so the full logits are never materialised.

AMX has a kernel of its own, since there oneDNN multiplies at about half its rate when the left matrix is transposed or
has very long rows. So the logits are kept as [vocabulary, tokens], and the one matmul that sums over the vocabulary
takes it in panels. The softmax is never normalised: the smaller matrices beside it are scaled instead. Without AMX
the plain kernel is the faster.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nexa_ds.model.kernels import accumulate_, cross_entropy_, divergence_, fused, is_compiled
from nexa_ds.model.matmul import add_matmul_, matmul, wide_matrix
from nexa_ds.model.spec import BLOCK_LOGITS

_VOCABULARY_MULTIPLE = {"cpu": 1, "cuda": 64}  # tensor cores need aligned rows, which 50,257 logits are not
_PANEL = 2048  # the most vocabulary entries in a panel
_STRIP = 32  # vocabulary entries that are reduced at once: walking down a whole column would miss the cache
_has_amx = torch.cpu._is_amx_tile_supported


class Head(NamedTuple):
    """What a model does to its head's output: Granite scales it, and Gemma may cap it."""

    scale: float
    cap: float | None

    @classmethod
    def of(cls, config: Any) -> Self:
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, module: Any, hidden: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(hidden, module.weight, module.bias)
        logits = logits if self.scale == 1 else logits * self.scale
        return (logits / self.cap).tanh() * self.cap if self.cap else logits

    def loss(self, module: Any, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """As `head_loss`. With a cap or a bias, autograd takes the gradients, and recomputes each block's logits."""
        if not self.cap and module.bias is None:
            return head_loss(hidden if self.scale == 1 else hidden * self.scale, module.weight, labels)

        def block_losses(block: Tensor, targets: Tensor) -> Tensor:
            return torch.nn.functional.cross_entropy(self.logits(module, block).float(), targets, reduction="none")

        rows = _block_rows(hidden, module.weight)
        blocks = zip(hidden.split(rows), labels.split(rows), strict=True)
        losses = torch.cat([checkpoint(block_losses, *block, use_reentrant=False) for block in blocks])
        return losses.sum(), losses.detach()

    def divergence(self, module: Any, hidden: Tensor, teacher: Tensor) -> Tensor:
        """For each token, the KL divergence of what `hidden` predicts from what `teacher` does. The head is frozen."""
        rows, losses, gradients = _block_rows(hidden, module.weight), [], []
        with torch.no_grad():  # the gradient is taken here, while a block's logits exist
            for own, taught in zip(hidden.split(rows), teacher.split(rows), strict=True):
                logits = self.logits(module, own)
                slopes = 1 - (logits / self.cap).square() if self.cap else None
                losses.append(divergence_(logits, self.logits(module, taught)))
                gradients.append((logits if slopes is None else logits * slopes) @ module.weight)
        linear = (hidden.float() * torch.cat(gradients)).sum(-1) * self.scale
        return torch.cat(losses) + (linear - linear.detach())


def _block_rows(hidden: Tensor, weight: Tensor) -> int:
    return max(32, BLOCK_LOGITS["cpu" if hidden.is_cpu else "cuda"] // len(weight) // 32 * 32)


def head_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the summed cross-entropy, and each token's (detached).

    hidden is [tokens, width], weight [vocabulary, width] and labels [tokens].
    """
    if not hidden.is_cpu or weight.requires_grad or (rows := (labels >= 0).nonzero()[:, 0]).numel() in (0, len(labels)):
        return _HeadLoss.apply(hidden, weight, labels, torch.is_grad_enabled())
    # Prompts need no logits. A GPU computes them anyway, since finding those rows would make the host wait.
    loss, own = _HeadLoss.apply(hidden[rows], weight, labels[rows], torch.is_grad_enabled())
    return loss, own.new_zeros(len(labels)).index_copy(0, rows, own)


class _HeadLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while a block's logits exist. Backward only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        rows = _block_rows(hidden, weight)
        on_amx = hidden.is_cpu and hidden.dtype == torch.bfloat16 and _has_amx()
        if training and weight.requires_grad and on_amx and is_compiled():
            token_losses, *ctx.gradients = _by_columns(hidden, weight, labels, rows)
        else:
            token_losses, *ctx.gradients = _by_rows(hidden, weight, labels, rows, training)
        ctx.mark_non_differentiable(token_losses)
        return token_losses.sum(), token_losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden, grad_weight), ctx.gradients = ctx.gradients, None
        dtype = grad_hidden.dtype
        grad_weight = None if grad_weight is None else grad_weight.mul_(scale).to(dtype)
        return (grad_hidden.float() * scale).to(dtype), grad_weight, None, None


def _by_rows(
    hidden: Tensor, weight: Tensor, labels: Tensor, rows: int, training: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each token's cross-entropy and, if `training`, the gradients of their sum, `rows` tokens at a time."""
    vocabulary, multiple = len(weight), _VOCABULARY_MULTIPLE["cpu" if hidden.is_cpu else "cuda"]
    trains_weight = training and weight.requires_grad
    if padding := -vocabulary % multiple:  # its logits are 0, and so serve as their gradient
        weight = torch.nn.functional.pad(weight, (0, 0, 0, padding))
    losses, grad_hidden = [], torch.empty_like(hidden)
    grad_weight = torch.zeros_like(weight, dtype=torch.float32) if trains_weight else None
    space = wide_matrix(hidden, min(rows, len(hidden)), len(weight))
    for block, targets, grad in zip(hidden.split(rows), labels.split(rows), grad_hidden.split(rows), strict=True):
        logits = matmul(block, weight.T, space[: len(block)])
        losses.append(cross_entropy_(logits[:, :vocabulary], targets))
        if training:
            # From the loss, since a probability near 1 has lost its last digits in 16 bits.
            places = torch.arange(len(block), device=block.device), targets.clamp(min=0)
            logits[places] = torch.expm1(-losses[-1]).to(logits.dtype)
            matmul(logits, weight, grad)
        if grad_weight is not None:
            _add_product_(grad_weight, logits.T, block)
    return torch.cat(losses), grad_hidden, None if grad_weight is None else grad_weight[:vocabulary]


def _add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add to an fp32 sum, inside the matmul where that can be done. A GPU's plain path does without that ability."""
    if left.dtype == torch.float32:
        add_matmul_(total, left, right)
    elif is_compiled() and not left.is_cpu:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        accumulate_(total, left @ right)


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


@fused(1)
def _transposed(panels: Tensor) -> Tensor:
    return panels.mT.contiguous()


@fused(2)
def _strip_maxima(strips: Tensor) -> Tensor:
    return strips.float().amax(1)


@fused(2, 0)
def _exponentiate_(strips: Tensor, largest: Tensor) -> None:
    strips.copy_((strips.float() - largest).exp())


@fused(2)
def _strip_sums(strips: Tensor) -> Tensor:
    """Apart from `_exponentiate_`, since the compiler would keep an fp32 copy of the logits between the two."""
    return strips.float().sum(1)


@fused(0, 2, 0)
def _sum_panels_(out: Tensor, parts: Tensor, scale: Tensor) -> None:
    out.copy_(parts.float().sum(0).T * scale)
