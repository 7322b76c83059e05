"""What a release stored opens today, and what it offered still works. The release's own code comes from git."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import zstandard
from helpers import (
    NEXA,
    ROOT,
    SMALL,
    assert_identical,
    assert_same_run,
    column,
    distinct_records,
    events,
    log,
    manifest,
    nexa,
    run,
    sample_records,
    sets,
    write_jsonl,
)
from safetensors.numpy import load_file

from nexa_ds import Trainer

pytestmark = pytest.mark.slow
RELEASES = ["abcf490"]
TINY = ["--config", "tiny", "--steps", 8, *sets(bf16__enabled=False, nexa__batch__tokens=1024)]
LATEX = "\\documentclass{book}\n%% a note\n\\begin{document}\n\\section{Part %d}\nLet $E = mc^2$. %s\n\\end{document}\n"
PROGRAM = """
import sys
from pathlib import Path
from nexa_ds.cluster.launcher import Placement
from nexa_ds.cluster.ranks import join
from nexa_ds.cluster.stopping import StopRequest
from nexa_ds.session.request import Request
world = join(Placement(), 60)
from nexa_ds.train import pretrain
for stop_after in (7, None, None):
    request = Request(Path(sys.argv[3]), sys.argv[1], (), (sys.argv[2],), stop_after)
    assert pretrain(request, request.load_config(), world, StopRequest(), sys.exit) == 0
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """The start of a command that runs Python on the release's code."""
    folder = tmp_path_factory.mktemp(request.param)
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has the commit {request.param}")
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    python = ["env", f"PYTHONPATH={folder}", "CUDA_VISIBLE_DEVICES=", sys.executable, "-P"]
    assert str(folder) in run(*python, "-c", "import nexa_ds; print(nexa_ds.__file__)").stdout
    return python


@pytest.fixture(scope="module")
def project(release, tmp_path_factory):
    """A folder with raw files, a config that extends a shipped one, and the release's corpus."""
    folder, records = tmp_path_factory.mktemp("project"), sample_records()
    for name in ("notes", "proteins", "saved"):
        (folder / "raw" / name).mkdir(parents=True)
    for index, record in enumerate(records[:12]):
        (folder / f"raw/notes/{index}.tex").write_text(LATEX % (index, record["text"]))
    chains = (f">chain {index}\n{'MKTAYIAKQR' * (index + 2)}\n{'GLVW' * index}\n" for index in range(12))
    (folder / "raw/proteins/chains.fasta").write_text("".join(chains))
    roles = ["user", "assistant"] * 2
    turns = [records[start : start + 4] for start in range(12, 60, 4)]
    chats = [
        [{"role": role, "content": one["text"][:60]} for role, one in zip(roles, own, strict=True)] for own in turns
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
    (folder / "own.yaml").write_text(SMALL.replace("steps: 20", "steps: 8").replace("tiny-v1", "tiny"))
    run(*release, "-m", "nexa_ds", "prepare", "raw", "--out", "corpus", "--vocab-size", 400, cwd=folder)
    return folder


def test_public_names_flags_and_keys_still_take_their_arguments(release):
    script = ROOT / "tests/public_names.py"
    old = json.loads(run(*release, script).stdout.splitlines()[-1])
    new = json.loads(run("env", f"PYTHONPATH={ROOT}", sys.executable, script, "--imports").stdout.splitlines()[-1])

    def still_takes(was, now):
        by_place = [name for name, kind, _ in was if kind.startswith("POSITIONAL")]
        keeps_order = by_place == [name for name, kind, _ in now if kind.startswith("POSITIONAL")][: len(by_place)]
        names, required = ({name for name, _, needed in now if needed or every} for every in (True, False))
        return keeps_order and {one[0] for one in was} <= names and required <= {one[0] for one in was if one[2]}

    assert len(old) > 800 and [name for name in old if name not in new or not still_takes(old[name], new[name])] == []


def test_the_v1_configs_are_the_releases_own(release):
    folder = Path(release[1].partition("=")[2], "ds_configs")
    for name in ("tiny", "mini", "cot", "ultramax"):
        assert (ROOT / f"ds_configs/{name}-v1.json").read_bytes() == (folder / f"{name}.json").read_bytes()


def test_the_same_files_give_the_same_corpus(project):
    """Except that LaTeX is now converted, and that every reply of a conversation ends."""
    nexa("prepare", "raw", "--out", "again", "--tokenizer", "corpus", cwd=project)
    was, now = (json.loads((project / name / "manifest.json").read_bytes()) for name in ("corpus", "again"))
    for domain in ("proteins", "saved"):
        for split in ("train", "validation"):
            del now["domains"][domain][split]["identity"]
        assert was["domains"][domain] == now["domains"][domain]
        files = list((project / "corpus").glob(was["domains"][domain]["train"]["shard"][:4] + "-*"))
        assert len(files) == 6 and all(
            file.read_bytes() == (project / "again" / file.name).read_bytes() for file in files
        )
    assert [now["domains"][name]["documents"] for name in ("chats", "notes", "saved")] == [24, 12, 9]
    assert was["tokenizer_fingerprint"] == now["tokenizer_fingerprint"]
    report = json.loads(nexa("inspect", "corpus", "--json", cwd=project).stdout)
    assert report["tokens"] == was["tokens"] and report["inputs"] == []


@pytest.mark.parametrize(
    "flags",
    [
        [*TINY, "--data", "corpus"],
        [*TINY, "--data", "raw", *sets(nexa__optimizer__name="azure_sky", nexa__data__vocab_size=400)],
        ["--config", "own.yaml", "--data", "raw", *sets(nexa__optimizer__name="adamw")],
        ["--config", "own.yaml", "--data", "corpus", "--ranks", 2, *sets(expert_parallel__autoep_size=2)],
    ],
    ids=["shipped-corpus-adamw", "shipped-raw-azure_sky", "file-raw-adamw", "file-corpus-azure_sky"],
)
def test_a_paused_run_resumes_to_the_releases_own_losses(release, project, tmp_path, flags):
    old = [*release, "-m", "nexa_ds", "pretrain", *flags, "--out"]
    run(*old, tmp_path / "whole", cwd=project)
    run(*old, tmp_path / "paused", "--stop-after", 3, cwd=project)
    nexa("pretrain", *flags, "--out", tmp_path / "paused", cwd=project)
    assert events(tmp_path / "paused", "resume") == ["Resuming from step 3."]
    assert_same_run(tmp_path / "whole", tmp_path / "paused")
    losses = [[row["loss"] for row in log(tmp_path / name)] for name in ("whole", "paused")]
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)


