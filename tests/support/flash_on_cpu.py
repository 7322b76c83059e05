"""Stands in for GPU hardware: PyTorch's FlashAttention operators, for CPU tensors. All above them is real."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _visible(lengths, earlier):
    chunk = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return (chunk[:, None] == chunk).tril().triu(-len(chunk) if earlier is None or earlier < 0 else -earlier)


def masked_attention(query, key, value, lengths, earlier=None):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
    return torch.einsum(
        "hqk,khd->qhd", scores.masked_fill(~_visible(lengths, earlier).to(query.device), -torch.inf).softmax(-1), value
    )


def _lengths(offsets, tokens, longest, causal):
    lengths = offsets.diff().tolist()
    assert causal and offsets.dtype == torch.int32 and sum(lengths) == tokens and max(lengths) <= longest
    return lengths


def _forward(query, key, value, offsets, _, longest, __, dropout, causal, *more, window_size_left=None, **options):
    lengths = _lengths(offsets, len(query), longest, causal or options.get("window_size_right") == 0)
    out = (
        masked_attention(query.float(), key.float(), value.float(), lengths, window_size_left)
        .to(query.dtype)
        .contiguous()
    )
    return out, torch.zeros(query.shape[1], len(query)), torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _backward(
    grad, query, key, value, out, lse, offsets, _, longest, __, dropout, causal, *more, window_size_left=None, **options
):
    """By hand, since autograd is off below the dispatcher."""
    causal = causal or options.get("window_size_right") == 0
    lengths, group = _lengths(offsets, len(query), longest, causal), query.shape[1] // key.shape[1]
    scale = query.shape[-1] ** -0.5
    g, q = (x.float().transpose(0, 1) for x in (grad, query))
    k, v = (x.float().repeat_interleave(group, 1).transpose(0, 1) for x in (key, value))
    shares = (q @ k.mT * scale).masked_fill(~_visible(lengths, window_size_left), -torch.inf).softmax(-1)
    scores = shares * (g @ v.mT - (g * (shares @ v)).sum(-1, keepdim=True)) * scale
    grads = [scores @ k, *(x.unflatten(0, (-1, group)).sum(1) for x in (scores.mT @ q, shares.mT @ g))]
    return tuple(x.transpose(0, 1).to(query.dtype).contiguous() for x in grads)


_library.impl("_flash_attention_forward", _forward, "CPU")
_library.impl("_flash_attention_backward", _backward, "CPU")
