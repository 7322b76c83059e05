"""Muon and Azure Sky V2: the update, its sharding over ranks, and whole runs against plain PyTorch."""

import copy
import json
import math
import sys

import plain
import pytest
import torch
from data_order import plan_step
from helpers import ROOT, SMALL, assert_identical, assert_same_run, events, finish, log, start_ranks, state
from hypothesis import given
from hypothesis import strategies as st

from nexa_ds import AzureSky, Trainer
from nexa_ds.config import parse_config
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.order import Position, Shuffled
from nexa_ds.optim.muon import _share_out, orthogonalised
from nexa_ds.optim.schedule import learning_rate

OPTIMIZERS = {
    "muon": {"nexa.optimizer.name": "muon"},
    "v2": {"nexa.optimizer.name": "azure_sky", "nexa.optimizer.temperature": 0.3, "nexa.optimizer.noise": "weights"},
}


@pytest.fixture(scope="module")
def recipe(home):
    """The small model, with today's `tiny` as its recipe."""
    (home / "v2.yaml").write_text(SMALL.replace("tiny-v1", "tiny"))
    return home / "v2.yaml"


@pytest.mark.parametrize("shape", [(3, 16, 48), (48, 16), (2, 2, 40, 8)])
def test_each_matrix_keeps_its_singular_vectors_and_gets_unit_size(shape):
    torch.manual_seed(0)
    matrices = torch.randn(shape) * torch.logspace(-6, 2, math.prod(shape[:-2])).view(*shape[:-2], 1, 1)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalised(matrices) @ right.mT / max(shape[-2:]) ** 0.5
    values = core.diagonal(dim1=-2, dim2=-1)
    assert 0.65 < values.min() < values.max() < 1.25 and (core - values.diag_embed()).abs().max() < 1e-4
    assert not orthogonalised(torch.zeros(shape)).any()


def test_in_plain_pytorch_it_is_torch_s_muon_on_each_expert_and_adamw_on_vectors():
    torch.manual_seed(0)
    experts, bias = torch.randn(3, 24, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    first, twins = experts.detach().clone(), [one.detach().clone().requires_grad_() for one in (*experts, bias)]
    ours = AzureSky([experts, bias], lr=0.1, weight_decay=0.1, temperature=0, base="muon")
    theirs = [
        torch.optim.Muon(twins[:3], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(twins[3:], lr=0.1, weight_decay=0.1),
    ]
    for step in range(6):
        experts.grad, bias.grad = torch.randn_like(experts), torch.randn_like(bias)
        for twin, gradient in zip(twins, (*experts.grad, bias.grad), strict=True):
            twin.grad = gradient.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
        if step == 2:
            saved, ours = copy.deepcopy(ours.state_dict()), AzureSky([experts, bias])
            ours.load_state_dict(saved)
    assert (experts - torch.stack(twins[:3])).norm() < 0.02 * (experts - first).norm()  # torch iterates in bf16
    assert torch.equal(bias, twins[3])
    with pytest.raises(ValueError, match="base must be adamw or muon"):
        AzureSky([bias], base="sgd")


def test_noise_shaped_by_the_update_is_in_proportion_to_it():
    def step(temperature):
        param = torch.zeros(200_000, requires_grad=True)
        param.grad = torch.arange(len(param)).float() % 2
        AzureSky([param], lr=0.01, temperature=temperature, noise="update").step()
        return param.detach()

    noise = step(0.5) - step(0)
    assert not noise[::2].any() and float(noise[1::2].std()) == pytest.approx(0.005, rel=0.02)


@given(st.integers(1, 9), st.integers(1, 6), st.integers(1, 12))
def test_the_ranks_share_the_matrices_evenly(ranks, experts, layers):
    """As ZeRO-3 cuts them: every parameter over all ranks."""
    shapes, size = {f"layer {index}": [experts, 8, 16] for index in range(layers)}, -(-experts * 128 // ranks)
    held = [
        [(name, rank * size, min(size, experts * 128 - rank * size), at * size) for at, name in enumerate(shapes)]
        for rank in range(ranks)
    ]
    matrices = _share_out(held, shapes)
    assert len(matrices) == experts * layers and all(one.worker in {s.rank for s in one.slices} for one in matrices)
    busiest = max(sum(one.worker == rank for one in matrices) for rank in range(ranks))
    assert busiest <= 1.5 * len(matrices) / ranks + 2


def test_a_run_matches_plain_pytorch(recipe, corpus, tmp_path):
    """With every role set apart, at a quarter of the reference width, and a gradient that is always clipped."""
    rates = {"embedding": 5, "head": 0.5, "hidden": 0.4, "output": 0.6, "router": 0.25, "gain": 3}
    optimizer = {"name": "muon", "rates": rates, "muon_scale": 0.8, "momentum": 0.9, "betas": [0.8, 0.95]}
    overrides = {"nexa.optimizer": optimizer | {"weight_decay": 0.2}, "gradient_clipping": 0.05}
    Trainer(recipe, corpus, tmp_path, 10, overrides).train()
    manifest = json.loads((tmp_path / "checkpoints/step-00000010/manifest.json").read_text())
    nexa, chunks = parse_config(manifest["config"]).nexa, Shuffled(Corpus([corpus]).split("train", 64), 0)
    model, decay = plain.initial_model(nexa), 0.2 * (0.4 * 4) * (0.8 / 2) / 0.2
    multiples = {"embed": 5, "model.norm": 0.5 * 4, "norm": 3, "router": 0.25 * 4, "o_proj": 2.4, "w2": 2.4, "": 1.6}
    means, squares = (dict.fromkeys(plain.training_names(model), 0) for _ in range(2))
    cursor, load, own = [Position()] * 3, torch.full((2, 8), 1 / 8), list(manifest["experts"].values())
    for row in log(tmp_path):
        step, lr = plan_step(row["step"], cursor, manifest["corpus"]["shares"], 512, 64, chunks), row["lr"]
        loss, counts = plain.backward(model, step.chunks, nexa.routing, load, own)
        norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05))
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss, norm), abs=5e-4) and norm > 0.05
        assert lr == learning_rate(nexa, row["step"])
        for (name, weight), grad in zip(
            plain.training_names(model).items(), plain.training_names(model, "grad").values(), strict=True
        ):
            if any(part in name for part in ("embed", "norm", "router")):
                means[name], squares[name] = 0.8 * means[name] + 0.2 * grad, 0.95 * squares[name] + 0.05 * grad**2
                size = (squares[name] / (1 - 0.95 ** row["step"])).sqrt() + 1e-8
                update = means[name] / (1 - 0.8 ** row["step"]) / size
            else:
                means[name] = 0.9 * means[name] + grad
                update = 0.8 / 2 * max(grad.shape[-2:]) ** 0.5 * plain.newton_schulz(grad + 0.9 * means[name])
            weight.mul_(1 - lr * decay * ("norm" not in name))
            weight.sub_(update, alpha=lr * next(rate for part, rate in multiples.items() if part in name))
        model.zero_grad()
        cursor, load = step.cursor, counts / counts.sum(1, keepdim=True)
    stored = state(tmp_path, 10)
    for name, value in plain.training_names(model).items():
        assert abs(stored[f"weight/{name}"] - value.numpy()).mean() < 5e-5, name


