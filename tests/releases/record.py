"""Record what a release stores: `python tests/releases/record.py COMMIT` writes COMMIT.tar.xz beside this file.

The release's own code, taken from git, makes a small project. Each run in it is stopped midway, and expected.json holds
its command and the losses of the same run unbroken.
tests/checkpoint/test_release.py opens and resumes them with today's code.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import zstandard

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from helpers import ROOT, log, run, sample_records, sets, write_jsonl

CONFIG = """\
extends: tiny
bf16: {enabled: false}
nexa:
  steps: 8
  model: {hidden_size: 16, num_hidden_layers: 1, num_attention_heads: 2, num_experts: 4, moe_intermediate_size: 8}
  data: {vocab_size: 300}
  batch: {tokens: 512, seq_len: 64, adaptive: false}
  checkpoint: {every: 0, keep: 1}
  eval: {every: 4}
"""
NARROW = sets(
    nexa__model__hidden_size=16,
    nexa__model__num_hidden_layers=1,
    nexa__model__num_attention_heads=2,
    nexa__model__num_experts=4,
    nexa__model__moe_intermediate_size=8,
    nexa__data__vocab_size=300,
)
EXACT = sets(bf16__enabled=False, nexa__batch__tokens=512, nexa__batch__seq_len=64, nexa__batch__adaptive=False)
LATEX = "\\documentclass{book}\n%% a note\n\\begin{document}\n\\section{Part %d}\nLet $E = mc^2$. %s\n\\end{document}\n"
OWN = ["--config", "own.yaml"]
# Each run's flags, the step that it is stopped at, and the last step whose loss is recorded.
RUNS = {
    "finished": ([*OWN, "--data", "corpus", *sets(nexa__checkpoint__every=2, nexa__checkpoint__keep=9)], 8, 8),
    "raw": ([*OWN, "--data", "raw", *sets(nexa__optimizer__name="azure_sky")], 3, 8),
    "two-ranks": ([*OWN, "--data", "corpus", "--ranks", 2, *sets(expert_parallel__autoep_size=2)], 3, 8),
    "shipped": (["--config", "tiny", "--data", "corpus", *NARROW, *EXACT], 3, 8),  # at the recipe's own length
    "fine-tune": (["--init-from", "runs/finished", "--data", "raw/chats", *EXACT], 3, 8),
}
SINCE_BRANCHES = {
    "branch": (["--branch-from", "runs/finished@2", "--anneal", 6], 4, 8),
    "upcycled": (["--init-from", "open-model", "--data", "raw", *EXACT], 3, 8),
}


def write_inputs(folder):
    records = sample_records()
    for name in ("notes", "proteins", "saved"):
        (folder / "raw" / name).mkdir(parents=True)
    for index, record in enumerate(records[:12]):
        (folder / f"raw/notes/{index}.tex").write_text(LATEX % (index, record["text"]))
    chains = (f">chain {index}\n{'MKTAYIAKQR' * (index + 2)}\n{'GLVW' * index}\n" for index in range(12))
    (folder / "raw/proteins/chains.fasta").write_text("".join(chains))
    roles = ["user", "assistant"] * 2
    turns = [records[start : start + 4] for start in range(12, 60, 4)]
    chats = [
        [{"role": role, "content": one["text"][:16]} for role, one in zip(roles, own, strict=True)] for own in turns
    ]
    write_jsonl(folder / "raw/chats/chats.jsonl", [{"messages": messages} for messages in chats])
    saved = {
        "frames.jsonl.zst": b"".join(zstandard.compress(b'{"text": "Frame %d"}\n' % index) for index in range(3)),
        "array.json.gz": gzip.compress(b'[\n{"text": "A\ttab", "score": NaN},\n{"text": "More"},\n]'),
        "windows.txt": "A naïve café\r\nat 5 °C".encode("cp1252"),
        **{f"{name}.txt": f"Δ is a change in {name}".encode(name) for name in ("utf-16", "utf-16-be", "utf-32")},
    }
    for name, content in saved.items():
        (folder / "raw/saved" / name).write_bytes(content)
    (folder / "own.yaml").write_text(CONFIG)
    for file in (folder / "raw").rglob("*"):
        os.utime(file, (1_700_000_000, 1_700_000_000))  # whole seconds, which an archive keeps exactly


def record(commit, code):
    home = Path(f"/tmp/nexa-release-{commit}")
    shutil.rmtree(home, ignore_errors=True)
    write_inputs(home)

    def nexa(*arguments):
        python = ["env", f"PYTHONPATH={code}", "CUDA_VISIBLE_DEVICES=", sys.executable, "-P"]
        return run(*python, "-m", "nexa_ds", *arguments, cwd=home).stdout

    runs, expected = dict(RUNS), {"runs": {}, "printed": []}
    nexa("prepare", "raw", "--out", "corpus", "--vocab-size", 300)
    if "--branch-from" in nexa("pretrain", "--help"):
        from open_models import open_model

        open_model(home / "open-model", hidden_size=16, intermediate_size=16, num_hidden_layers=1)
        runs |= SINCE_BRANCHES
    for name, (flags, stop, last) in runs.items():
        nexa("pretrain", *flags, "--out", f"runs/{name}", "--stop-after", stop)
        whole = home / "runs" / name
        if stop < last:
            nexa("pretrain", *flags, "--out", whole := home / "unbroken", "--stop-after", last)
        expected["runs"][name] = {"flags": list(map(str, flags)), "stopped_at": stop, "metrics": log(whole)}
        expected["runs"][name]["evaluation"] = log(whole, "evals")[-1]
        shutil.rmtree(home / "unbroken", ignore_errors=True)
    nexa("export", "runs/finished", "--out", "model")
    nexa("task", "make", "reasoning", "--out", "task", "--count", 40)
    nexa("tune", *OWN, "--data", "corpus", "--out", "study", "--steps", 4, "--trials", 1)
    for command in (
        ["task", "score", "reasoning", "model", "--data", "task", "--max-new-tokens", "4", "--json"],
        ["generate", "model", "--prompt", "What is", "--max-new-tokens", "8"],
    ):
        expected["printed"].append([command, nexa(*command)])
    (home / "task/score.html").unlink()
    listing = run("env", f"PYTHONPATH={code}", sys.executable, "-P", Path(__file__).with_name("interface.py"))
    expected["interface"] = json.loads(listing.stdout.splitlines()[-1])
    shutil.copytree(code / "ds_configs", home / "ds_configs")
    (home / "expected.json").write_text(json.dumps(expected, indent=1))
    with tarfile.open(Path(__file__).with_name(f"{commit}.tar.xz"), "w:xz") as archive:
        archive.add(home, ".")
    shutil.rmtree(home)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tree = subprocess.run(["git", "archive", sys.argv[1]], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "x", "-C", scratch], input=tree, check=True)
        record(sys.argv[1], Path(scratch))
