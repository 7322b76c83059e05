"""The start-up check, given kernels that are wrong, that are slow, that crash, and that are not there."""

import shutil
import signal
import sys
import time

import psutil
import pytest
import torch
from helpers import ROOT, assert_same_run, events, layout, nexa, printed, start, wait_until

from nexa_ds import Trainer
from nexa_ds.config import load_config
from nexa_ds.engine import kernel_check, kernel_choice, kernel_race
from nexa_ds.engine.kernel_check import check_kernels
from nexa_ds.engine.kernel_choice import choose_kernels, kernel_choices
from nexa_ds.engine.kernel_trial import run_trial

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
FLASH = """\
import os, torch
from flash_on_cpu import masked_attention
def flash_attn_varlen_func(q, k, v, offsets, *lengths, causal):
    lengths = offsets.diff().tolist()
    return {}
"""
RIGHT = "masked_attention(q, k, v, lengths)"
FAULTS = {
    "attends across chunks": ("masked_attention(q, k, v, [len(q)])", "is off by"),
    "is wrong in backward alone": ("masked_attention(q, k / 2 + k.detach() / 2, v, lengths)", "self_attn.k_"),
    "gives NaN": (f"{RIGHT} * torch.nan", "is off by nan"),
    "raises": ("q.no_kernel_image", "no_kernel_image"),
}


