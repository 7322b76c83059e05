"""Nothing of the user's is overwritten, opened up to others, or named in what is made to be sent."""

import errno
import json
import os
import shutil
import stat
import tarfile
from pathlib import Path

import pytest
from browser import add_event, made_up
from helpers import ROOT, sample_records, write_jsonl

from nexa_ds import InputError, Trainer, export, prepare
from nexa_ds.cli import main
from nexa_ds.hf import export as exporting
from nexa_ds.hf import gguf as gguf_export
from nexa_ds.ingest import prepare as preparing
from nexa_ds.privacy import Redactor
from nexa_ds.storage import files
from nexa_ds.storage.pages import write_page
from nexa_ds.tasks.files import make_task

PAGE = '<!doctype html><meta charset="utf-8">'
ACCOUNT = "jdoe42"


def status_of(*arguments):
    with pytest.raises(SystemExit) as end:
        main(list(map(str, arguments)))
    return end.value.code


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def contents(path):
    return {file.name: file.read_bytes() for file in (path.iterdir() if path.is_dir() else [path])}


def unpacked(release, folder):
    with tarfile.open(ROOT / f"tests/releases/{release}.tar.xz") as archive:
        archive.extractall(folder)
    return folder


def assert_needs_overwrite(run, out, cause):
    before = contents(out)
    with pytest.raises(InputError, match=f"{cause}.*--overwrite"):
        export(run, out)
    assert contents(out) == before


@pytest.fixture(scope="module")
def namesakes(config, corpus, tmp_path_factory):
    """Three runs that are all called `run`. The second has another weight decay, and the third one more setting."""
    runs = [tmp_path_factory.mktemp("project") / "run" for _ in range(3)]
    for run, own in zip(
        runs, ({}, {"nexa.optimizer.weight_decay": 0.3}, {"nexa.data.mixture.physics": 1}), strict=True
    ):
        Trainer(config, corpus, run, overrides=own, stop_after=2).train()
    return runs


@pytest.fixture
def page_commands(namesakes, tmp_path):
    make_task("reasoning", tmp_path / "task", None, 30, 0.2, 0)
    run, scoring = namesakes[0], ["--data", tmp_path / "task", "--limit", 1, "--max-new-tokens", 1]
    return [
        ["dashboard", run, "--html"],
        ["experts", run, "--prompt", "The cell", "--html"],
        ["task", "score", "reasoning", run, *scoring, "--plot"],
    ]


def test_a_page_replaces_only_a_page_of_nexas(page_commands, namesakes, tmp_path, capsys):
    (tmp_path / "mine.html").write_text(PAGE + "<title>Nexa</title>My notes")
    (tmp_path / "link.html").symlink_to(namesakes[0] / "metrics.jsonl")
    (tmp_path / "empty.jsonl").touch()
    for number, command in enumerate(page_commands):
        for name in ("mine.html", "link.html", "empty.jsonl", "task"):
            before = contents(tmp_path / name)
            assert status_of(*command, tmp_path / name) == 2 and contents(tmp_path / name) == before
            assert str(tmp_path / name) in capsys.readouterr().err
        page = tmp_path / f"new/{number}.html"
        assert status_of(*command, page) == 0
        marked = page.read_text()
        for text in (marked, marked.replace('<meta name="generator" content="Nexa">', "", 1)):  # as earlier releases
            page.write_text(text)
            page.chmod(0o600)
            write_page(page, PAGE + "New")
            assert page.read_text().endswith("New") and mode(page) == 0o600


def test_a_full_disk_leaves_the_old_page(tmp_path, monkeypatch):
    def fill(draft, content):
        assert mode(draft) == 0o600
        with open(draft, "wb") as file:
            file.write(content[:9])
        raise OSError(errno.ENOSPC, "No space left on device")

    write_page(tmp_path / "page.html", PAGE + "Old")
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", fill)
    with pytest.raises(OSError, match="No space"):
        write_page(tmp_path / "page.html", PAGE + "New")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["model", "model.gguf"])
