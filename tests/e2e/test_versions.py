"""The oldest Python, torch and transformers that Nexa supports, and the packages that training does without."""

import ast
import hashlib
import math
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_run, layout, log, nexa, run, sample_records, write_jsonl

from nexa_ds.storage.locks import exclusive

NOT_FOR_TRAINING = ("backports", "pyarrow", "plotly", "optuna", "torchao")


def oldest_requirements():
    """setup.py's, with torch, transformers and NumPy at their lower bounds, and without what training does not need."""
    keywords = [node for node in ast.walk(ast.parse((ROOT / "setup.py").read_text())) if isinstance(node, ast.keyword)]
    listed = next(ast.literal_eval(node.value) for node in keywords if node.arg == "install_requires")
    needed = [line for line in listed if not line.startswith(NOT_FOR_TRAINING)]
    return [re.sub(r"^(torch|transformers|numpy)>=([\d.]+).*", r"\1==\2.0", line) for line in needed]


@pytest.fixture(scope="module")
def oldest():
    """The command `nexa` in an environment that is built once (5 GB, as torch is a CUDA build) and then kept."""
    requirements = [*oldest_requirements(), "pytest", "hypothesis"]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nexa-tests")
    venv = cache / f"oldest-{hashlib.sha256(' '.join(requirements).encode()).hexdigest()[:12]}"
    with exclusive(cache, patience_seconds=math.inf):
        if not ((venv / "complete").exists() and (venv / "bin/python").exists()):
            python = sys.executable if sys.version_info[:2] == (3, 11) else shutil.which("python3.11")
            if not python:
                pytest.skip("needs python3.11")
            for outdated in cache.glob("oldest-*"):
                shutil.rmtree(outdated)
            run(python, "-m", "venv", venv)
            # The rest stays as locked, but for what the older ones choose for themselves.
            free = ("torch=", "transformers=", "numpy=", "huggingface_hub=", "setuptools=")
            locked = (ROOT / "requirements.lock").read_text().splitlines()
            (venv / "constraints.txt").write_text("\n".join(line for line in locked if not line.startswith(free)))
            install = [venv / "bin/python", "-m", "pip", "install", "--no-compile", "-c", venv / "constraints.txt"]
            run(*install, *requirements, env={"DS_BUILD_OPS": "0"}, timeout=3000)
            (venv / "complete").touch()
    return ["env", f"PYTHONPATH={ROOT}", venv / "bin/python", "-m", "nexa_ds"]


@pytest.mark.slow
def test_two_ranks_train_with_the_oldest_versions(oldest, reference, job, tmp_path):
    report = "import sys, torch, transformers; print(sys.version[:4], torch.__version__[:6], transformers.__version__)"
    assert run(*oldest[:3], "-c", report).stdout.split() == ["3.11", "2.11.0", "5.17.0"]
    run(*oldest, "pretrain", *job, tmp_path, "--ranks", 2, *layout(2, 2))
    assert_same_run(reference, tmp_path)


@pytest.mark.slow
def test_the_cuda_route_with_the_oldest_versions_and_triton(oldest):
    summary = run(*oldest[:3], "-m", "pytest", "-q", "tests/engine/test_cuda_route.py", cwd=ROOT, timeout=1200).stdout
    assert " passed" in summary and "skipped" not in summary


@pytest.mark.slow
def test_a_cuda_build_says_that_the_driver_is_too_old(oldest, job, tmp_path):
    driver = "int cuInit(unsigned flags) { return 0; } int cuDriverGetVersion(int *v) { *v = 11040; return 0; }"
    run("gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1", input=driver)
    env = {"CUDA_VISIBLE_DEVICES": "0", "LD_LIBRARY_PATH": str(tmp_path)}
    said = run(*oldest, "pretrain", *job, tmp_path / "run", env=env, status=2).stderr
    assert "driver on your system is too old (found version 11040)" in said and "built for CUDA 13" in said
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.slow
def test_training_needs_no_package_of_the_readers_dashboard_tuning_or_quantisation(job, tmp_path):
    # None in sys.modules is how Python marks a package as absent, for `import` and for `find_spec`.
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({NOT_FOR_TRAINING}))\n")
    env = {"PYTHONPATH": str(tmp_path)}
    assert "pyarrow" in run(sys.executable, "-c", "import pyarrow", env=env, status=1).stderr
    nexa("pretrain", *job, tmp_path / "run", "--stop-after", 2, env=env)
    assert len(log(tmp_path / "run")) == 2
    plain = write_jsonl(tmp_path / "plain.jsonl", sample_records())  # as the GPU report prepares, on a bare host
    nexa("prepare", plain, "--out", tmp_path / "corpus", "--vocab-size", 300, env=env)
