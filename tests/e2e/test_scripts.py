"""The manual's Python example in a script, a notebook kernel and under each launcher; and faults on two ranks."""

import re
import sys

import pytest
from helpers import (
    ROOT,
    assert_same_run,
    events,
    finish,
    in_testbed,
    local_deepspeed,
    log,
    needs_testbed,
    nexa,
    run,
    sample_records,
    start_ranks,
    state,
    write_jsonl,
)
from jupyter_client.manager import KernelManager

pytestmark = pytest.mark.slow
EXAMPLE = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())[0]
BRIEF = EXAMPLE.replace("steps=100", "steps=6")
SHORT = BRIEF.replace('"nexa.seed": 1', '"nexa.seed": 1, "bf16.enabled": False')
WITH_FAULT = f"""
import runpy, sys
runpy.run_path({str(ROOT / "tests/support/inject.py")!r})
from nexa_ds import NexaError, Trainer
try:
    Trainer(*sys.argv[1:4], overrides=sys.argv[4:]).train()
except NexaError as error:
    print("still here after:", error)
"""


def project(folder, script):
    write_jsonl(folder / "papers/sample.jsonl", sample_records())
    (folder / "train.py").write_text(script)
    return folder


def by_commands(folder, *flags):
    nexa("prepare", "papers/", "--out", "corpora/papers", cwd=project(folder, ""))
    flags = [*flags, "--set", "nexa.seed=1"]
    nexa("pretrain", "--data", "corpora/papers", "--out", "runs/first", *flags, cwd=folder)
    return folder / "runs/first"


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    return by_commands(tmp_path_factory.mktemp("commands"), "--steps", 6, "--set", "bf16.enabled=false")


def test_the_example_gives_the_commands_losses(tmp_path, monkeypatch):
    # `tiny` tunes its micro-batch size by the clock, which changes the rounding. Without that, all must be equal.
    untuned = "from nexa_ds.batching.shaper import Shaper\nShaper.adapt = lambda *_: []\n"
    (tmp_path / "sitecustomize.py").write_text(untuned)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    expected = [row["loss"] for row in log(by_commands(tmp_path / "commands", "--steps", 6))]
    printed = run(sys.executable, "train.py", cwd=project(tmp_path / "script", BRIEF)).stdout
    logged = log(tmp_path / "script/runs/first", "evals")[-1]["val_loss"]
    assert float(printed.splitlines()[-2]) == pytest.approx(logged, abs=0.02)  # the run may have used bf16
    kernel = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    kernel.start_kernel(cwd=project(tmp_path / "notebook", ""))
    try:
        client = kernel.blocking_client()
        client.start_channels()
        client.wait_for_ready(60)
        for _ in range(2):  # a cell may be run again
            reply = client.execute_interactive(BRIEF, timeout=400, output_hook=lambda message: None)["content"]
            assert reply["status"] == "ok", reply
    finally:
        kernel.shutdown_kernel(now=True)
    for place in ("script", "notebook"):
        losses = [row["loss"] for row in log(tmp_path / place / "runs/first")]
        assert losses == expected and len(losses) == 6
        assert (tmp_path / place / "models/first/model.safetensors").exists()


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed", pytest.param("srun", marks=needs_testbed)])
def test_the_example_under_a_launcher(short_run, tmp_path, launcher):
    project(tmp_path, SHORT)
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    if launcher == "srun":
        script = "sbatch --wait --nodes 2 --ntasks 2 --output out $NEXA_ROOT/launch/pretrain.sbatch train.py; cat out"
        done = in_testbed("slurm", script, cwd=tmp_path)
    elif launcher == "deepspeed":
        done = run(*local_deepspeed(tmp_path / "hosts"), "train.py", cwd=tmp_path)
    else:
        done = run("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py", cwd=tmp_path)
    assert "2 rank(s)" in done.stdout and done.stdout.count("Wrote corpora") == done.stdout.count("Wrote models") == 1
    assert_same_run(short_run, tmp_path / "runs/first")


def test_one_rank_out_of_memory_has_both_save_and_raise(config, corpus, tmp_path):
    command = [sys.executable, "-c", WITH_FAULT, config, corpus, tmp_path, "zero_optimization.stage=2"]
    statuses, outputs = finish(start_ranks(2, *command, env={"FAULT": "memory 4 100"}))
    assert statuses == [0, 0] and all("still here after: Out of memory on rank 1" in one for one in outputs), outputs
    assert state(tmp_path, 3)


def test_a_hung_rank_is_named_and_the_other_raises(config, corpus, tmp_path):
    command = [sys.executable, "-c", WITH_FAULT, config, corpus, tmp_path, "nexa.guard.hang_seconds=15"]
    waiting, hung = start_ranks(2, *command, env={"FAULT": "hang 7"})
    try:
        statuses, outputs = finish([waiting])
    finally:
        hung.kill()
    assert statuses == [0] and "still here after: Training stopped: lost contact" in outputs[0], outputs
    assert ": rank 1 on" in events(tmp_path, "hang")[0] and state(tmp_path, 5)
