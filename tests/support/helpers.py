"""Run Nexa as a user does, and read what it wrote without its help."""

import hashlib
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from forked import can_fork, run_forked
from safetensors.numpy import load_file

from nexa_ds.cli import main

ROOT = Path(__file__).parents[2]
NEXA = [sys.executable, "-m", "nexa_ds"]
WORDS = {
    "biology": "cell gene protein enzyme membrane divides folds binds the a living",
    "chemistry": "acid base ion bond molecule reacts dissolves burns the a polar",
    "physics": "force mass energy field wave moves falls orbits the a quantum",
}
SMALL = """\
extends: tiny-v1
bf16: {enabled: false}
nexa:
  steps: 20
  model:
    hidden_size: 32
    num_hidden_layers: 2
    moe_intermediate_size: 24
    max_position_embeddings: 128
    initializer_range: 0.02
  data: {vocab_size: 400}
  batch: {tokens: 512, seq_len: 64, adaptive: false}
  optimizer: {name: azure_sky, lr: 3e-3, explore_steps: 16}
  checkpoint: {every: 5, keep: 9}
  eval: {every: 10}
"""


def sample_records(count=40, seed=0):
    rng = random.Random(seed)

    def text(words):
        def sentence():
            return " ".join(rng.choices(words, k=rng.randint(4, 12))).capitalize() + "."

        return "\n\n".join(" ".join(sentence() for _ in range(rng.randint(1, 5))) for _ in range(rng.randint(1, 6)))

    return [{"text": text(words.split()), "domain": name} for _ in range(count) for name, words in WORDS.items()]


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def sets(**settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key.replace('__', '.')}={value}")]


def layout(stage=1, experts=1, **nexa):
    return sets(
        zero_optimization__stage=stage,
        expert_parallel__autoep_size=experts,
        **{f"nexa__{k}": v for k, v in nexa.items()},
    )


def run(*command, status=0, timeout=400, env=None, **options):
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=timeout,
        env=os.environ | (env or {}),
        **options,
    )
    return _checked(done, status)


def _checked(done, status):
    done.text = done.stdout + done.stderr
    assert done.returncode == status, done.text[-4000:]
    assert status != 2 or "Traceback" not in done.text
    return done


def nexa(*arguments, status=0, timeout=400, cwd=None, **options):
    if not options and can_fork(arguments):
        return _checked(run_forked(list(map(str, arguments)), cwd, timeout), status)
    return run(*NEXA, *arguments, status=status, timeout=timeout, cwd=cwd, **options)


