"""Checkpoints: exact resumes, any layout, damage, and what is refused."""

import shutil

import pytest
from helpers import (
    assert_identical,
    assert_same_run,
    events,
    layout,
    log,
    nexa,
    sample_records,
    sets,
    state,
    write_jsonl,
)

from nexa_ds import Trainer
from nexa_ds.checkpoint.manifest import read_manifest
from nexa_ds.checkpoint.restore import state_readers
from nexa_ds.checkpoint.retention import steps_to_keep
from nexa_ds.checkpoint.store import find_damage
from nexa_ds.config.nexa_section import Checkpoint
from nexa_ds.corpus.store import Corpus
from nexa_ds.errors import InputError
from nexa_ds.run.changes import check_resume


def copy_up_to(source, target, step):
    shutil.copytree(source, target)
    for folder in (target / "checkpoints").iterdir():
        if int(folder.name[-8:]) > step:
            shutil.rmtree(folder)
    return target


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[int(at * len(content))] ^= 1
    path.write_bytes(content)


def test_resume_past_damage_is_bit_exact(expert_parallel, job, tmp_path):
    out = copy_up_to(expert_parallel, tmp_path / "run", 15)
    flip(out / "checkpoints/step-00000015/rank-00001.safetensors", 0.5)
    (out / "checkpoints/.step-00000020.partial").mkdir()  # a kill during a save
    with open(out / "metrics.jsonl", "a") as file:
        file.write('{"step": 21, "lo')
    assert "step-00000015  DAMAGED" in nexa("verify", out, status=1).stdout
    done = nexa("pretrain", *job, out, "--ranks", 2, *layout(2, 2))
    assert "falling back to step-00000010" in done.stdout and (out / "checkpoints/damaged-step-00000015").is_dir()
    assert_identical(state(expert_parallel, 20), state(out, 20))
    assert [(row["step"], row["loss"]) for row in log(out)] == [
        (row["step"], row["loss"]) for row in log(expert_parallel)
    ]
    assert nexa("verify", out).stdout.count(" ok") == 4


@pytest.mark.slow
def test_a_run_moves_from_two_ranks_to_one_to_three(reference, expert_parallel, job, tmp_path):
    out = copy_up_to(expert_parallel, tmp_path / "run", 5)
    assert "Paused" in nexa("pretrain", *job, out, "--stop-after", 12).stdout
    nexa("pretrain", *job, out, "--ranks", 3, *layout(3))
    assert_same_run(reference, out)
    ours, theirs = state(reference, 20), state(out, 20)
    for name in ours:
        assert abs(ours[name] - theirs[name]).max() <= 1e-3 * abs(ours[name]).max(), name
    cursors = [read_manifest(run / "checkpoints/step-00000020").progress.cursor for run in (reference, out)]
    assert cursors[0] == cursors[1]


def test_any_range_reads_back_exactly(expert_parallel):
    folder = expert_parallel / "checkpoints/step-00000020"
    readers = state_readers(folder, read_manifest(folder))
    for key, whole in state(expert_parallel, 20).items():
        kind, name = key.split("/")
        start, count = whole.size // 3, whole.size // 2
        assert (readers[kind].read(name, [count], start).numpy() == whole.ravel()[start : start + count]).all()


@pytest.mark.parametrize("name", ["manifest.json", "rank-00000.safetensors", "tokenizer.json"])
@pytest.mark.parametrize(
    "harm",
    [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9]), lambda path: flip(path, 0.4)],
)
def test_every_kind_of_damage_is_found(reference, tmp_path, name, harm):
    folder = shutil.copytree(reference / "checkpoints/step-00000020", tmp_path / "copy")
    assert find_damage(folder) == []
    harm(folder / name)
    assert name in find_damage(folder)[0]


def test_with_nothing_usable_it_stops_and_keeps_everything(reference, job, tmp_path):
    out = copy_up_to(reference, tmp_path / "run", 5)
    (out / "checkpoints/step-00000005/rank-00000.safetensors").write_bytes(b"")
    assert "no usable checkpoint" in nexa("pretrain", *job, out, status=2).stderr
    assert len(log(out)) == 20 and (out / "checkpoints/step-00000005").is_dir()


@pytest.mark.slow
def test_a_changed_recipe_or_corpus_needs_asking(reference, config, tmp_path):
    out, other = copy_up_to(reference, tmp_path / "run", 20), tmp_path / "other"
    nexa("prepare", write_jsonl(tmp_path / "other.jsonl", sample_records(seed=1)), "--out", other, "--tokenizer", out)
    command = [
        "pretrain",
        "--config",
        config,
        "--data",
        other,
        "--out",
        out,
        "--steps",
        22,
        *sets(nexa__checkpoint__keep=1),
    ]
    refusal = nexa(*command, status=2).stderr
    assert "nexa.steps: was 20, is 22" in refusal and "corpus: was" in refusal and "--allow-changes" in refusal
    nexa(*command, "--allow-changes")
    assert len(log(out)) == 22 and events(out, "change") and len(list((out / "checkpoints").iterdir())) <= 2


def test_another_model_or_tokenizer_is_never_allowed(reference, corpus):
    saved, text = read_manifest(reference / "checkpoints/step-00000020"), Corpus([corpus])
    with pytest.raises(InputError, match="num_hidden_layers: 2 there, 3 here"):
        check_resume(saved, saved.config.updated({"nexa.model.num_hidden_layers": 3}), text, reference, True)
    text.tokenizer_fingerprint = ""
    with pytest.raises(InputError, match="another tokenizer"):
        check_resume(saved, saved.config, text, reference, True)


def test_pruning_keeps_the_last_the_milestones_and_the_best():
    losses = {10: 3.0, 20: None, 30: 1.0, 40: 2.0, 50: None, 60: 2.5, 70: None}
    assert steps_to_keep(losses, Checkpoint(keep=2, milestone_every=40)) == {30, 40, 60, 70}
    assert steps_to_keep(losses, Checkpoint(keep=1, milestone_every=39, keep_best=False)) == {40, 70}
    assert steps_to_keep(losses, Checkpoint(keep=1, keep_best=False)) == {70}


def test_another_program_s_folder_is_left_alone(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "metrics.jsonl").write_text("theirs")
    with pytest.raises(InputError, match="would overwrite"):
        Trainer(out=tmp_path)
