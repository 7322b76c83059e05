"""One trial of the start-up check: a layer and the head, forward and backward, against stock `transformers` in fp32."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nexa_ds.batching.packing import MicroBatch, pack
from nexa_ds.cluster.precision import DTYPES
from nexa_ds.config.nexa_section import Model
from nexa_ds.corpus.chunks import make_chunk
from nexa_ds.engine.moe import adapt_layers
from nexa_ds.model.attention import attention_named
from nexa_ds.model.blocks import CompiledBlocks
from nexa_ds.model.build import expert_layers, stock_config, training_model
from nexa_ds.model.kernels import compiled_kernels, fuse_norms_and_rotation, prepare_compiler
from nexa_ds.model.objective import Objective
from nexa_ds.model.router import Router

# Relative to a gradient's norm. Rounding gives at most a quarter of this; a wrong mask or row gives several times more.
TOLERANCE = {"fp32": 0.01, "fp16": 0.02, "bf16": 0.08}
_LENGTHS = ([1, 300, 33, 140], [3])  # the second micro-batch leaves most experts without a token
_WINDOW = 100
# Experts begin in the first layer. A clip is left out, since rounding moves values across it and so changes gradients.
_IN_A_TRIAL = {"first_k_dense_replace": 0, "mlp_only_layers": [], "decoder_sparse_step": 1, "clip_qkv": None}
_MOST_OTHER_CHOICES = 0.1  # near ties between experts go either way


class KernelSet(NamedTuple):
    """One kernel for each key of `nexa.kernels`. The defaults are plain PyTorch, which needs no check."""

    attention: str = "sdpa"
    experts: str = "loop"
    fusion: str = "off"


def one_layer(model: Model) -> Model:
    """The model that a trial runs: one layer, with experts if any has them, and a window that its chunks outgrow."""
    changes: dict[str, Any] = {"num_hidden_layers": 1, "initializer_range": 0.02}
    if model.sliding_window:
        changes["sliding_window"] = _WINDOW
    if model.hf_config is None:
        return model.model_copy(update=changes)
    config = stock_config(model)
    own = {key: getattr(config, key)[:1] for key in ("layer_types", "no_rope_layers") if getattr(config, key, None)}
    own |= {key: value for key, value in _IN_A_TRIAL.items() if hasattr(config, key)}
    return model.model_copy(update=changes | {"hf_config": model.hf_config | own | changes, "added": None})


def run_trial(case: dict[str, Any]) -> str:
    """Return what is wrong with the case's kernels, or ""."""
    try:
        errors = _measure_errors(case)
    except Exception as error:  # an untested kernel may raise anything, and that fails it
        return first_line(error)
    limits = dict.fromkeys(errors, TOLERANCE[case["precision"]]) | {"the choice of experts": _MOST_OTHER_CHOICES}
    worst = max((name for name in errors if not errors[name] <= limits[name]), key=errors.__getitem__, default="")
    return worst and f"{worst} is off by {errors[worst]:.0%}"


def first_line(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:300].rstrip('.') if lines else 'no message'}"


def _measure_errors(case: dict[str, Any]) -> dict[str, float]:
    """The relative error of the loss and of each gradient, in the worse of two micro-batches."""
    kernels, device, shape = KernelSet(**case["kernels"]), torch.device(case["device"]), Model(**case["model"])
    if kernels.fusion != "off" and (obstacle := prepare_compiler(device)):
        raise RuntimeError(obstacle)
    plain = random_model(shape, device, DTYPES[case["precision"]]).float()
    blocks = CompiledBlocks() if kernels.fusion == "blocks" else None
    model = random_model(shape, device, DTYPES[case["precision"]])
    fast = with_kernels(model, kernels, max(_LENGTHS[0]), blocks, bool(blocks) and case.get("recompute", False))
    choices: list[Tensor] = []
    note_choices = fast.note_choices
    fast.note_choices = lambda chosen: (choices.append(chosen), note_choices(chosen))  # type: ignore
    errors: dict[str, float] = {}
    for wanted in _LENGTHS:
        lengths = [min(length, shape.position_limit or length) for length in wanted]
        # The first tests a length bucket's static graph, and the second the dynamic-shape graph.
        batch = micro_batch(lengths, shape, device, blocks if wanted == _LENGTHS[0] else None)
        weights = torch.tensor([1.0, 0, 0, 0], device=device)
        with compiled_kernels(kernels.fusion != "off", strict=True):
            loss, _ = fast(batch, torch.zeros(1, shape.num_experts, device=device), weights)
            ours = torch.autograd.grad(loss, list(fast.parameters()))
        plain_loss, other_choices = _plain_loss(plain, batch, lengths, choices[-1] if choices else None)
        theirs = torch.autograd.grad(plain_loss, list(plain.parameters()))
        found = {"the loss": _relative(loss, plain_loss, 0), "the choice of experts": other_choices}
        expected = dict(zip(dict(plain.named_parameters()), theirs, strict=True))
        floor = 1e-3 * max(float(gradient.norm()) for gradient in theirs)  # a single expert's router has none
        for (name, _), gradient in zip(fast.named_parameters(), ours, strict=True):
            found[f"the gradient of {name}"] = _relative(gradient, expected[name], floor)
        errors = {name: float(np.maximum(error, errors.get(name, 0))) for name, error in found.items()}
    return errors


