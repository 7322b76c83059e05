"""A token embedding whose gradient is summed in fp32.

PyTorch adds each occurrence of a token to its row in the weights' own precision: always on a CPU, and in part on a GPU.
In bf16 a frequent token then loses much of its gradient.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding


class _SummedInFp32(nn.Embedding):
    def forward(self, tokens: Tensor) -> Tensor:
        """The same values as `nn.Embedding` gives, with no host sync.

        All occurrences of a token read one fp32 copy of its row, so their gradients meet there and are rounded once.
        """
        if self.weight.dtype == torch.float32 or not torch.is_grad_enabled():
            return super().forward(tokens)
        in_order = tokens.flatten().sort().values
        copies = super().forward(in_order).float()
        return embedding(torch.searchsorted(in_order, tokens), copies).to(self.weight.dtype)


def sum_gradient_in_fp32(module: nn.Module) -> None:
    """Change an embedding. A subclass, such as Gemma's with its scale, keeps its own forward pass around the lookup."""
    kind = type(module)
    if kind is nn.Embedding:
        module.__class__ = _SummedInFp32
    elif isinstance(module, nn.Embedding):
        module.__class__ = type(kind.__name__, (kind, _SummedInFp32), {})
