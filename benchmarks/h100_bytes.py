"""Estimates of the bytes that a micro-batch moves on an H100, forward and backward in bf16. It needs no GPU.

Run it where PyTorch is a CUDA build. The optimizer is left out.
"""

import argparse
import re
from collections import Counter
from unittest.mock import patch

import torch
from absent_gpu import Traffic, own_kernels

from nexa_ds.batching.packing import MicroBatch
from nexa_ds.config import load_config
from nexa_ds.engine.kernel_trial import KernelSet, with_kernels
from nexa_ds.model.blocks import CompiledBlocks
from nexa_ds.model.build import training_model
from nexa_ds.model.kernels import compiled_kernels

_META, _SHOWN = torch.device("meta"), 16
_GROUPS = {"attention": r"^\w*(attn|attention)\w*$", "matmuls": r"^\w*(mm_?|matmul)$", "the rest": ""}


def report(name: str, tokens: int, experts: str) -> None:
    nexa, traffic = load_config(name, ["nexa.model.vocab_size=32768"]).nexa, Traffic()
    length, model = nexa.batch.seq_len, nexa.model
    ids = torch.empty(tokens, dtype=torch.long, device=_META)
    batch = MicroBatch(ids, ids.clone(), ids.clone(), ids.clone(), (length,) * (tokens // length))
    load, weights = torch.empty(model.num_hidden_layers, model.num_experts, device=_META), torch.empty(4, device=_META)
    torch._dynamo.reset()
    with traffic.compiling(), patch("nexa_ds.model.attention.to_device", torch.Tensor.to):
        stock = training_model(model, torch.bfloat16, _META.type).to(_META)
        objective = with_kernels(stock, KernelSet("varlen", experts, "blocks"), length, CompiledBlocks())
        with compiled_kernels(True, strict=True), traffic:
            objective(batch, load, weights)[0].backward()
    groups: dict[str, Counter[str]] = {group: Counter() for group in _GROUPS}
    for kernel, size in traffic.moved.items():
        groups[next(group for group, pattern in _GROUPS.items() if re.search(pattern, kernel))][kernel] = size
    own = own_kernels(model.hidden_size, model.moe_intermediate_size) if experts == "fused" else []
    print(f"{name}, {tokens:,} tokens: {traffic.compiled} kernels of Inductor's and {len(own)} of Nexa's compile.")
    print(f"{traffic.moved.total() / tokens / 1e3:8,.1f}  kB a token in all, as an estimate")
    for group, kernels in groups.items():
        print(f"{kernels.total() / tokens / 1e3:8,.1f}  {group}")
        for kernel, size in kernels.most_common(_SHOWN):
            print(f"  {size / tokens / 1e3:8,.1f}  {kernel[:110]}")


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("configs", nargs="*", default=["mini", "cot"])
    flags.add_argument("--tokens", type=int, default=65_536)
    flags.add_argument("--experts", choices=["fused", "grouped_mm"], default="fused")
    options = flags.parse_args()
    for config in options.configs:
        report(config, options.tokens, options.experts)