def test_only_the_same_run_replaces_an_export_unasked(namesakes, tmp_path, name):
    run, out = shutil.copytree(namesakes[0], tmp_path / "moved"), export(namesakes[0], tmp_path / name)
    for other in namesakes[1:]:
        assert_needs_overwrite(other, out, "another")
    Trainer(out=run, overrides={"nexa.optimizer.lr": 0.001}, allow_changes=True, stop_after=3).train()
    shutil.rmtree(run / "checkpoints/step-00000002")
    before = contents(out)
    assert contents(export(run, out)) != before
    Trainer(out=tmp_path / "branch", branch_from=run, stop_after=4).train()
    assert_needs_overwrite(tmp_path / "branch", out, "another")
    assert status_of("export", namesakes[1], "--out", out, "--overwrite") == 0
    assert_needs_overwrite(run, out, "another")


def test_a_gguf_without_a_record_is_known_by_its_weights(namesakes, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(gguf_export, "_source_of", lambda stored: None)
        out = export(namesakes[0], tmp_path / "model.gguf", dtype="q8_0")
    assert_needs_overwrite(namesakes[1], out, "another")
    export(namesakes[0], out)
    export(export(namesakes[0], tmp_path / "model"), out)


def test_edits_and_other_files_in_an_export_are_kept(namesakes, tmp_path, monkeypatch):
    run, out = namesakes[0], export(namesakes[0], tmp_path / "model")
    for name, text in (("README.md", "My own card"), ("generation_config.json", '{"temperature": 0.6}')):
        (out / name).write_text(text)
        assert_needs_overwrite(run, out, f"{name} has been edited")
        assert (export(run, out, overwrite=True) / name).read_text() != text
    monkeypatch.setattr(exporting, "check_export", lambda *_: (out / "LICENSE").write_text("Mine"))
    for refusal in ("changed during the export", "such as LICENSE"):
        with pytest.raises(InputError, match=refusal):
            export(run, out, overwrite=True)
        assert (out / "LICENSE").read_text() == "Mine"
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/README.md").write_text("Mine")
    with pytest.raises(InputError, match="other than an earlier export"):
        export(run, tmp_path / "notes", overwrite=True)


@pytest.mark.parametrize("release", ["abcf490", "0484f07"])
def test_an_earlier_releases_export_is_still_its_runs_own(release, tmp_path):
    project = unpacked(release, tmp_path)
    run, model = project / "runs/finished", project / "model"
    assert_needs_overwrite(project / "runs/two-ranks", model, "another run")
    edited, again = (shutil.copytree(model, tmp_path / name) for name in ("edited", "again"))
    (edited / "README.md").write_text((model / "README.md").read_text() + "\nPlease cite us.\n")
    assert_needs_overwrite(run, edited, "README.md has been edited")
    export(run, model)
    shutil.rmtree(run / "checkpoints/step-00000008")  # the exported step
    export(run, again)


@pytest.mark.parametrize("kind", ["corpus", "model"])
def test_a_private_folder_stays_private(kind, namesakes, raw, corpus, tmp_path, monkeypatch):
    def publish(draft, target):
        is_open.append(all(mode(one) & 0o011 for one in (draft, *draft.parents) if tmp_path in one.parents))
        files.publish(draft, target)

    def write():
        if kind == "corpus":
            return prepare(raw, out, tokenizer=corpus, workers=1, overwrite=True)
        return export(namesakes[0], out)

    out, is_open = tmp_path / kind, []
    monkeypatch.setattr(preparing if kind == "corpus" else exporting, "publish", publish)
    out.mkdir(0o700)
    assert mode(write()) == 0o700
    out.chmod(0o755)
    for file in out.iterdir():
        file.chmod(0o600)
    (out / "tokenizer_config.json").unlink()
    assert mode(write()) == 0o755 and {mode(file) for file in out.iterdir()} == {0o600} and is_open == [False, False]


def test_a_run_a_task_and_a_gguf_keep_their_modes(namesakes, tmp_path):
    run, file = shutil.copytree(namesakes[0], tmp_path / "run"), export(namesakes[0], tmp_path / "model.gguf")
    (tmp_path / "task").mkdir()
    modes = dict.fromkeys((file, *run.glob("*.json*")), 0o600) | dict.fromkeys((run, tmp_path / "task"), 0o700)
    for path in modes:
        path.chmod(modes[path])
    Trainer(out=run, stop_after=3).train()
    export(run, file)
    make_task("reasoning", tmp_path / "task", None, 30, 0.2, 0)
    assert {path: mode(path) for path in modes} == modes


def test_a_replaced_file_never_opens_to_another_group(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    if not (groups := {*os.getgroups(), *([12345] if os.geteuid() == 0 else [])} - {os.getegid()}):
        pytest.skip("needs a second group")
    files.write_text(file := tmp_path / "file", "")
    os.chown(file, -1, min(groups))
    file.chmod(0o640)
    files.write_text(file, "new")
    assert (file.stat().st_gid, mode(file)) == (min(groups), 0o640)
    monkeypatch.setattr(os, "chown", refuse)
    files.write_text(file, "newer")
    assert mode(file) == 0o600


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    (home := tmp_path / "Secret Lab" / ACCOUNT).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    return home


@pytest.mark.parametrize(
    ("text", "public"),
    [
        (
            "Saved in /srv/lab/runs/a. Next: --data=/srv/b,'/srv/c/d.jsonl'",
            "Saved in …/a. Next: --data=…/b,'…/d.jsonl'",
        ),
        ("HOME/papers/a.pdf and HOME", "…/a.pdf and …/user"),
        ("/home/other, ~other/x/y, ../../other/z, file:///srv/w", "…/user, …/y, …/z, …/w"),
        (f"scratch/{ACCOUNT}/run on {ACCOUNT}-laptop", "scratch/user/run on user-laptop"),
        ("I/O at 3 MB/s, 1 / 2, https://example.org/a/b, </b>", "I/O at 3 MB/s, 1 / 2, https://example.org/a/b, </b>"),
    ],
)
def test_paths_are_cut_down_and_nothing_else(own_home, text, public):
    assert Redactor().text(text.replace("HOME", str(own_home))) == public


def test_nothing_that_is_sent_names_a_path_or_an_account(config, own_home, tmp_path):
    write_jsonl(own_home / "a.jsonl", sample_records(12))
    run, sent = tmp_path / f"{ACCOUNT}-run", tmp_path / "sent"
    Trainer(config, own_home, run, steps=2).train()
    add_event(run, "failed", f"No such file: '{own_home}/a.jsonl'")
    others = [made_up(folder / "run", 10) for folder in (own_home, tmp_path)]
    (own_home / "task.py").write_text((ROOT / "examples/reverse_task.py").read_text())
    make_task(task := f"{own_home}/task.py:Reverse", tmp_path / "task", None, 30, 0.2, 0)
    scoring = ["--data", tmp_path / "task", "--limit", 1, "--max-new-tokens", 1]
    for command in (
        ["dashboard", run, *others, "--html", sent / "dashboard.html"],
        ["experts", run, "--prompt", "The cell", "--html", sent / "experts.html"],
        ["task", "score", task, run, *scoring, "--plot", sent / "score.html"],
        ["export", run, "--out", sent / "model"],
        ["export", run, "--out", sent / f"{ACCOUNT}.gguf"],
    ):
        assert status_of(*command) == 0
    for file in filter(Path.is_file, sent.rglob("*")):
        assert not [
            name for name in (ACCOUNT, "Secret Lab", str(tmp_path.parent)) if name.encode() in file.read_bytes()
        ], file
    assert json.loads((sent / "model/config.json").read_text())["nexa_lineage"][0]["run"] == "user-run"


def test_verify_reads_a_runs_own_corpus(config, raw, tmp_path, capsys):
    Trainer(config, raw, tmp_path / "first", stop_after=1).train()
    run = (tmp_path / "first").rename(tmp_path / "moved")
    assert status_of("verify", run) == 0
    file = next(run.glob("corpus/*/0000-train.tokens"))
    file.write_bytes(b"\xff" + file.read_bytes()[1:])
    assert status_of("verify", run) == 1 and f"{file} does not match" in capsys.readouterr().out
    shutil.rmtree(run / "corpus")
    assert status_of("verify", run) == 1 and "DAMAGED: it is missing" in capsys.readouterr().out
