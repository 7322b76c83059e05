"""Fused element-wise kernels. Each runs eagerly, or is compiled once for any number of tokens."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_STRIP_LOGITS = {"cpu": 2**19, "cuda": 2**24}
_use_compiled = False


def fused(*token_dims: int | None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile a function while compilation is on. `token_dims` gives each argument's one dynamic dimension."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = cache(lambda: torch.compile(function))

        @wraps(function)
        def run(*arguments: Any) -> Any:
            if torch.compiler.is_compiling() or not _use_compiled or arguments[0].shape[token_dims[0]] < 2:
                return function(*arguments)
            for argument, dim in zip(arguments, token_dims, strict=False):
                if dim is not None:
                    torch._dynamo.maybe_mark_dynamic(argument, dim)
            return compiled()(*arguments)

        return run

    return decorate


@fused(0)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm of x [tokens, width], computed in fp32."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


@fused(0, 0, 0)
def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE. x is [tokens, heads, head size]; cos and sin are [tokens, head size]."""
    halves = x.unflatten(-1, (2, -1))
    signs = torch.arange(2, device=x.device).view(2, 1) * 2 - 1
    return (x * cos[:, None] + (halves.flip(-2) * signs).flatten(-2) * sin[:, None]).to(x.dtype)


@fused(0, 0, 0)
def swiglu(gate: Tensor, up: Tensor, row_weights: Tensor) -> Tensor:
    """SwiGLU of gate and up [rows, width], scaled by each row's router weight."""
    return (torch.nn.functional.silu(gate.float()) * up * row_weights[:, None]).to(gate.dtype)


@fused(0, 0, 0, 0)
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor, row_weights: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of `swiglu` for gate, up and the router weights, and its recomputed output."""
    dtype, gate, up, weights = gate.dtype, gate.float(), up.float(), row_weights[:, None]
    sigmoid = torch.sigmoid(gate)
    silu, weighted = gate * sigmoid, grad * weights
    product = silu * up
    grad_gate = weighted * up * (sigmoid + silu * (1 - sigmoid))
    return grad_gate.to(dtype), (weighted * silu).to(dtype), (grad * product).sum(-1), (product * weights).to(dtype)


def cross_entropy_(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each row's cross-entropy, and overwrite the logits with their softmax. Both are 0 for a negative label.

    The softmax is the loss's gradient, once the caller subtracts 1 at the label.
    """
    if not _use_compiled and len(logits) > (rows := _strip_rows(logits)):
        return torch.cat(list(map(cross_entropy_, logits.split(rows), labels.split(rows))))
    counted, picked = labels >= 0, logits[torch.arange(len(labels), device=labels.device), labels.clamp(min=0)].float()
    if not _use_compiled:
        log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
        normaliser = logits[:, 0] - log_probabilities[:, 0]
        logits.copy_(log_probabilities.exp_().mul_(counted[:, None]))
    else:
        normaliser = _to_probabilities_(logits, counted.float())
    return (normaliser - picked) * counted


def divergence_(logits: Tensor, taught: Tensor) -> Tensor:
    """Return each row's KL divergence from `taught`, and overwrite the logits with its gradient."""
    if len(logits) > (rows := _strip_rows(logits)):
        return torch.cat(list(map(divergence_, logits.split(rows), taught.split(rows))))
    own, wanted = (one.log_softmax(-1, dtype=torch.float32) for one in (logits, taught))
    shares = wanted.exp()
    losses = wanted.sub_(own).mul_(shares).sum(-1)
    logits.copy_(own.exp_().sub_(shares))
    return losses