def test_a_run_can_leave_muon_and_return_without_a_jolt(recipe, corpus, tmp_path):
    for name, stop in (("muon", 8), ("adamw", 9), ("muon", 10)):
        overrides = {"nexa.optimizer.name": name, "nexa.reference_width": 32}
        Trainer(recipe, corpus, tmp_path, overrides=overrides, stop_after=stop, allow_changes=True).train()
    before, after = (state(tmp_path, step)["weight/model.layers.0.mlp.experts.w1"] for step in (8, 9))
    moved = abs(after - before) / log(tmp_path)[8]["lr"]
    assert 0.02 < moved.mean() < moved.max() < 1.5
    assert len(events(tmp_path, "change")) == 2 and len(log(tmp_path)) == 10


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_layouts_agree_and_resumes_are_exact(recipe, corpus, home, tmp_path, ranks):
    cases = {
        f"{name}-{stage}": own | {"zero_optimization.stage": stage}
        for name, own in OPTIMIZERS.items()
        for stage in (1, 2, 3)
    }
    if ranks == 2:
        for stage in (1, 2, 3):
            cases[f"v2-{stage}"]["expert_parallel.autoep_size"] = 2
        cases["v2-2"]["zero_optimization.offload_optimizer.device"] = "cpu"
    if ranks == 3:
        cases["muon-3"]["zero_optimization"] = {"sub_group_size": 3000, "offload_optimizer": {"device": "cpu"}}
    command = [sys.executable, ROOT / "tests/support/muon_runs.py", recipe, corpus, tmp_path, json.dumps(cases)]
    statuses, outputs = finish(start_ranks(ranks, *command), timeout=800)
    assert statuses == [0] * ranks, "\n".join(output[-3000:] for output in outputs)
    for name, own in OPTIMIZERS.items():
        Trainer(recipe, corpus, home / name, overrides=own).train()
    assert log(home / "muon")[-1]["loss"] != log(home / "v2")[-1]["loss"]
    for name in cases:
        assert_same_run(home / name[:-2], tmp_path / name)
        assert events(tmp_path / f"{name}-resumed", "resume") == ["Resuming from step 15."]
        assert_identical(state(tmp_path / name, 20), state(tmp_path / f"{name}-resumed", 20))
