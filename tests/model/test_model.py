"""Nexa's kernels against plain PyTorch. The CUDA kernels are stood in for here, and run in test_gpu.py."""

import sys

import pytest
import torch
from attention_checks import check_attention
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence
from torch.nn.functional import cross_entropy

from nexa_ds.config.nexa_section import Routing
from nexa_ds.model import attention, kernels
from nexa_ds.model.loss import Head, head_loss
from nexa_ds.model.routing import assign_experts, expert_use
from nexa_ds.model.spec import BLOCK_LOGITS

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize("lengths", [[3], [5, 1, 31, 32, 33, 7], [130, 257, 129], [700, 40], [20] * 70])
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [("sdpa", torch.float32, 1e-5), ("blocked", torch.float32, 1e-5), ("blocked", torch.bfloat16, 0.02)],
)
def test_attention_stays_within_chunks(lengths, name, dtype, tolerance):
    check_attention(attention.attention_named(name).bind, CPU, dtype, lengths, tolerance)


def test_attention_keeps_memory_linear_in_length():
    def kept(length):
        sizes, inputs = [], [torch.randn(length, 2, 16, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            attention.choose_attention(CPU, torch.bfloat16).bind([length], CPU)(*inputs)
        return sum(sizes)

    assert kept(8192) == 2 * kept(4096) < kept(2048)


def test_attention_that_recomputes_its_probabilities():
    check_attention(attention.choose_attention(CPU, torch.bfloat16).bind, CPU, torch.bfloat16, [2100, 40], 0.02)


@pytest.fixture
def ampere(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    yield tmp_path / "flash_attn.py"
    sys.modules.pop("flash_attn", None)


def test_a_broken_flash_attn_falls_back_to_pytorch_s_kernel_and_says_so(ampere):
    ampere.write_text("raise ImportError('undefined symbol: _ZN3c104cuda')")
    chosen = attention.choose_attention(CUDA, torch.bfloat16)
    assert chosen.name == "PyTorch variable-length" and "undefined symbol" in chosen.reason
    check_attention(chosen.bind, CPU, torch.float32, [5, 9], 1e-5)


def test_flash_attn_is_used_when_it_imports(ampere):
    ampere.write_text(
        "from flash_on_cpu import masked_attention\n"
        "def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, "
        "dropout_p=0.0, causal=False):\n"
        "    assert causal and max_seqlen_q == max_seqlen_k == 9\n"
        "    return masked_attention(q, k, v, cu_seqlens_q.diff().tolist())\n"
    )
    chosen = attention.choose_attention(CUDA, torch.float16)
    assert "FlashAttention" in chosen.name and "SDPA" in attention.choose_attention(CUDA, torch.float32).name
    check_attention(chosen.bind, CPU, torch.float32, [5, 9], 1e-5)


def test_the_head_s_loss_in_blocks(monkeypatch):
    monkeypatch.setitem(BLOCK_LOGITS, "cpu", 32 * 50)
    monkeypatch.setitem(kernels._STRIP_LOGITS, "cpu", 7 * 50)
    inputs, labels = [torch.randn(size, 16, requires_grad=True) for size in (100, 50)], torch.randint(50, (100,))
    labels[::7] = -100
    ours, plain = head_loss(*inputs, labels)[0], cross_entropy(inputs[0] @ inputs[1].T, labels, reduction="sum")
    torch.testing.assert_close(
        (ours, *torch.autograd.grad(3 * ours, inputs)),
        (plain, *torch.autograd.grad(3 * plain, inputs)),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("head", [Head(1, None), Head(0.5, 3.0)])
def test_the_divergence_from_a_teacher_in_blocks(monkeypatch, head):
    monkeypatch.setitem(BLOCK_LOGITS, "cpu", 32 * 50)
    monkeypatch.setitem(kernels._STRIP_LOGITS, "cpu", 7 * 50)
    module, (teacher, hidden) = torch.nn.Linear(16, 50).requires_grad_(False), 4 * torch.randn(2, 100, 16)
    laws = (Categorical(logits=head.logits(module, one)) for one in (teacher, hidden.requires_grad_()))
    ours, plain, weights = head.divergence(module, hidden, teacher), kl_divergence(*laws), torch.rand(100)
    torch.testing.assert_close(*((one, torch.autograd.grad(one @ weights, hidden)) for one in (ours, plain)))


@pytest.mark.parametrize(
    ("vocabulary", "tokens", "spread"), [(64, 1, 1), (50, 100, 30), (4100, 65, 0.1), (4100, 70, 3)]
)
@pytest.mark.parametrize(("amx", "unused"), [(True, "_by_rows"), (False, "_by_columns")])
def test_the_compiled_cpu_head_is_within_a_rounding_of_the_plain_one(
    monkeypatch, vocabulary, tokens, spread, amx, unused
):
    monkeypatch.setitem(BLOCK_LOGITS, "cpu", 32 * vocabulary)
    torch.manual_seed(0)
    inputs = [(torch.randn(size, 16) * scale).bfloat16() for size, scale in ((tokens, spread), (vocabulary, 1))]
    inputs[0][:, 0], inputs[1][:, 0] = 4, -5  # lowers every logit, so that a padded one of 0 would show
    labels = torch.randint(vocabulary, (tokens,))
    labels[1::2] = (inputs[0] @ inputs[1].T).argmax(1)[1::2]
    labels[3::7] = -100

    def results(dtype, compiled):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        with kernels.compiled_kernels(compiled, strict=True):
            loss, losses = head_loss(*leaves, labels)
        return [x.float() for x in (losses, *torch.autograd.grad(3 * loss, leaves))]

    exact, plain = results(torch.float32, False), results(torch.bfloat16, False)
    monkeypatch.setattr("nexa_ds.model.loss._has_amx", lambda: amx)
    monkeypatch.delattr(f"nexa_ds.model.loss.{unused}")
    ours = results(torch.bfloat16, True)
    assert not ours[0][labels < 0].any() and not ours[1][labels < 0].any()
    for a, b, c in zip(ours, plain, exact, strict=True):
        assert (a - b).norm() < 0.01 * b.norm() and (a - c).norm() < (b - c).norm() + 2**-8 * c.norm()


@given(st.lists(st.floats(0.001, 1), min_size=2, max_size=50), st.sampled_from([4, 6, 8, 32]))
def test_every_domain_gets_experts_in_proportion_and_some_stay_general(weights, experts):
    names, shares = [f"d{index}" for index in range(len(weights))], [weight / sum(weights) for weight in weights]
    assigned, specialists = assign_experts(names, shares, experts, Routing()), experts - experts // 4
    assert all(
        assigned[name] and abs(len(assigned[name]) - share * specialists) <= 1
        for name, share in zip(names, shares, strict=True)
    )
    assert len({expert for own in assigned.values() for expert in own}) == specialists


def test_assignment_spreads_over_ranks_and_heeds_the_user():
    assigned = assign_experts(["a", "b", "c"], [1 / 3] * 3, 16, Routing())
    assert all(sorted(expert // 4 for expert in own) == [0, 1, 2, 3] for own in assigned.values())
    assigned = assign_experts(["a", "b", "unlabelled"], [1 / 3] * 3, 8, Routing(experts={"A": [7, 0]}))
    assert assigned["a"] == [0, 7] and not {0, 7} & set(assigned["b"]) and "unlabelled" not in assigned
    assert assign_experts(["a"], [1], 8, Routing()) == {}


def test_specialisation():
    assert expert_use({"a": [[9, 0, 0]], "b": [[0, 9, 0]]}) == {
        "specialisation": 1,
        "busiest_expert_load": 1.5,
        "dead_experts": [[0, 2]],
    }
    assert expert_use({"a": [[2, 4]], "b": [[1, 2]]})["specialisation"] == pytest.approx(0)
