"""What is reported as validation was not trained on, by the run or its ancestors, and nor was a near-copy."""

import json
import random
import shutil
import textwrap
from pathlib import Path

import pytest
from helpers import events, log, manifest, printed_by, write_jsonl
from papers import Made, write
from prose import TWINS, paper, sequences, trained_share, with_header

from nexa_ds import InputError, Trainer, evaluate, export, prepare
from nexa_ds.corpus.store import Corpus
from nexa_ds.inference.models import EvaluatedModel
from nexa_ds.run import validation

QUIZ = [{"question": f"Which gene is number {n}?", "choices": ["this", "that"], "answer": n % 2} for n in range(9)]


def texts(paths, split):
    corpus = Corpus(list(map(Path, paths)))
    return [corpus.tokenizer.decode(tokens) for _, tokens in corpus.documents(split)]


def with_twins(seeds, paragraphs):
    files = {}
    for seed in seeds:
        suffix, twin = TWINS[seed % len(TWINS)](paper(seed, paragraphs))
        files |= {f"paper-{seed}.txt": paper(seed, paragraphs), f"copy-{seed}.{suffix}": twin}
    return files


@pytest.fixture
def scored(monkeypatch):
    """Collects the chunks that runs and `evaluate` score."""
    chunks, sample, forward = [], validation.validation_chunks, EvaluatedModel._forward

    def noting_sample(*arguments):
        chunks.extend(found := list(sample(*arguments)))
        return found

    def noting_forward(self, own):
        chunks.extend(own)
        return forward(self, own)

    monkeypatch.setattr(validation, "validation_chunks", noting_sample)
    monkeypatch.setattr(EvaluatedModel, "_forward", noting_forward)
    return chunks


