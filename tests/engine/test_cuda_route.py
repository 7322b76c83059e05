"""The code that a GPU runs, on the `meta` device, under Triton's interpreter and on the CPU."""

import sys
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from types import SimpleNamespace

import flash_on_cpu
import numpy as np
import pytest
import torch
from helpers import ROOT, run
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

from nexa_ds.batching.packing import MicroBatch, pack
from nexa_ds.config import load_config
from nexa_ds.corpus.chunks import make_chunk
from nexa_ds.engine.clock import Clock
from nexa_ds.engine.kernel_trial import (
    KernelSet,
    _measure_errors,
    random_model,
    with_kernels,
)
from nexa_ds.engine.moe import experts_named
from nexa_ds.inference import kv_cache
from nexa_ds.model import attention, loss
from nexa_ds.model.blocks import CompiledBlocks
from nexa_ds.model.build import training_model
from nexa_ds.model.experts import routed_experts
from nexa_ds.model.flex_attention import chunk_mask
from nexa_ds.model.kernels import compiled_kernels
from nexa_ds.model.routing import router_losses
from nexa_ds.planning.memory import estimate_memory

CPU, META = torch.device("cpu"), torch.device("meta")
SMALL = {"hidden_size": 32, "moe_intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 401}


def batch_of(lengths, device, round_up=None):
    chunks = [make_chunk(0, np.arange(length) % 400, np.zeros(length, np.uint8), length) for length in lengths]
    *tensors, lengths = pack(chunks, CPU, round_up=round_up)
    return MicroBatch(*(tensor.to(device) for tensor in tensors), lengths)


def backward(objective, batch):
    config, device = objective.config, batch.tokens.device
    load = torch.zeros(config.num_hidden_layers, config.num_experts, device=device)
    objective(batch, load, torch.ones(4, device=device))[0].backward()


@pytest.mark.parametrize("name", ["mini", "cot"])
def test_a_micro_batch_makes_no_host_read(monkeypatch, name):
    """A `meta` tensor has no values, so any read of one raises."""
    monkeypatch.setattr(attention, "to_device", lambda tensor, device: tensor.to(device))
    nexa = load_config(name, ["nexa.model.vocab_size=50257"]).nexa

    def step(experts):
        model = training_model(nexa.model, torch.bfloat16, META.type).to(META)
        objective = with_kernels(model, KernelSet("varlen", experts), nexa.batch.seq_len, None)
        backward(objective, batch_of([2048, 1, 700, 33], META))
        return [param.grad.shape == param.shape for param in objective.parameters()]

    assert all(step("grouped_mm"))
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        step("loop")


@pytest.mark.parametrize("name", ["mini", "cot", "ultramax"])
def test_the_plan_covers_what_a_layer_keeps_for_its_backward_pass(monkeypatch, name):
    monkeypatch.setattr(attention, "to_device", lambda tensor, device: tensor.to(device))

    def per_token(layers):
        changes = ["nexa.model.vocab_size=512", "nexa.activation_checkpointing=false"]
        config = load_config(name, [*changes, f"nexa.model.num_hidden_layers={layers}"])
        model, saved = training_model(config.nexa.model, torch.bfloat16, META.type).to(META), set()
        objective = with_kernels(model, KernelSet("varlen", "grouped_mm"), 2048, None)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(x.untyped_storage()) or x, lambda x: x):
            objective.hidden_states(batch_of([2048] * 8, META))
        saved -= {param.untyped_storage() for param in model.parameters()}
        return np.array([sum(x.nbytes() for x in saved) / 16_384, estimate_memory(config, 1, "cuda", 2).per_token])

    kept, planned = per_token(2) - per_token(1)
    assert kept < planned < 1.3 * kept


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.04)])
def test_the_route_matches_stock_transformers(monkeypatch, precision, tolerance):
    monkeypatch.setitem(loss._VOCABULARY_MULTIPLE, "cpu", loss._VOCABULARY_MULTIPLE["cuda"])
    kernels = KernelSet("varlen", "grouped_mm")._asdict()
    errors = _measure_errors({"kernels": kernels, "model": SMALL, "precision": precision, "device": "cpu"})
    assert errors.pop("the choice of experts") < 0.05 and len(errors) == 15 and max(errors.values()) < tolerance


def check_grouped(kernel, tokens, experts, seed, dtype=torch.float32, tolerance=1e-5, size=16, width=24):
    torch.manual_seed(seed)
    chosen = torch.rand(tokens, experts).add(torch.randn(experts)).topk(min(2, experts)).indices  # some get none
    shapes = [(tokens, size), chosen.shape, (experts, width, size), (experts, size, width), (experts, width, size)]
    x, *rest = inputs = [(torch.randn(shape) / 3).to(dtype).requires_grad_() for shape in shapes]
    ours = experts_named(kernel)(x, chosen, *rest)
    plain = routed_experts(x.float(), chosen, *(tensor.float() for tensor in rest))
    grad = torch.randn_like(plain)
    for a, b in zip(*((out, *torch.autograd.grad(out, inputs, grad)) for out in (ours, plain)), strict=True):
        assert (a.float() - b.float()).norm() <= tolerance * b.float().norm()


