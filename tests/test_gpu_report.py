"""The runner of `make gpu-report`. CI also runs the whole report."""

import shutil
import sys

import psutil
import pytest
from helpers import ROOT, run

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


@pytest.mark.slow
def test_a_failure_and_a_hang_hide_no_other_part(report):
    text = report("--minutes", 0.8, status=1)
    assert "No GPU was used" in text and "torch 2." in text and text.count(": passed in") == 10
    assert "## oom: FAILED after" in text and "RuntimeError: the cause" in text
    assert "## resume: FAILED: out of time" in text and "what resume found" in text
    child = int(text.split("child ")[1].split()[0])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_parts_that_run_alone_add_to_the_report(report):
    report("cot", status=0)
    assert [line[:7] for line in report("mini", status=0).splitlines() if line[:3] == "## "] == ["## mini", "## cot:"]
    assert "Choose from tests, kernels" in report("maxi", status=2)