@pytest.fixture(scope="module")
def studied(home, config):
    """A run of two steps on a prepared corpus of twelve papers."""
    folder = write(home / "studied", {f"papers/{seed}.txt": paper(seed) for seed in range(12)})
    Trainer(config, prepare(folder / "papers", folder / "corpus", vocab_size=400), folder / "run", 2).train()
    return folder


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_validation_was_never_trained_on_whatever_becomes_of_the_files(seed, config, scored, tmp_path):
    rng, size = random.Random(seed), (2, 9)[seed % 2]  # short documents are held out whole, and long ones in passages
    folder, trained = write(tmp_path / "papers", with_twins(rng.sample(range(1000), 120 // size), size)), []
    for stage in range(3):
        if stage == 0:
            out, start = tmp_path / "first", {"steps": 1}
        elif (stage + seed // 2) % 2:
            start = {"steps": manifest(out)["step"] + 1, "allow_changes": True}
        else:
            out, start = tmp_path / f"child-{stage}", {"steps": 1, "init_from": out}
        Trainer(config, folder, out, **start).train()
        trained += texts(manifest(out)["corpus"]["paths"], "train")
        for file in rng.sample(sorted(folder.iterdir()), 8):
            file.rename(file.with_stem(f"{rng.random()}".removeprefix("0.")))
        for file in rng.sample(sorted(folder.iterdir()), 6):
            file.unlink()
        write(folder, with_twins(rng.sample(range(1000 * stage + 1000, 1000 * stage + 2000), 120 // size), size))
        evaluate(out, folder)
        tokenizer = Corpus(list(map(Path, manifest(out)["corpus"]["paths"]))).tokenizer
        assert trained_share([tokenizer.decode(chunk.tokens) for chunk in scored], trained) < 0.1
        scored.clear()


@pytest.mark.parametrize("paragraphs", [2, 9])
def test_twins_never_cross_the_split(paragraphs, tmp_path):
    made = Made(write(tmp_path / "papers", with_twins(range(40), paragraphs)), tmp_path / "c", validation_fraction=0.2)
    assert len(made.validation) >= 4
    assert trained_share([text for _, text in made.validation], made.texts) < 0.02


def test_twins_in_different_parts_never_cross_the_split(tmp_path):
    first = [paper(seed, 2) for seed in range(150)]
    halves = [text.partition("\n\n")[0] + "\n\n" + paper(seed + 500, 1) for seed, text in enumerate(first[:100])]
    for name, own in (("a", first), ("b", halves)):
        write_jsonl(tmp_path / f"raw/{name}.jsonl", [{"text": text, "domain": "all"} for text in own])
    for part in ("1/2", "0/2"):
        prepare(tmp_path / "raw", tmp_path / "corpus", part=part, vocab_size=300, validation_fraction=0.2)
    held, trained = (texts([tmp_path / "corpus"], split) for split in ("validation", "train"))
    assert len(held) >= 5 and trained_share(held, trained) == 0


def test_one_corpus_of_a_run_does_not_train_on_the_validation_text_of_another(config, scored, tmp_path):
    files = write(tmp_path / "a", {f"{seed}.txt": paper(seed, 2) for seed in range(40)})
    first = Made(files, tmp_path / "first", validation_fraction=0.3)
    leaked = [text for _, text in first.validation[:3]]
    copies = write(tmp_path / "b", {f"{n}.txt": with_header(text)[1] for n, text in enumerate(leaked)})
    second = Made(copies, tmp_path / "second", tokenizer=first.path)
    Trainer(config, [first.path, second.path], tmp_path / "run", 1).train()
    assert trained_share([first.corpus.tokenizer.decode(chunk.tokens) for chunk in scored], leaked) == 0
    assert f"3 of the {len(first.validation)} validation documents" in " ".join(events(tmp_path / "run", "data"))


def test_a_small_corpus_holds_out_passages_and_names_them(tmp_path, capsys):
    papers = {f"{seed}.txt": paper(seed, 20) for seed in range(34)}
    made = Made(write(tmp_path / "papers", papers), tmp_path / "corpus", validation_fraction=0.02)
    held = [text for _, text in made.validation]
    assert len(made.texts) == 34 and min(trained_share([text], made.texts) for text in papers.values()) > 0.6
    assert 0.01 < len(sequences(held)) / len(sequences(papers.values())) < 0.04
    assert trained_share(held, made.texts) == 0
    withheld = json.loads(printed_by(capsys, "inspect", made.path, "--json"))["withheld"]
    assert [row["kind"] for row in withheld] == ["passage"] * len(held)
    for row, text in zip(withheld, held, strict=True):
        assert text.strip() in papers[Path(row["file"]).name] and " ".join(text.split()).startswith(row["begins"])
    assert withheld[0]["file"] in printed_by(capsys, "inspect", made.path)


def test_a_corpus_that_was_prepared_again_is_not_taken_for_the_runs_own(studied, tmp_path):
    folder = shutil.copytree(studied, tmp_path / "copy")
    run = folder / "run"
    Trainer(None, folder / "corpus", run, 3, allow_changes=True).train()
    assert evaluate(run)["bits_per_byte"] == pytest.approx(log(run, "evals")[-1]["bits_per_byte"], abs=1e-5)
    write(folder / "papers", {"new.txt": paper(99)})
    prepare(folder / "papers", folder / "corpus", tokenizer=run, overwrite=True)
    with pytest.raises(InputError, match="no longer the one that .* was trained on"):
        evaluate(run)


def test_a_run_and_its_export_refuse_to_score_only_trained_text(studied, tmp_path):
    whole = [text for text in texts([studied / "corpus"], "train") if text in map(paper, range(12))]
    again = write(tmp_path / "again", {f"{n}.md": with_header(text)[1] for n, text in enumerate(whole)})
    with pytest.raises(InputError, match="was trained on all of this validation text"):
        evaluate(studied / "run", again)
    for model in (studied / "run", export(studied / "run", tmp_path / "model")):
        assert evaluate(model, again, split="all")["trained_documents"] == len(whole)
    unseen = write(tmp_path / "unseen", {"new.txt": paper(99)})
    assert evaluate(tmp_path / "model", unseen, split="all")["trained_documents"] == 0


def test_the_test_split_is_scored_and_its_copies_are_not_trained_on(config, tmp_path):
    tests = [paper(seed, 1) for seed in range(100, 106)]
    train = [*(paper(seed, 1) for seed in range(30)), tests[0], with_header(tests[1])[1]]
    files = {"train.jsonl": [{"text": one} for one in train], "test.jsonl": [{"text": one} for one in tests]}
    folder = write(tmp_path / "set", files)
    Trainer(config, folder, tmp_path / "run", 1).train()
    corpus = manifest(tmp_path / "run")["corpus"]["paths"]
    assert trained_share(tests, texts(corpus, "train") + texts(corpus, "validation")) == 0
    alone = evaluate(tmp_path / "run", folder / "test.jsonl", split="all")
    for data in (folder, None):
        result = evaluate(tmp_path / "run", data, split="test")
        assert (result["val_bytes"], result["trained_documents"]) == (alone["val_bytes"], 0)
    assert evaluate(tmp_path / "run", folder, split="all")["trained_documents"] == len(texts(corpus, "train"))


def test_a_benchmark_is_never_both_trained_on_and_scored(config, tmp_path):
    notes = {f"{seed}.txt": paper(seed, 2) for seed in range(10)}
    folder = write(tmp_path / "data", notes | {"quiz.jsonl": QUIZ})
    Trainer(config, folder, tmp_path / "fair", 1).train()
    assert "Which gene" not in "".join(texts(manifest(tmp_path / "fair")["corpus"]["paths"], "train"))
    assert evaluate(tmp_path / "fair", benchmarks=folder / "quiz.jsonl")["benchmarks"]["quiz"]["examples"] == 9
    Trainer(config, [folder, folder / "quiz.jsonl"], tmp_path / "taught", 1).train()
    with pytest.raises(InputError, match="was trained on the benchmark"):
        evaluate(tmp_path / "taught", benchmarks=write_jsonl(tmp_path / "renamed.jsonl", QUIZ))


@pytest.mark.parametrize("questions", [QUIZ[::-1], QUIZ[:4]], ids=["reordered", "in part"])
def test_a_trained_benchmark_is_known_by_its_questions(questions, config, corpus, tmp_path):
    Trainer(config, write_jsonl(tmp_path / "quiz.jsonl", QUIZ * 3), tmp_path / "run", 1).train()
    rows = "".join(f"{one['question']},this,that,{'AB'[one['answer']]}\n" for one in questions)
    (tmp_path / "other.csv").write_text(f"question,A,B,answer\n{rows}")
    with pytest.raises(InputError, match="was trained on the benchmark"):
        evaluate(tmp_path / "run", corpus, benchmarks=[tmp_path / "other.csv"])


def test_a_copy_with_line_numbers_is_trained_text(studied, tmp_path):
    def numbered(text):
        return "".join(f"{number:3} {line}\n" for number, line in enumerate(textwrap.wrap(text, 60), 1))

    folder = write(tmp_path, {f"review/{seed}.txt": numbered(paper(seed)) for seed in range(12)})
    assert evaluate(studied / "run", folder / "review", split="all")["trained_documents"] >= 12