@given(st.integers(1, 100), st.integers(1, 9), st.integers(0, 99))
def test_grouped_experts_take_any_routing(tokens, experts, seed):
    check_grouped("grouped_mm", tokens, experts, seed)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton; test_versions.py runs it where there is one")
def test_triton_experts_under_the_interpreter():
    if version("triton").startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter needs NumPy before 2.4")
    script = """if True:
        import importlib, torch, test_cuda_route
        from deepspeed.ops.triton_ops import _triton
        _triton._TRITON_AVAILABLE = True  # stands in for a GPU
        importlib.reload(importlib.import_module("deepspeed.ops.triton_ops.group_gemm_triton"))
        torch.use_deterministic_algorithms(True)  # DeepSpeed then leaves out its autotuning, which times kernels
        test_cuda_route.check_grouped("triton", 70, 5, 0)
        test_cuda_route.check_grouped("triton", 3, 4, 1, torch.float16, 3e-3)
        test_cuda_route.check_grouped("fused", 150, 3, 0, size=136, width=140)  # more than a tile each way
        test_cuda_route.check_grouped("fused", 3, 4, 1, torch.float16, 3e-3)
    """
    path = ":".join([str(ROOT / "tests/support"), *sys.path])
    run(sys.executable, "-c", script, env={"TRITON_INTERPRET": "1", "PYTHONPATH": path, "DS_ACCELERATOR": "cpu"})


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton; test_versions.py runs it where there is one")
def test_a_step_compiles_for_an_h100():
    script = """if True:
        import absent_gpu, h100_bytes
        h100_bytes.report("tiny", 4096, "fused")
        for kernel in absent_gpu.own_kernels(512, 448):  # on the tensor cores, and within an H100's shared memory
            assert "wgmma" in kernel.asm["ptx"] and kernel.metadata.shared <= 227 * 1024, kernel.name
    """
    printed = run(sys.executable, "-c", script, env={"PYTHONPATH": f"{ROOT}:{ROOT / 'benchmarks'}"}, timeout=600).stdout
    assert "6 of Nexa's compile" in printed and "swiglu_backward_matmul" in printed


@pytest.mark.parametrize("lengths", [[3], [128, 128], [700, 1, 40, 290], [5, 640, 123, 384], [20] * 30])
def test_flex_attentions_mask_skips_what_pytorchs_own_would(lengths):
    chunk = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    visible, ours, total = (chunk[:, None] == chunk).tril(), chunk_mask(lengths, CPU), sum(lengths)
    assert create_mask(ours.mask_mod, 1, 1, total, total, CPU)[0, 0].equal(visible)
    theirs = create_block_mask(lambda batch, head, query, key: visible[query, key], 1, 1, total, total, CPU)
    assert ours.to_dense().equal(theirs.to_dense()) and ours.shape == theirs.shape
    whole = total // 128  # PyTorch masks the queries past the end, which the kernel does itself
    counts = ours.full_kv_num_blocks[0, 0, :whole]
    assert counts.equal(theirs.full_kv_num_blocks[0, 0, :whole])
    for row, count in enumerate(counts):
        assert ours.full_kv_indices[0, 0, row, :count].equal(theirs.full_kv_indices[0, 0, row, :count])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_stays_within_chunks(monkeypatch):
    """Forward alone, which is all that PyTorch has of it on a CPU."""
    monkeypatch.setattr("nexa_ds.model.flex_attention._compiled", lambda: flex_attention)
    lengths, inputs = [130, 1, 40], [torch.randn(171, heads, 16) for heads in (4, 2, 2)]
    ours = attention.attention_named("flex").bind(lengths, CPU)(*inputs)
    torch.testing.assert_close(ours, flash_on_cpu.masked_attention(*inputs, lengths))


def test_a_block_is_one_graph_that_all_layers_and_nearby_lengths_share(monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend="eager", **options))
    shape, blocks = (
        load_config("tiny").nexa.model.model_copy(update=SMALL | {"num_hidden_layers": 3}),
        CompiledBlocks(),
    )
    monkeypatch.undo()
    model = training_model(shape, torch.bfloat16, CPU.type).to(CPU)
    for param in model.parameters():
        param.data.normal_(0, 0.1)
    objective, graphs = with_kernels(model, KernelSet("varlen", "grouped_mm"), 256, blocks), []
    objective.lm_head.forward = lambda hidden, labels: (hidden.sum(), labels * 0.0)
    torch._dynamo.reset()
    counters.clear()
    with compiled_kernels(True, strict=True):
        for lengths in ([256, 200, 40], [100] * 5, [7] * 70, [200, 50], [30] * 8):
            backward(objective, batch_of(lengths, CPU, blocks.padded_length))
            graphs.append(counters["stats"]["unique_graphs"])
        for lengths in ([60], [90, 3], [250, 90]):
            backward(objective, batch_of(lengths, CPU))
            graphs.append(counters["stats"]["unique_graphs"])
    assert not counters["graph_break"]
    assert graphs == [2, 2, 2, 3, 3, 4, 4, 4]  # the router's losses; two buckets; any other length