def printed_by(capsys, *arguments):
    """Run a command in this process, and return its standard output."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    assert not ended.value.code
    return capsys.readouterr().out


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def local_deepspeed(hostfile):
    loopback = ["--no_ssh_check", "--master_addr", "127.0.0.1", "--master_port", free_port()]
    return ["deepspeed", "--hostfile", hostfile, *loopback]


HAS_TESTBED = os.geteuid() == 0 and all(
    shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin") for name in ("sshd", "pdsh", "slurmd", "munged", "ip")
)
needs_testbed = pytest.mark.skipif(
    not HAS_TESTBED and not os.environ.get("CI"), reason="needs root and the packages in testbed.sh"
)


def in_testbed(kind, script, *arguments, cwd):
    env = {"NEXA_ROOT": str(ROOT), "NEXA_PYTHON": sys.executable}
    return run(
        ROOT / "tests/support/testbed.sh", kind, "bash", "-ec", script, "-", *arguments, cwd=cwd, env=env, timeout=600
    )


def start(*command, env=None):
    """Its output goes to a file, since a full pipe would stall it."""
    output = tempfile.TemporaryFile("w+")  # noqa: SIM115
    process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=os.environ | (env or {}))
    process.output = output
    return process


def printed(process):
    return os.pread(process.output.fileno(), 2**24, 0).decode()


def start_ranks(count, *command, env=None):
    """As a launcher would, but with each rank's process in hand."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} | (env or {})
    return [start(*command, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in range(count)]


def finish(processes, timeout=400):
    try:
        statuses = [process.wait(timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return statuses, list(map(printed, processes))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def kill_after_step(step, out, *arguments):
    """Run a command of Nexa's on two ranks, and kill both once the run in `out` is past `step`."""
    ranks = start_ranks(2, *NEXA, *arguments)
    wait_until(lambda: len(log(out)) > step or ranks[0].poll() is not None)
    for rank in ranks:
        rank.kill()
    assert finish(ranks)[0] == [-9, -9], printed(ranks[0])


def log(run_directory, name="metrics"):
    path = run_directory / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def events(run_directory, kind):
    return [event["message"] for event in log(run_directory, "events") if event["kind"] == kind]


def newest(out):
    return max(int(path.name[-8:]) for path in (out / "checkpoints").glob("step-*"))


def state(run_directory, step):
    """Each whole tensor of a checkpoint. Its ranges must tile it."""
    folder = run_directory / "checkpoints" / f"step-{step:08d}"
    manifest = json.loads((folder / "manifest.json").read_text())
    shapes, pieces = manifest["shapes"], defaultdict(list)
    for file in folder.glob("*.safetensors"):
        for key, values in load_file(file).items():
            name, _, first = key.rpartition("@")
            pieces[name].append((int(first), values))
    whole = {}
    for name, parts in pieces.items():
        parts.sort(key=lambda part: part[0])
        assert [first for first, _ in parts] == [0, *np.cumsum([len(values) for _, values in parts])[:-1]]
        whole[name] = np.concatenate([values for _, values in parts]).reshape(shapes[name.partition("/")[2]])
    of_muon = {
        f"exp_avg_sq/{name}" for name in shapes if re.search(r"_proj|\.experts\.|\.added\.\d+\.(?!router)", name)
    }
    trained = [name for name in shapes if not name.endswith(("correction_bias", ".router"))]
    moments = {f"{kind}/{name}" for kind in ("exp_avg", "exp_avg_sq") for name in trained}
    missing = (moments | {f"weight/{name}" for name in shapes}) ^ whole.keys()
    optimizer = manifest["config"]["nexa"]["optimizer"]
    base = optimizer.get("base") if optimizer["name"] == "azure_sky" else optimizer["name"]
    assert missing == (of_muon if base == "muon" else set())
    return whole


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not np.array_equal(first[name], second[name])] == []


def assert_same_run(reference, other):
    """The design's promise."""
    ours, theirs = log(reference), log(other)
    assert [(row["step"], row["tokens"]) for row in theirs] == [(row["step"], row["tokens"]) for row in ours] != []
    assert [row["loss"] for row in theirs] == pytest.approx([row["loss"] for row in ours], abs=1e-3)
    assert [row["grad_norm"] for row in theirs] == pytest.approx([row["grad_norm"] for row in ours], rel=0.01)
    assert log(other, "evals")[-1]["val_loss_by_domain"] == pytest.approx(
        log(reference, "evals")[-1]["val_loss_by_domain"], abs=1e-3
    )


def manifest(run_directory, step=None):
    step = newest(run_directory) if step is None else step
    return json.loads((run_directory / f"checkpoints/step-{step:08d}/manifest.json").read_text())


def kept_steps(run_directory):
    return sorted(int(path.name[-8:]) for path in (run_directory / "checkpoints").glob("step-*"))


def column(run_directory, name="loss"):
    return [row[name] for row in log(run_directory)]


def chunks_of(batch, domains):
    """Each chunk of a step, as its domain's name and a hash of its tokens."""
    return [
        (domains[chunk.domain], hashlib.md5(np.asarray(chunk.tokens, np.int64).tobytes()).hexdigest())
        for chunk in batch.chunks
    ]


def distinct_records(names, count, seed):
    """Documents of one short chunk each, no two alike."""
    rng, words = random.Random(seed), " ".join(WORDS.values()).split()
    return [
        {"text": " ".join(rng.choices(words, k=rng.randint(7, 12))), "domain": name}
        for name in names
        for _ in range(count)
    ]


OFFLOAD = "zero_optimization.offload_optimizer.device=cpu"


def case(stage, experts, *more, **options):
    return {
        "settings": [f"zero_optimization.stage={stage}", f"expert_parallel.autoep_size={experts}", *more],
        **options,
    }