def _strip_rows(logits: Tensor) -> int:
    """How many rows to take through uncompiled passes at once. Their fp32 copies then fit a CPU's cache."""
    return max(1, _STRIP_LOGITS["cpu" if logits.is_cpu else "cuda"] // logits.shape[1])


@fused(0, 0)
def _to_probabilities_(logits: Tensor, counted: Tensor) -> Tensor:
    """Returns each row's log-sum-exp. As one kernel, it finds the row in the cache when it comes to overwrite it."""
    normaliser = logits.float().logsumexp(-1)
    logits.copy_((logits.float() - normaliser[:, None]).exp() * counted[:, None])
    return normaliser


@fused(0, 0)
def accumulate_(total: Tensor, part: Tensor) -> None:
    """Add `part` to `total` in place. When compiled, this needs no upcast copy of `part`."""
    total.add_(part)


def use_compiled(wanted: bool) -> None:
    """Switch this module's kernels between compiled and eager, for the whole process."""
    global _use_compiled
    _use_compiled = wanted


def is_compiled() -> bool:
    return _use_compiled


@contextmanager
def compiled_kernels(wanted: bool, strict: bool = False) -> Iterator[None]:
    """Compile kernels within this context, if `wanted`. One that fails to compile runs eagerly, unless `strict`."""
    with ExitStack() as stack:
        if wanted:
            from torch._functorch import config as autograd  # noqa: PLC2701
            from torch._inductor import config as inductor  # noqa: PLC2701

            stack.enter_context(torch._dynamo.config.patch(suppress_errors=not strict, recompile_limit=64))
            # A lazily compiled backward pass could fail when it is too late to fall back to eager.
            stack.enter_context(autograd.patch(force_non_lazy_backward_lowering=True))  # type: ignore[attr-defined]
            settings = {
                "compile_threads": 1,  # a pool of compiler processes could outlive a killed rank
                "cpp.dynamic_threads": True,  # so that the code does not depend on the first batch's size
            }
            stack.enter_context(inductor.patch(settings))
        stack.callback(use_compiled, _use_compiled)
        use_compiled(wanted)
        yield


def compile_failures() -> set[tuple[str, str, str]]:
    """The compilations of this process that have failed: each one's id, its function's name, and the cause."""
    return {
        (str(one.compile_id), str(one.co_name).strip("_"), " ".join(str(one.fail_reason).split())[:200])
        for one in torch._dynamo.utils.get_compilation_metrics()
        if re.search("Inductor|Backend|Internal", one.fail_type or "")  # the others are breaks in a graph
    }


def missing_build_tools(device: torch.device) -> str:
    """Return what Triton and `torch.compile` lack on this machine, or ""."""
    compiler = os.environ.get("CC", "gcc") if device.type == "cuda" else os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        return f"{compiler} is not installed"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h is not installed (Debian has it in python3-dev)"
    return ""


def prepare_compiler(device: torch.device) -> str:
    """Test `torch.compile` on a small kernel. Returns why it cannot be used, or ""."""
    if missing := missing_build_tools(device):
        return missing
    try:
        with compiled_kernels(True, strict=True):
            swiglu(*torch.ones(2, 64, 8, device=device), torch.ones(64, device=device))
    except RuntimeError as error:
        return f"a trial failed: {str(error).strip().splitlines()[0]}"
    return ""


def fuse_norms_and_rotation(model: Any) -> None:
    """Route a stock decoder's RMS norms and RoPE through the kernels above, where those compute the same."""
    for module in model.modules():
        if hasattr(module, "variance_epsilon") and _is_plain_norm(module.__class__):
            replace_forward(module, _norm)
    modeling: Any = sys.modules[type(model).__module__]
    modeling.apply_rotary_pos_emb = _fused_rotation(modeling.__name__)  # transformers offers no hook for it


@cache
def _is_plain_norm(kind: Any) -> bool:
    module, x = kind(8), torch.arange(16.0).view(2, 8).cos()
    module.weight.data = torch.arange(8.0)
    with compiled_kernels(False):
        return torch.allclose(module(x), _norm(module, x))


def _norm(module: Any, x: Tensor) -> Tensor:
    return rms_norm(x.flatten(0, -2), module.weight, module.variance_epsilon).view_as(x)


@cache
def _fused_rotation(modeling: str) -> Callable[..., Any]:
    """A replacement for the function that applies RoPE in this module of `transformers`. Partial RoPE keeps that."""
    stock = sys.modules[modeling].apply_rotary_pos_emb

    def rotate_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        if not _use_compiled or cos.shape[-1] != query.shape[-1]:
            return stock(query, key, cos, sin)
        return [
            _rotate(x.squeeze(0).transpose(0, 1), cos[0], sin[0]).transpose(0, 1).unsqueeze(0) for x in (query, key)
        ]

    x, cos, sin = torch.arange(24.0).cos().view(3, 1, 1, 8)
    with compiled_kernels(False):
        agrees = torch.allclose(stock(x[None], x[None], cos, sin)[0][0], _rotate(x, cos[0], sin[0]))
    return rotate_both if agrees else stock


def replace_forward(module: Any, forward: Callable[..., Any]) -> None:
    """Override `forward` through a subclass: a method set on each instance would compile one graph per layer."""
    module.__class__ = _subclass(module.__class__, forward)


@cache
def _subclass(kind: type, forward: Callable[..., Any]) -> type:
    return type(kind.__name__, (kind,), {"forward": forward})