def with_kernels(
    model: Any, kernels: KernelSet, longest: int, blocks: CompiledBlocks | None, recompute: bool | str = False
) -> Objective:
    """Set `model` up as training runs it. It needs no DeepSpeed engine, only DeepSpeed's layout of the experts."""
    experts = next((len(layer.mlp.experts.w1) for layer in expert_layers(model)), 1)
    owned = torch.ones(2, experts, dtype=torch.bool, device=model.device)
    objective = Objective(model, attention_named(kernels.attention, longest).bind, owned)
    adapt_layers(objective, recompute, kernels.experts, blocks)
    if kernels.fusion != "off":
        fuse_norms_and_rotation(objective.parts.decoder)
    return objective


def random_model(shape: Model, device: torch.device, dtype: torch.dtype) -> Any:
    """Build a model with fixed random weights, large enough for every part to affect the loss."""
    model, generator = training_model(shape, dtype, str(device)).to(device), torch.Generator(device).manual_seed(0)
    for param in model.parameters():
        values = torch.randn(param.shape, generator=generator, device=device)
        param.data.copy_(1 + values / 10 if param.ndim == 1 else values / param.shape[-1] ** 0.5)
    return model


def micro_batch(lengths: list[int], shape: Model, device: torch.device, blocks: CompiledBlocks | None) -> MicroBatch:
    random = np.random.default_rng(0)
    texts = [random.integers(shape.vocab_size or 0, size=length + 1) for length in lengths]
    chunks = [make_chunk(0, text, np.zeros(len(text), np.uint8), len(text) - 1) for text in texts]
    return pack(chunks, device, round_up=blocks.padded_length if blocks else None)


def _plain_loss(model: Any, batch: MicroBatch, lengths: list[int], chosen: Tensor | None) -> tuple[Tensor, float]:
    """Return the reference loss under the fast kernels' routing, and the fraction of routing choices that differ."""
    moe, differing = getattr(model.model.layers[0], "mlp", model), [batch.tokens.new_zeros(0, dtype=torch.bool)]

    def mix(given: Tensor, hidden: Tensor) -> Tensor:
        router = Router.of(model.config)
        own = router.route(moe.router, hidden[0])[2]
        differing.append((given[:, :, None] != own[:, None]).all(-1).flatten())
        logits, weights, _ = router.route(moe.router, hidden[0], given)
        weights = torch.zeros_like(logits).scatter(1, given, weights)
        inner = nn.functional.silu(hidden @ moe.experts.w1.mT) * (hidden @ moe.experts.w3.mT)
        out = ((inner * weights.T[..., None]) @ moe.experts.w2.mT).sum(0, keepdim=True)
        return out if moe.shared_experts is None else out + moe.shared_experts(hidden)

    model.config._attn_implementation = "eager"
    losses, start = [], 0
    for length in lengths:
        span, start = slice(start, start + length), start + length
        if chosen is not None:
            moe.forward = partial(mix, chosen[span])
        logits = model(batch.tokens[None, span], use_cache=False).logits[0]
        losses.append(nn.functional.cross_entropy(logits, batch.labels[span], reduction="sum"))
    flags = torch.cat(differing)
    return torch.stack(losses).sum(), float(flags.sum()) / max(100, len(flags))


def _relative(ours: Tensor, theirs: Tensor, floor: float) -> float:
    return float((ours.detach().float() - theirs.detach()).norm()) / max(float(theirs.detach().norm()), floor)
