"""The runner of `make gpu-report`. CI also runs the whole report."""

import shutil
import sys
from importlib import import_module

import psutil
import pytest
from helpers import ROOT, run

from nexa_ds.config import load_config

PARTS = """\
import subprocess, sys, time
part = sys.argv[1]
print("what", part, "found")
if part == "oom":
    raise RuntimeError("the cause")
if part == "resume":
    print("child", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    time.sleep(600)
"""


@pytest.fixture
def report(tmp_path, corpus):
    """The real runner, with parts that pass, fail and hang."""
    shutil.copy(ROOT / "benchmarks/gpu_report.py", tmp_path)
    (tmp_path / "report_parts.py").write_text(PARTS)

    def report(*arguments, status):
        done = run(sys.executable, "gpu_report.py", "--data", corpus, *arguments, status=status, cwd=tmp_path)
        return (tmp_path / "gpu-report.md").read_text() if status < 2 else done.stderr

    return report


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module


def test_the_cpu_side_of_agreement_fits_its_stage(benchmark_module):
    def muon_flops(name):
        changes = benchmark_module("report_checks")._agreement_changes(name)
        model = load_config(name, [f"{key}={value}" for key, value in changes.items()]).nexa.model
        short, long = sorted([model.hidden_size, model.moe_intermediate_size])
        return model.num_hidden_layers * 3 * model.num_experts * 5 * (4 * short**2 * long + 2 * short**3)

    (stage_seconds,) = (
        share for parts, share in benchmark_module("gpu_report")._STAGES.items() if "agreement" in parts
    )
    assert 22 * (muon_flops("mini") + muon_flops("cot")) / 400e9 < stage_seconds / 4  # six cores' fp32 FLOP/s


def test_the_stock_recipe_never_runs_beside_other_parts(benchmark_module, monkeypatch, tmp_path):
    timings, commands = benchmark_module("report_timings"), []
    monkeypatch.setattr(timings, "race", lambda contenders, _: commands.extend(c.command for c in contenders.values()))
    timings.compile(tmp_path, tmp_path)
    assert {command[0].name for command in commands} == {"turns.py"}
    assert {("mini",), ("cot",)} <= set(benchmark_module("gpu_report")._STAGES)


@pytest.mark.slow
def test_a_failure_and_a_hang_hide_no_other_part(report):
    text = report("--minutes", 0.8, status=1)
    assert "No GPU was used" in text and "torch 2." in text and text.count(": passed in") == 11
    assert "## oom: FAILED after" in text and "RuntimeError: the cause" in text
    assert "## resume: FAILED: out of time" in text and "what resume found" in text
    child = int(text.split("child ")[1].split()[0])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_parts_that_run_alone_add_to_the_report(report):
    report("cot", status=0)
    assert [line[:7] for line in report("mini", status=0).splitlines() if line[:3] == "## "] == ["## mini", "## cot:"]
    assert "Choose from tests, kernels" in report("maxi", status=2)
