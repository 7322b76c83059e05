"""What each release stored opens and resumes today, and what it documented still works. See releases/record.py."""

import json
import math
import shutil
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    assert_identical,
    column,
    distinct_records,
    events,
    log,
    manifest,
    nexa,
    printed_by,
    run,
    write_jsonl,
)
from releases.record import RUNS, SINCE_BRANCHES
from safetensors.numpy import load_file

from nexa_ds import Trainer, evaluate, export
from nexa_ds.storage.locks import exclusive

RELEASES = {"abcf490": RUNS, "0484f07": RUNS | SINCE_BRANCHES}
STOPPED = [(commit, name) for commit, runs in RELEASES.items() for name, (_, stop, last) in runs.items() if stop < last]


def unpacked(commit, folder, monkeypatch):
    """Enter a copy of the release's project. Returns what the release went on to give."""
    with tarfile.open(ROOT / f"tests/releases/{commit}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    monkeypatch.chdir(folder)
    return json.loads((folder / "expected.json").read_bytes())


@contextmanager
def in_place(commit, monkeypatch):
    """Enter the project where it was recorded. The first release knows a corpus and its raw files by their paths."""
    home = Path(f"/tmp/nexa-release-{commit}")
    with exclusive(home.parent, math.inf, f".{home.name}.lock"):
        shutil.rmtree(home, ignore_errors=True)
        yield unpacked(commit, home, monkeypatch)
        monkeypatch.chdir(ROOT)
        shutil.rmtree(home)


@pytest.fixture(params=RELEASES)
def release(request, monkeypatch):
    with in_place(request.param, monkeypatch) as expected:
        yield expected


def assert_as_recorded(out, recorded):
    assert events(out, "resume")[-1] == f"Resuming from step {recorded['stopped_at']}."
    for key in ("tokens", "lr", "loss"):
        assert column(out, key) == pytest.approx([row[key] for row in recorded["metrics"]], abs=1e-4 * (key == "loss"))
    assert_same_validation(log(out, "evals")[-1], recorded["evaluation"])


def assert_same_validation(now, recorded):
    """The protein that both releases held out is a near-copy of those that they trained on, so it is not scored."""
    fair = {name: loss for name, loss in recorded["val_loss_by_domain"].items() if name != "proteins"}
    assert now["val_loss_by_domain"] == pytest.approx(fair, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("commit", "name"), STOPPED)
def test_a_stopped_run_resumes_to_its_recorded_losses_with_the_same_command(commit, name, monkeypatch):
    with in_place(commit, monkeypatch) as expected:
        nexa("pretrain", *expected["runs"][name]["flags"], "--out", f"runs/{name}", "--stop-after", 8)
        assert_as_recorded(Path("runs", name), expected["runs"][name])


@pytest.mark.parametrize(("commit", "name"), [("abcf490", "raw"), *(("0484f07", name) for name in SINCE_BRANCHES)])
def test_a_stopped_run_resumes_by_its_folder_alone(commit, name, tmp_path, monkeypatch):
    recorded = unpacked(commit, tmp_path, monkeypatch)["runs"][name]
    Trainer(out=f"runs/{name}", stop_after=8).train()
    assert_as_recorded(Path("runs", name), recorded)


@pytest.mark.slow
def test_commands_flags_keys_and_python_names_still_take_their_arguments(release):
    old, new = release["interface"], json.loads(run(sys.executable, ROOT / "tests/releases/interface.py").stdout)

    def still_takes(was, now):
        by_place = [name for name, kind, _ in was if kind.startswith("POSITIONAL")]
        keeps_order = by_place == [name for name, kind, _ in now if kind.startswith("POSITIONAL")][: len(by_place)]
        names, required = ({name for name, _, needed in now if needed or every} for every in (True, False))
        return keeps_order and {one[0] for one in was} <= names and required <= {one[0] for one in was if one[2]}

    assert len(old) >= 200 and [name for name in old if name not in new or not still_takes(old[name], new[name])] == []


def test_the_v1_configs_are_the_first_releases_own(tmp_path, monkeypatch):
    unpacked("abcf490", tmp_path, monkeypatch)
    for name in ("tiny", "mini", "cot", "ultramax"):
        assert (ROOT / f"ds_configs/{name}-v1.json").read_bytes() == Path(f"ds_configs/{name}.json").read_bytes()


def test_the_same_files_give_the_same_documents(release, capsys):
    """Except that LaTeX is now converted, and that every reply of a conversation ends."""
    from nexa_ds import prepare
    from nexa_ds.corpus.store import Corpus

    def documents(folder):
        both = (one for split in ("train", "validation") for one in Corpus([Path(folder)]).documents(split))
        return sorted((domain, tokens.tolist()) for domain, tokens in both if domain in ("proteins", "saved"))

    prepare("raw", "again", tokenizer="corpus")
    assert documents("again") == documents("corpus") and len(documents("again")) == 21
    was, now = (json.loads(Path(name, "manifest.json").read_bytes()) for name in ("corpus", "again"))
    assert was["tokenizer_fingerprint"] == now["tokenizer_fingerprint"]
    assert json.loads(printed_by(capsys, "inspect", "corpus", "--json"))["tokens"] == was["tokens"]


@pytest.mark.slow
def test_a_finished_run_branches_takes_another_corpus_and_passes_on_its_experts(release, tmp_path):
    out = Path("runs/finished")
    Trainer(out="branch", branch_from=f"{out}@4").train()
    assert column(Path("branch")) == pytest.approx(column(out), abs=1e-4)
    before, more = manifest(Path("runs/raw")), write_jsonl(tmp_path / "more.jsonl", distinct_records(["art"], 400, 0))
    Trainer(None, ["raw", more], Path("runs/raw").rename("moved"), 9, allow_changes=True).train()
    after = manifest(Path("moved"))
    assert after["corpus"]["domains"] == ["art", *before["corpus"]["domains"]]
    assert all(
        now[:2] >= was[:2]
        for was, now in zip(before["progress"]["cursor"], after["progress"]["cursor"][1:], strict=True)
    )
    assert [order["groups"][0][0] for order in after["corpus"]["order"].values()] == [0, 1, 2, 3, "art"]
    assert after["experts"] == before["experts"] != {}
    Trainer("own.yaml", more, "tuned", 1, init_from="model").train()
    assert manifest(Path("tuned"))["experts"] == manifest(out)["experts"]


@pytest.mark.slow
def test_a_study_goes_on(release):
    said = nexa("tune", "--config", "own.yaml", "--data", "corpus", "--out", "study", "--steps", 4, "--trials", 2).text
    assert "trial 1:" in said and "trial 0:" not in said


@pytest.mark.slow
def test_task_files_logs_configs_and_exports_open(release, capsys):
    out = Path("runs/finished")
    for command, output in release["printed"]:
        assert printed_by(capsys, *command) == output != ""
    assert evaluate("model", "corpus")["val_loss"] == pytest.approx(log(out, "evals")[-1]["val_loss"], abs=1e-4)
    for folder in (out, "corpus", "model"):
        printed_by(capsys, "verify", folder)
    assert json.loads(printed_by(capsys, "plan", "--from-run", out, "--json"))["hours"] > 0
    printed_by(capsys, "dashboard", *Path("runs").iterdir(), "--html", "page.html")
    shutil.copytree("model", "kept")
    export(out, "model")
    now, was = (load_file(f"{name}/model.safetensors") for name in ("model", "kept"))
    assert_identical(now, was | {"lm_head.weight": was["model.embed_tokens.weight"]})
    Trainer(out / "config.json", "corpus", "again").train()
    assert column(Path("again")) == pytest.approx(column(out), abs=1e-4)
    assert_same_validation(log(Path("again"), "evals")[-1], log(out, "evals")[-1])
