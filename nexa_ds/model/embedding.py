"""A token embedding whose gradient is summed in fp32.

PyTorch adds each occurrence of a token to its row in the weights' own precision: always on a CPU, and in part on a GPU.
In bf16 a frequent token then loses much of its gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding


def embed(module: Any, tokens: Tensor) -> Tensor:
    """The forward pass of an `nn.Embedding`, with the same values and no host sync.

    All occurrences of a token read one fp32 copy of its row, so their gradients meet there and are rounded once.
    """
    if module.weight.dtype == torch.float32 or not torch.is_grad_enabled():
        return embedding(tokens, module.weight)
    in_order = tokens.flatten().sort().values
    copies = embedding(in_order, module.weight).float()
    return embedding(torch.searchsorted(in_order, tokens), copies).to(module.weight.dtype)