@pytest.fixture
def flash_attn(tmp_path, monkeypatch):
    """Installs a flash-attn whose kernel returns the given expression."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path), str(ROOT / "tests/support"), *sys.path]))
    monkeypatch.setenv("NEXA_CACHE", str(tmp_path / "cache"))
    yield lambda result: (tmp_path / "flash_attn.py").write_text(FLASH.format(result))
    sys.modules.pop("flash_attn", None)


def small(config, *settings):
    return load_config(str(config), ["nexa.model.vocab_size=400", *settings])


@pytest.mark.slow
def test_a_run_goes_on_correctly_without_a_wrong_kernel(flash_attn, reference, job, tmp_path):
    flash_attn(FAULTS["attends across chunks"][0])
    done = nexa("pretrain", *job, tmp_path / "run", "--ranks", 2, *layout(kernels__attention="flash2"))
    assert "attention PyTorch SDPA" in done.stdout and done.stdout.count("flash2 failed the start-up check") == 1
    notice = events(tmp_path / "run", "kernel")[0]
    assert "so sdpa takes its place" in notice and "set nexa.kernels.attention=auto" in notice
    assert_same_run(reference, tmp_path / "run")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("result", "verdict"), [*FAULTS.values(), (RIGHT, "")], ids=[*FAULTS, "is right"])
def test_a_trial_of_a_kernel_that(flash_attn, config, precision, result, verdict):
    flash_attn(result)
    model = small(config, "nexa.model.num_hidden_layers=1").nexa.model.model_dump()
    found = run_trial({"kernels": {"attention": "flash2"}, "model": model, "precision": precision, "device": "cpu"})
    assert verdict in found and bool(found) == bool(verdict)


@pytest.mark.slow
def test_a_crash_or_hang_is_survived_and_only_a_pass_is_remembered(flash_attn, config, monkeypatch):
    def check(*settings):
        outcome = check_kernels({"attention": ["flash2", "sdpa"]}, (), small(config, *settings).nexa, "fp32", CPU)
        assert outcome.kernels.attention == ("sdpa" if outcome.failures else "flash2")
        return "".join(failure.problem for failure in outcome.failures)

    flash_attn("os.abort()")
    assert "crashed" in check()
    flash_attn(RIGHT)
    assert check() == ""
    flash_attn("__import__('time').sleep(60)")
    monkeypatch.setattr(kernel_check, "_SECONDS_A_KEY", 2)
    assert check() == "" and "did not finish" in check("nexa.model.head_dim=16")


@pytest.mark.slow
def test_a_run_takes_the_faster_kernel_and_keeps_it(flash_attn, config, corpus, tmp_path, monkeypatch):
    def summary(out, stop_after):
        Trainer(config, data=corpus, out=tmp_path / out, stop_after=stop_after, overrides=settings).train()
        return events(tmp_path / out, "start")[-1]

    settings = {"nexa.batch.adaptive": True, "nexa.compile": False, "bf16.enabled": False}
    monkeypatch.setattr(kernel_choice, "attention_choices", lambda *_: ["flash2", "sdpa"])
    monkeypatch.setattr(kernel_choice, "pays_to_compile", lambda nexa: True)
    flash_attn(f"__import__('time').sleep(0.5) or {RIGHT}")
    first = summary("run", 1)
    assert "attention PyTorch SDPA" in first and "timed     attention=sdpa (ms a layer: flash2 " in first
    monkeypatch.delattr(kernel_check, "_in_own_process")
    assert summary("other", 1) == first
    shutil.rmtree(tmp_path / "cache/kernel-checks")
    assert summary("run", 2) == first


@pytest.mark.slow
@pytest.mark.parametrize(("number", "ranks", "status"), [(signal.SIGINT, 2, 75), (signal.SIGKILL, 1, -signal.SIGKILL)])
def test_a_signal_ends_the_check_with_the_run(flash_attn, job, tmp_path, number, ranks, status):
    marker = tmp_path / "pid"
    flash_attn(f"(print(os.getpid(), file=open('{marker}', 'w'), flush=True), __import__('time').sleep(600))")
    flags = "--ranks", ranks, *layout(kernels__attention="flash2")
    process = start(sys.executable, "-m", "nexa_ds", "pretrain", *job, tmp_path / "run", *flags)
    wait_until(lambda: marker.exists() and marker.read_text())
    check = psutil.Process(int(marker.read_text()))
    process.send_signal(number)
    assert process.wait(60) == status and "Checking the kernels" in printed(process)
    wait_until(lambda: not check.is_running() or check.status() == psutil.STATUS_ZOMBIE, 30)


@pytest.fixture
def in_process(monkeypatch):
    def race(case, on_wait):
        kernel_race.run_race(case, (progress := {}).update)
        return progress

    monkeypatch.setattr(kernel_check, "_in_own_process", race)
    monkeypatch.setattr(kernel_race, "_ENOUGH_SECONDS", 0)
    monkeypatch.setattr(kernel_choice, "attention_choices", lambda *_: ["flash2", "sdpa"])


@pytest.mark.parametrize(
    ("setting", "taken"),
    [
        ("nexa.seed=0", "sdpa"),
        ("nexa.batch.adaptive=false", "flash2"),
        ("nexa.kernels.attention=flash2", "flash2"),
        ("nexa.steps=10", "flash2"),
    ],
)
def test_the_order_is_fixed_where_nothing_is_timed(flash_attn, in_process, config, monkeypatch, setting, taken):
    flash_attn(f"__import__('time').sleep(100) or {RIGHT}")
    slept, now = [], time.perf_counter
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "perf_counter", lambda: now() + sum(slept))
    long = ["nexa.steps=1000000000", "nexa.compile=false", "nexa.batch.adaptive=true"]
    assert choose_kernels(small(config, *long, setting), "fp32", CPU).outcome.kernels.attention == taken


@pytest.mark.parametrize(
    ("steps", "length", "taken"), [(10, 64, "sdpa"), (10**9, 2048, "blocked"), (10**9, 4096, "sdpa")]
)
def test_in_fp32_a_long_run_of_short_chunks_takes_blocks(config, monkeypatch, tmp_path, steps, length, taken):
    monkeypatch.setenv("NEXA_CACHE", str(tmp_path))
    settings = [f"nexa.steps={steps}", "nexa.compile=false", "nexa.batch.adaptive=false"]
    sizes = [f"nexa.{key}={length}" for key in ("batch.seq_len", "batch.tokens", "model.max_position_embeddings")]
    outcome = choose_kernels(small(config, *settings, *sizes), "fp32", CPU).outcome
    assert outcome.kernels.attention == taken and not outcome.failures


def test_a_remembered_choice_that_is_no_candidate_is_made_again(flash_attn, in_process, config, tmp_path):
    flash_attn(RIGHT)
    outcome = choose_kernels(small(config), "fp32", CPU).outcome
    (file,) = (tmp_path / "cache/kernel-checks").iterdir()
    file.write_text(file.read_text().replace("flash2", "flash"))
    assert choose_kernels(small(config), "fp32", CPU).outcome == outcome and "flash2" in file.read_text()


def test_a_kernel_that_is_wrong_at_the_runs_size_alone_fails(flash_attn, in_process, config):
    flash_attn(f"{RIGHT} * (2 if len(q) > 1000 else 1)")
    long = ["nexa.steps=1000000000", "nexa.compile=false", "nexa.batch.adaptive=true", "nexa.batch.tokens=1024"]
    outcome, _, (notice,) = choose_kernels(small(config, *long), "fp32", CPU)
    assert outcome.kernels.attention == "sdpa" and "at the run's size" in notice


def test_the_summary_names_what_fails_to_compile_later(config, corpus, tmp_path, monkeypatch):
    def fails(*_, **__):
        raise RuntimeError("out of registers")

    passed = {"kernels": {"fusion": "blocks"}, "seconds": {}}
    monkeypatch.setenv("NEXA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(kernel_check, "_in_own_process", lambda *_: passed)
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fails)
    settings = {"nexa.kernels.fusion": "blocks", "nexa.compile": True, "nexa.model.num_hidden_layers": 1}
    Trainer(config, data=corpus, out=tmp_path / "run", stop_after=2, overrides=settings).train()
    torch._dynamo.reset()  # or later tests would find those functions given up
    notice = events(tmp_path / "run", "kernel")[0]
    assert "compile   in part: " in notice and "router_losses" in notice and "out of registers" in notice


@pytest.mark.slow
def test_the_cuda_route_compiled_by_blocks_gives_the_same_run(reference, job, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif any('nexa_ds' in word for word in sys.orig_argv):\n    import flash_on_cpu\n"
    )
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path), str(ROOT / "tests/support"), *sys.path]))
    route = {"kernels__attention": "varlen", "kernels__experts": "grouped_mm", "kernels__fusion": "blocks"}
    nexa("pretrain", *job, tmp_path / "run", "--stop-after", 8, *layout(activation_checkpointing="selective", **route))
    spread = layout(2, 2, sequence_parallel=2, activation_checkpointing=True, **route)
    nexa("pretrain", *job, tmp_path / "run", "--ranks", 2, *spread)
    summaries = "".join(events(tmp_path / "run", "start"))
    assert [summaries.count(name) for name in ("whole blocks", "variable-length", "grouped_mm")] == [2, 2, 2]
    assert_same_run(reference, tmp_path / "run")


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A GPU of the given generation, with Triton and all three FlashAttentions installed."""
    for name in ("triton/__init__.py", "flash_attn/cute/__init__.py", "flash_attn_interface.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "flash_attn/__init__.py").write_text("flash_attn_varlen_func = None")
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda generation: monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    sys.modules.pop("flash_attn", None)


@pytest.mark.parametrize(
    ("generation", "precision", "settings", "expected"),
    [
        (9, "bf16", [], "flash3 flash4 flash2 varlen flex sdpa; fused grouped_mm triton loop; blocks elementwise off"),
        (
            10,
            "bf16",
            ["zero_optimization.stage=3"],
            "flash4 flash2 varlen flex sdpa; fused grouped_mm triton loop; elementwise off",
        ),
        (12, "bf16", ["nexa.compile=false"], "flash2 varlen sdpa; fused triton loop; off"),
        (9, "fp32", ["nexa.kernels.fusion=elementwise"], "sdpa; triton loop; elementwise off"),
        (8, "fp32", ["expert_parallel.use_grouped_mm=false"], "sdpa; loop; blocks elementwise off"),
        (7, "fp16", [], "sdpa; loop; blocks elementwise off"),
    ],
)
def test_candidates_follow_the_hardware(gpu, generation, precision, settings, expected):
    gpu(generation)
    choices, _ = kernel_choices(load_config("mini", ["nexa.model.vocab_size=400", *settings]), precision, CUDA)
    assert "; ".join(map(" ".join, choices.values())) == expected


@pytest.mark.parametrize("missing", ["no-such-gcc", "Python.h"])
def test_without_build_tools_nothing_needs_triton(gpu, monkeypatch, tmp_path, missing):
    gpu(8)
    if missing == "Python.h":
        monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    else:
        monkeypatch.setenv("CC", missing)
    choices, obstacle = kernel_choices(load_config("mini"), "bf16", CUDA)
    assert (choices["experts"], choices["fusion"]) == (["loop"], ["off"]) and missing in obstacle


def test_each_failed_kernel_gives_way_to_the_next_best(gpu, in_process, monkeypatch, tmp_path):
    gpu(9)
    monkeypatch.setenv("NEXA_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    monkeypatch.setattr(
        kernel_race, "run_trial", lambda case: "".join({"flash2", "blocks"} & {*case["kernels"].values()})
    )
    choice = choose_kernels(load_config("mini", ["nexa.batch.adaptive=false"]), "bf16", CUDA)
    assert choice.outcome.kernels == ("sdpa", "fused", "elementwise") and len(choice.notices) == 2