def test_a_released_run_branches_takes_another_corpus_and_passes_on_its_experts(release, project, tmp_path):
    old, out = [*release, "-m", "nexa_ds"], tmp_path / "run"
    run(*old, "pretrain", "--config", "own.yaml", "--data", "raw", "--out", out, cwd=project)
    run(*old, "export", out, "--out", tmp_path / "model")
    nexa("verify", *(out / "corpus").glob("*/"), "--add-checksums")
    Trainer(out=tmp_path / "branch", branch_from=f"{out}@5").train()
    assert column(tmp_path / "branch") == pytest.approx(column(out), abs=1e-5)
    before, more = manifest(out), write_jsonl(tmp_path / "more.jsonl", distinct_records(["art"], 400, 0))
    Trainer(None, [project / "raw", more], out.rename(tmp_path / "moved"), 9, allow_changes=True).train()
    after = manifest(tmp_path / "moved")
    assert after["corpus"]["domains"] == ["art", *before["corpus"]["domains"]]
    assert all(
        now[:2] >= was[:2]
        for was, now in zip(before["progress"]["cursor"], after["progress"]["cursor"][1:], strict=True)
    )
    assert [order["groups"][0][0] for order in after["corpus"]["order"].values()] == [0, 1, 2, 3, "art"]
    Trainer(project / "own.yaml", more, tmp_path / "tuned", 1, init_from=tmp_path / "model").train()
    assert manifest(tmp_path / "tuned")["experts"] == after["experts"] == before["experts"] != {}


def test_a_study_goes_on(release, project, tmp_path):
    command = ["tune", "--config", "own.yaml", "--data", "corpus", "--out", tmp_path, "--steps", 4, "--trials"]
    run(*release, "-m", "nexa_ds", *command, 1, cwd=project)
    said = nexa(*command, 2, cwd=project).text
    assert "trial 1:" in said and "trial 0:" not in said


def test_task_files_logs_configs_and_exports_open(release, project, tmp_path):
    old, today = [*release, "-m", "nexa_ds"], NEXA
    run(*old, "task", "make", "reasoning", "--out", "task", "--count", 40, cwd=tmp_path)
    training = ["--data", "task/train.jsonl", "--out"]
    run(*old, "pretrain", "--config", project / "own.yaml", *training, "run", cwd=tmp_path)
    run(*old, "export", "run", "--out", "model", cwd=tmp_path)
    for command in (
        ["task", "score", "reasoning", "model", "--data", "task", "--max-new-tokens", 4, "--json"],
        ["generate", "model", "--prompt", "What is", "--max-new-tokens", 8],
    ):
        assert run(*today, *command, cwd=tmp_path).stdout == run(*old, *command, cwd=tmp_path).stdout != ""
    evaluation = json.loads(nexa("eval", "model", "--data", "task/train.jsonl", "--json", cwd=tmp_path).stdout)
    assert evaluation["val_loss"] == pytest.approx(log(tmp_path / "run", "evals")[-1]["val_loss"], abs=1e-5)
    nexa("verify", "run", cwd=tmp_path)
    assert "no checksums" in nexa("verify", "model", cwd=tmp_path).stdout
    assert json.loads(nexa("plan", "--from-run", "run", "--json", cwd=tmp_path).stdout)["hours"] > 0
    nexa("dashboard", "run", "--html", "page.html", cwd=tmp_path)
    shutil.copytree(tmp_path / "model", tmp_path / "kept")
    nexa("export", "run", "--out", "model", cwd=tmp_path)
    now, was = (load_file(tmp_path / name / "model.safetensors") for name in ("model", "kept"))
    assert_identical(now, was | {"lm_head.weight": was["model.embed_tokens.weight"]})
    nexa("pretrain", "--config", "run/config.json", *training, "again", cwd=tmp_path)
    assert_same_run(tmp_path / "run", tmp_path / "again")


def test_a_program_written_against_the_released_loop(reference, config, corpus, tmp_path):
    run(sys.executable, "-c", PROGRAM, config, corpus, tmp_path)
    assert [row["loss"] for row in log(tmp_path)] == [row["loss"] for row in log(reference)]
    assert log(tmp_path, "evals")[-1] == log(reference, "evals")[-1] and len(events(tmp_path, "done")) == 2
