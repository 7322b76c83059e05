"""Compare an attention kernel with plain, masked attention."""

import torch
from flash_on_cpu import masked_attention


def check_attention(bind, device, dtype, lengths, tolerance):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(lengths), heads, 16, device=device).to(dtype).requires_grad_() for heads in (4, 2, 2)]
    ours, plain = bind(lengths, device)(*inputs), masked_attention(*(x.float() for x in inputs), lengths)
    grad = torch.randn_like(plain)
    for a, b in zip(
        (ours, *torch.autograd.grad(ours, inputs, grad)),
        (plain, *torch.autograd.grad(plain, inputs, grad)),
        strict=True,
    ):
        assert (a.float() - b.float()).norm() <= tolerance * b.float().norm() + 1e-4
