"""Damaged corpora, checkpoints and exports, and commands that overlap."""

import json
import os
import random
import shutil
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    NEXA,
    assert_identical,
    column,
    events,
    finish,
    kept_steps,
    layout,
    log,
    nexa,
    run,
    sample_records,
    start,
    state,
    wait_until,
    write_jsonl,
)
from hypothesis import given
from hypothesis import strategies as st
from shapes import as_by_many_ranks, wide_corpus

from nexa_ds import InputError, NexaError, Trainer, export, prepare
from nexa_ds.checkpoint.manifest import MANIFEST, read_manifest, write_record
from nexa_ds.checkpoint.restore import newest_usable, resumed_state
from nexa_ds.checkpoint.retention import prune
from nexa_ds.checkpoint.store import accepted_record, find_damage
from nexa_ds.checkpoint.tensors import RankFiles
from nexa_ds.cli import main
from nexa_ds.cluster.out_of_memory import Rescue
from nexa_ds.config.nexa_section import Checkpoint
from nexa_ds.corpus import blocks
from nexa_ds.corpus import trained as hash_files
from nexa_ds.corpus.store import Corpus
from nexa_ds.dashboard.runs import FollowedRun
from nexa_ds.hf import export as exporting
from nexa_ds.hf.stored import open_model