def blocks_without_code_generation(monkeypatch):
    """They are traced, and split into a forward and a backward graph as Inductor splits them."""
    with monkeypatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager_decomp_partition"))
        torch._dynamo.reset()
        return CompiledBlocks()


@pytest.mark.parametrize("architecture", ["qwen3_moe", "mixtral"])
def test_selective_recomputation_frees_the_experts_of_a_compiled_block(monkeypatch, architecture):
    changes = SMALL | {"moe_intermediate_size": 256, "architecture": architecture}
    shape = load_config("tiny").nexa.model.model_copy(update=changes)

    def kept_and_gradients(recompute):
        blocks, saved = blocks_without_code_generation(monkeypatch), set()
        model = random_model(shape, CPU, torch.float32)
        objective = with_kernels(model, KernelSet("varlen", "grouped_mm"), 256, blocks, recompute)
        objective.lm_head.forward = lambda hidden, labels: (hidden[:, 0].sum(), labels * 0.0)
        objective.router_losses = router_losses
        batch = batch_of([256, 200, 40], CPU, blocks.padded_length)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(x.untyped_storage()) or x, lambda x: x)
        with compiled_kernels(True, strict=True), hooks:
            backward(objective, batch)
        saved -= {param.untyped_storage() for param in model.parameters()}
        assert 2 * model.model.layers[0].mlp.experts.w1.nbytes not in {x.nbytes() for x in saved}  # w1 and w3, joined
        return sum(x.nbytes() for x in saved) / len(batch.tokens), [param.grad for param in model.parameters()]

    (whole, expected), (selective, gradients) = kept_and_gradients(False), kept_and_gradients("selective")
    experts = 4 * 2 * shape.num_experts_per_tok * shape.moe_intermediate_size  # bytes a token, of gate and up
    assert selective < min(experts, whole - experts)
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-4)


def test_attention_leaves_cudnn_out(monkeypatch):
    calls = []

    def note_call(query, key, *_, enable_gqa=False, **__):
        fused = torch.backends.cuda.mem_efficient_sdp_enabled() and query.shape[1] == key.shape[1] and not enable_gqa
        calls.append({"cudnn": torch.backends.cuda.cudnn_sdp_enabled(), "fused": fused})
        return query

    for module in (attention, kv_cache):
        monkeypatch.setattr(module, "scaled_dot_product_attention", note_call)
    query, key = torch.empty(3, 4, 1, 8, device=META), torch.empty(3, 2, 1, 8, device=META)
    memory, visible = torch.empty(1, 2, 3, 2, 9, 8, device=META), torch.empty(3, 1, 1, 6, device=META).bool()
    kv_cache._attend(SimpleNamespace(layer_idx=0), query, key, key, None, memory=memory, start=5, visible=visible)
    attention._sdpa(*(x.transpose(1, 2) for x in (query, key, key)))
    assert calls == [{"cudnn": False, "fused": True}] * 2 and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("new", [1, 5])
def test_cached_attention_on_a_gpu_equals_grouped_heads(new):
    torch.manual_seed(0)
    query, (keys, values) = torch.randn(3, new, 6, 8).transpose(1, 2), torch.randn(2, 3, 2, 11, 8)
    visible = torch.rand(3, 1, new, 11) < 0.7
    expected = torch.nn.functional.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)
    torch.testing.assert_close(kv_cache._attend_in_groups(query, keys, values, visible), expected)


@given(st.lists(st.integers(1, 300_000), max_size=60), st.sampled_from([1, 3, 8]))
def test_buckets_are_few_and_waste_little(sizes, parts):
    blocks = CompiledBlocks(parts)
    padded = [blocks.padded_length(size) for size in sizes]
    assert all(size <= length <= 1.08 * size + 128 * parts for size, length in zip(sizes, padded, strict=True))
    assert len({length for size, length in zip(sizes, padded, strict=True) if length != size}) <= 6


def test_waits_inside_an_overlapped_backward_pass_do_not_count_as_compute(monkeypatch):
    def phases(forward, backward):
        clock = Clock(CPU)
        clock.most_backward_to_forward = 2
        monkeypatch.setattr("time.perf_counter", iter([0, forward, forward, forward + backward]).__next__)
        for name in ("compute", "backward"):
            with clock.phase(name):
                pass
        monkeypatch.undo()
        return clock.collect()

    assert phases(2, 4) == {"compute": 6, "communication": 0}  # a straggler
    assert phases(1, 5) == {"compute": 3, "communication": 3}  # a rank that waits for it