def verify(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main(["verify", *map(str, arguments)])
    return end.value.code, "".join(capsys.readouterr())


def flip(file, bit):
    content = bytearray(file.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    file.write_bytes(content)


def read_all(path):
    corpus = Corpus([path])
    texts = [tokens.tolist() for split in ("train", "validation") for _, tokens in corpus.documents(split)]
    return corpus.fingerprint, corpus.tokenizer.definition, texts


def as_released(corpus):
    manifest = json.loads((corpus / "manifest.json").read_text())
    for shard in (entry[split] for entry in manifest["domains"].values() for split in ("train", "validation")):
        shard.pop("identity", None)
    manifest.pop("job", None), manifest.pop("checksums")
    (corpus / "manifest.json").write_text(json.dumps(manifest))
    (corpus / "checksums.bin").unlink()
    return corpus


@pytest.fixture
def copy(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "corpus")


@given(st.integers(1, 5000), st.integers(0, 2**32))
def test_an_array_read_by_blocks_is_the_array(tmp_path_factory, length, seed):
    rng, file, budget = np.random.default_rng(seed), tmp_path_factory.mktemp("array") / "ends", blocks.Budget()
    (values := rng.integers(1, 9, length).cumsum()).tofile(file)
    budget.spare_bytes = 0
    stored, wanted = blocks.StoredArray(file, "<i8", length, budget), rng.integers(0, values[-1], rng.integers(1, 9))
    assert stored.count_up_to(wanted).tolist() == values.searchsorted(wanted, "right").tolist()
    starts, stops = np.sort(rng.integers(0, length, (2, 5)), 0)
    places, held = stored.covering(starts, stops + 1 - starts)
    for place, first, stop in zip(places, starts, stops + 1, strict=True):
        assert held[place : place + stop - first].tolist() == stored[first:stop].tolist() == values[first:stop].tolist()


def test_any_flipped_bit_in_a_corpus_is_caught(copy):
    rng, sound = random.Random(0), read_all(copy)
    for file in sorted(set(copy.iterdir()) - set(copy.glob("*.jsonl"))):
        size = 8 * file.stat().st_size
        for bit in [0, size - 1, *rng.sample(range(size), 200 if file.name == "manifest.json" else 12)]:
            flip(file, bit)
            with pytest.raises(InputError, match=file.name):
                hash_files.read_all(file) if file.suffix in (".ids", ".grams") else read_all(copy)
            flip(file, bit)
    assert read_all(copy) == sound


def test_any_flipped_bit_in_a_checkpoint_is_caught(reference, tmp_path):
    rng, out = random.Random(0), shutil.copytree(reference, tmp_path / "run")
    folder = out / "checkpoints/step-00000020"
    sound, record = read_manifest(folder), accepted_record(out)
    for file in [*sorted(folder.iterdir()), out / "run.json"]:
        for bit in rng.sample(range(8 * file.stat().st_size), 60):
            flip(file, bit)
            if file.name == "run.json":
                assert accepted_record(out) in (record, sound)
            else:  # a manifest may spell the same number in another way
                assert find_damage(folder) or (file.name == "manifest.json" and read_manifest(folder) == sound)
            flip(file, bit)
    write_record(
        folder / MANIFEST, sound.replace(files={"../step-00000015/tokenizer.json": sound.files["tokenizer.json"]})
    )
    assert "outside the checkpoint" in find_damage(folder)[0]


def test_the_dashboard_does_not_believe_a_changed_record(reference, tmp_path):
    def corpus_shown():
        followed = FollowedRun(out, "run")
        followed.update()
        return followed.settings.get("corpus")

    out = shutil.copytree(reference, tmp_path / "run")
    fingerprint = accepted_record(out).corpus.fingerprint
    sound = corpus_shown()
    assert fingerprint[:8] in sound
    for file in (out / "run.json", *sorted(out.glob("checkpoints/*/manifest.json"), reverse=True)):
        assert corpus_shown() == sound
        file.write_text(file.read_text().replace(fingerprint, fingerprint[::-1]))
    assert corpus_shown() is None


@pytest.mark.parametrize("harm", ["zeroed", "truncated", "replaced", "replaced without checksums", "unreadable"])
def test_text_never_changes_under_a_run(reference, config, corpus, copy, tmp_path, monkeypatch, harm):
    monkeypatch.setattr(blocks, "_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(blocks, "_OPEN_FILES", 1)
    file, out = copy / "0001-train.tokens", tmp_path / "run"
    trainer = Trainer(config, as_released(copy) if "without" in harm else copy, out)
    trainer.train_step(), trainer.train_step()
    with monkeypatch.context() as broken, pytest.raises(NexaError, match="corpus/.*saved at step") as stop:
        if harm == "unreadable":
            broken.setattr(os, "preadv", lambda *_: os.read(-1, 1))
        elif harm.startswith("replaced"):
            prepare(write_jsonl(tmp_path / "new.jsonl", sample_records(60, 1)), copy, tokenizer=corpus, overwrite=True)
        else:
            half = file.stat().st_size // 2
            file.write_bytes(file.read_bytes()[:half] + bytes(half * (harm == "zeroed")))
        trainer.train()
    assert stop.value.exit_status == (1 if harm == "unreadable" else 2) and kept_steps(out)[-1] == len(log(out)) < 20
    shutil.rmtree(copy)
    shutil.copytree(corpus, copy)
    Trainer(config, copy, out).train()
    assert column(out) == pytest.approx(column(reference), abs=1e-6)


@pytest.mark.slow
def test_damage_that_one_rank_finds_stops_all_with_a_save(config, corpus, tmp_path):
    large = wide_corpus(tmp_path / "corpus", corpus, parts=1, domains=1, tokens=2**21)
    command = ["pretrain", "--config", config, "--data", large, "--ranks", 2, *layout(2, 2), "--out"]
    nexa(*command, tmp_path / "unbroken")
    file = next(large.glob("*/*-train.tokens"))
    sound = file.read_bytes()
    file.write_bytes(bytes(byte ^ (at % 2**17 == 99) for at, byte in enumerate(sound)))
    assert f"{file} does not match" in nexa(*command, tmp_path / "run", status=2).stderr
    assert 0 < kept_steps(tmp_path / "run")[-1] == len(log(tmp_path / "run")) < 20
    file.write_bytes(sound)
    nexa(*command, tmp_path / "run")
    assert_identical(state(tmp_path / "run", 20), state(tmp_path / "unbroken", 20))


def test_a_released_corpus_gets_checksums_in_place(copy, capsys):
    identities, sound = Corpus([copy]).split("train", 1).identities, read_all(copy)
    file = as_released(copy) / "0000-train.tokens"
    assert read_all(copy) == sound and Corpus([copy]).split("train", 1).identities == identities
    assert verify(capsys, copy)[0] == 0 and not (copy / "checksums.bin").exists()
    content = file.read_bytes()
    file.write_bytes(bytes(len(content)))
    status, text = verify(capsys, copy, "--add-checksums")
    assert status == 1 and file.name in text and not (copy / "checksums.bin").exists()
    file.write_bytes(content)
    assert verify(capsys, copy, "--add-checksums")[0] == 0 and read_all(copy) == sound
    flip(file, 16)
    assert f"{file} does not match" in verify(capsys, copy)[1]


@pytest.mark.parametrize("name", ["../other/0000-train", "/etc/hostname", ".."])
def test_a_manifest_cannot_point_outside(copy, name):
    manifest = as_released(copy) / "manifest.json"
    manifest.write_text(manifest.read_text().replace("0000-train", name))
    with pytest.raises(InputError, match="outside the corpus"):
        Corpus([copy])


def test_no_corpus_lends_another_a_part(corpus, tmp_path, capsys):
    for seed, name in enumerate("ab"):
        file = write_jsonl(tmp_path / f"{name}.jsonl", sample_records(5, seed))
        for part in ("0/2", "1/2"):
            prepare(file, tmp_path / name, tokenizer=corpus, part=part, workers=1)
    a0, a1, b0, b1 = sorted(tmp_path.glob("?/part-*"))
    assert len(Corpus([tmp_path / "a", tmp_path / "b"]).paths) == 4
    with pytest.raises(InputError, match="missing"):
        Corpus([a0, b1])
    shutil.rmtree(b1)
    assert verify(capsys, tmp_path / "b")[0] == 1
    for parts in ([a0, a1, b0], map(as_released, [a0, a1, b0])):
        with pytest.raises(InputError, match=rf"{b0} is one of 2 parts, and \[1\] are missing"):
            Corpus(list(parts))


def test_an_export_has_one_writer_and_outlasts_pruning(reference, tmp_path, monkeypatch, capsys):
    out, model, write = shutil.copytree(reference, tmp_path / "run"), tmp_path / "model", exporting.write_model

    def meanwhile(*arguments):
        with pytest.raises(InputError, match="model is in use by another job"):
            export(reference, model)
        prune(out, Checkpoint(keep=1, keep_best=False))
        return write(*arguments)

    monkeypatch.setattr(exporting, "write_model", meanwhile)
    export(out / "checkpoints/step-00000005", model)
    assert 5 in kept_steps(out) and 10 not in kept_steps(out) and sorted(tmp_path.iterdir()) == [model, out]
    prune(out, Checkpoint(keep=1, keep_best=False))
    assert 5 not in kept_steps(out) and verify(capsys, model)[0] == 0
    opened = open_model(model)
    monkeypatch.undo()
    export(out, model)
    with pytest.raises(InputError, match="replaced while it was read"):
        opened.weights.read("model.norm.weight", [32])
    flip(model / "model.safetensors", 8 * 50_000)
    status, text = verify(capsys, model)
    assert status == 1 and "model.safetensors fails its checksum" in text
    with pytest.raises(InputError, match="model.safetensors fails its checksum"):
        open_model(model)


@pytest.mark.slow
def test_readers_succeed_while_a_run_saves_and_prunes(job, tmp_path, capsys):
    flags = layout(checkpoint__every=1, checkpoint__keep=1, checkpoint__keep_best=False)
    training, notices, steps = start(*NEXA, "pretrain", *job, tmp_path, "--steps", 60, *flags), [], set()
    try:
        wait_until(lambda: kept_steps(tmp_path) or training.poll() is not None)
        while training.poll() is None:
            assert verify(capsys, tmp_path)[0] == 0
            stored = open_model(tmp_path, notices.append)
            assert stored.weights.read("model.norm.weight", [32]).isfinite().all() and stored.path.exists()
            steps.add(stored.manifest.step)
    finally:
        statuses, outputs = finish([training])
    assert statuses == [0] and len(steps) > 1 and not notices, outputs


def test_a_kill_at_any_rename_leaves_the_old_corpus_or_the_new(corpus, tmp_path, monkeypatch):
    old, new = (write_jsonl(tmp_path / f"{seed}.jsonl", sample_records(3, seed)) for seed in (0, 1))
    results = [read_all(prepare(file, tmp_path / file.stem, tokenizer=corpus, workers=1)) for file in (old, new)]
    seen = []
    for moment in range(3):
        out, chances = shutil.copytree(tmp_path / "0", tmp_path / f"out-{moment}"), iter(range(99))

        def rename(*paths, rename=os.rename, chances=chances, moment=moment):
            if next(chances) == moment:
                raise KeyboardInterrupt
            rename(*paths)

        with monkeypatch.context() as killing, pytest.raises(KeyboardInterrupt):
            killing.setattr(os, "rename", rename)
            prepare(new, out, tokenizer=corpus, workers=1, overwrite=True)
        seen.append(results.index(read_all(out)))
        assert read_all(prepare(new, out, tokenizer=corpus, workers=1, overwrite=True)) == results[1]
    assert seen == [0, 0, 1] and not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize(
    "name", ["0000-train.tokens", "0001-train.ends", "job.json", "progress.sqlite", "tokenizer.json"]
)
def test_damaged_work_in_progress_is_done_again(corpus, raw, tmp_path, monkeypatch, name):
    options = {"vocab_size": 400, "validation_fraction": 0.1, "workers": 1}
    with monkeypatch.context() as killing, pytest.raises(ZeroDivisionError):
        killing.setattr("nexa_ds.ingest.prepare._manifest", lambda *_: 1 / 0)
        prepare(raw, tmp_path / "corpus", **options)
    flip(tmp_path / "corpus.partial" / name, 70)
    assert read_all(prepare(raw, tmp_path / "corpus", **options)) == read_all(corpus)


def test_overwriting_a_corpus_deletes_nothing_else(copy, raw):
    with pytest.raises(InputError, match="also holds sample.jsonl"):
        prepare(shutil.copy(raw, copy), copy, overwrite=True)


def test_linked_and_misnamed_checkpoints(reference, tmp_path, capsys):
    folder = shutil.copytree(reference, tmp_path / "run") / "checkpoints"
    (folder / "step-00000005").symlink_to((folder / "step-00000005").rename(tmp_path / "moved"))
    (folder / "step-00000001").symlink_to(tmp_path / "unmounted")
    (folder / "step-00000010").rename(folder / "step-00000011")
    status, text = verify(capsys, folder.parent)
    assert status == 1 and "01  DAMAGED" in text and "05  ok" in text and "11  DAMAGED: it holds step 10" in text
    prune(folder.parent, Checkpoint(keep=1, keep_best=False))
    assert not list(folder.glob("*step-00000005*")) and not find_damage(tmp_path / "moved")


def test_bad_log_lines_and_a_disk_that_reports_no_room_stop_nothing(reference, config, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    Trainer(config, corpus, tmp_path, stop_after=5).train()
    for file in tmp_path.glob("*.jsonl"):
        file.write_bytes(
            b'{"step": 1}\n{"step": "x", "kind": 1}\n\xff\0\n'
            + b"[" * 10**5
            + b"\n"
            + file.read_bytes()
            + b'{"step": null}\n{"st'
        )
    assert Trainer(config, corpus, tmp_path).train()["loss"] == pytest.approx(column(reference)[-1], abs=1e-6)


def test_a_store_that_never_answers_does_not_hold_up_the_watchdog(tmp_path):
    rescue, answer, asked = Rescue(tmp_path, print, print), threading.Event(), []
    rescue.step_in_progress = 1
    rescue.listen(SimpleNamespace(check=lambda keys: asked.append(keys) or answer.wait()))
    wait_until(lambda: asked)
    for _ in range(3):
        rescue.poll()
    answer.set()
    wait_until(lambda: rescue._is_announced)
    assert len(asked) == 1


def test_a_checkpoint_of_512_ranks_opens_each_file_once(reference, tmp_path, monkeypatch):
    folder, whole, opened = as_by_many_ranks(reference, tmp_path, 512), state(reference, 20), Counter()
    name = "model.embed_tokens.weight"
    headers = {path: RankFiles().tensors(path) for path in folder.glob("*.safetensors")}
    monkeypatch.setattr(os, "open", lambda path, *rest, call=os.open: opened.update([path]) or call(path, *rest))
    for size, most in ((1, 512), (8, 140)):
        team = SimpleNamespace(rank=0, size=size, is_first=True, from_first=lambda work: work())
        team.gather = lambda own: [own, headers] if isinstance(own, dict) and size > 1 else [own]  # noqa: B023
        opened.clear()
        assert newest_usable(tmp_path, team, True, print, kept := RankFiles()) == folder
        for kind, reader in resumed_state(folder, team, kept).items():
            expected = torch.tensor(whole[f"{kind}/{name}"]).flatten().chunk(size)[0]
            assert torch.equal(reader.read(name, expected.shape), expected)
        assert set(opened.values()) == {1} and sum(path.suffix == ".safetensors" for path in opened) <= most


@pytest.mark.slow
def test_many_parts_and_domains_train_on_few_descriptors(config, corpus, tmp_path):
    wide = wide_corpus(tmp_path / "corpus", corpus, parts=64, domains=100, tokens=300)
    flags = ["--config", config, "--data", wide, "--out", tmp_path / "run", "--set", "nexa.eval.max_tokens=5000"]
    run("bash", "-c", 'ulimit -n 256 && exec "$@"', "-", *NEXA, "pretrain", *flags, "--set", "nexa.batch.tokens=8192")
    last = log(tmp_path / "run", "evals")[-1]
    assert events(tmp_path / "run", "done") and len(last["val_loss_by_domain"]) == 100 and last["val_tokens"] < 15_000
