"""The domains and splits that paths give, and the benchmarks that lie among data."""

import glob
from collections import Counter
from itertools import permutations
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from papers import LATEX, Made, packed, write

from nexa_ds.ingest.documents import Reading
from nexa_ds.ingest.entries import EntryReader
from nexa_ds.ingest.inputs.listing import list_inputs
from nexa_ds.ingest.locate import locate_corpus
from nexa_ds.ingest.prepare import Options

SUBJECTS = (
    "physics biology chemistry astronomy medicine economics genetics statistics law geology computer_science art"
).split()
NAMES = {
    "arxiv": lambda number: f"2301.{number:05}v2",
    "zotero": lambda number: "ABCD" + "".join("QRSTUVWXYZ"[int(digit)] for digit in f"{number:04}"),
    "author": lambda number: f"smith{2000 + number % 20}-{number}",
    "title": lambda number: "On waves " + "".join("abcdefghij"[int(digit)] for digit in str(number)),
}
RECORD = [{"text": "Some text."}]
QUESTIONS = [{"question": f"Which is {number}?", "choices": ["this", "that"], "answer": 1} for number in range(3)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "private").mkdir()
    monkeypatch.chdir(folder)


def put(files):
    write(Path(), files)


def domains(*inputs, **options):
    return {str(one.path): one.domain for one in list_inputs(inputs, **options).sources}


def counts(*inputs, **options):
    return Counter(domains(*inputs, **options).values())


def shell(pattern):
    return sorted(glob.glob(pattern))


def entries(*inputs):
    each = EntryReader(Reading(), {}).each(list_inputs(inputs).sources, 1)
    return [entry for own in each for entry in own]


@pytest.mark.parametrize(
    ("naming", "count"), [*((naming, 12) for naming in NAMES), ("arxiv", 2), ("zotero", 150), ("title", 1100)]
)
def test_a_folder_for_each_paper_is_one_domain(naming, count):
    put({f"papers/{NAMES[naming](number)}/main.pdf": "" for number in range(count)})
    for inputs in (["papers"], ["papers/*"], shell("papers/*/"), shell("papers/*/*.pdf")):
        assert counts(*inputs) == {"papers": count}
    assert len(counts("papers", domain_from="folder")) == count


def test_papers_folders_below_subjects_and_in_an_archive():
    files = {}
    for subject, count in (("physics", 12), ("biology", 1)):
        for number in range(count):
            files[f"{subject}/2301.{number:05}/main.tex"] = LATEX % ("", f"{subject} {number}")
            files[f"{subject}/2301.{number:05}/anc/table.csv"] = f"text\nA row of {subject} {number}"
    write(Path("papers"), files)
    for inputs in (["papers"], shell("papers/*/"), shell("papers/*/*/")):
        assert counts(*inputs) == {"physics": 24, "biology": 2}
    flat = {name.removeprefix("physics/"): text for name, text in files.items() if name.startswith("physics")}
    put({"subjects.zip": packed("zip", files), "flat.tar.gz": packed("gz", flat)})
    found = Counter(entry.domain for entry in entries("subjects.zip", "flat.tar.gz") if entry.document)
    assert found == {"physics": 24, "biology": 2, "flat": 24}


@pytest.mark.parametrize("name", ["book.pdf", "notes.txt", "train.jsonl"])
@pytest.mark.parametrize("subjects", [["waves", "cells"], SUBJECTS])
def test_subjects_with_one_file_each_stay_domains(name, subjects):
    put({f"all/{subject}/{name}": "" for subject in subjects})
    assert set(counts("all")) == set(counts(*shell("all/*/"))) == set(subjects)
    if name != "notes.txt":
        assert set(counts(*shell("all/*/*"))) == set(subjects)


def test_adding_an_input_never_relabels_another():
    put({f"papers/{subject}/{number}.pdf": "" for subject in SUBJECTS[:3] for number in range(2)})
    put({f"pile/{number}.pdf": "" for number in range(20)} | {"qa.jsonl": RECORD, "intro.md": "", "extra/b.csv": ""})
    put({"sets/algebra.jsonl": RECORD, "sets/graphs.jsonl": RECORD, "texts/art.txt": "", "texts/law.txt": ""})
    alone = {
        ("papers",): set(SUBJECTS[:3]),
        ("qa.jsonl",): {"qa"},
        ("intro.md",): {"intro"},
        ("sets",): {"algebra", "graphs"},
        ("extra/b.csv",): {"b"},
        tuple(shell("pile/*.pdf")): {"pile"},
        tuple(shell("texts/*.txt")): {"art", "law"},
        tuple(shell("papers/*/")): set(SUBJECTS[:3]),
        tuple(shell("papers/*/*.pdf")): set(SUBJECTS[:3]),
    }
    assert {inputs: set(counts(*inputs)) for inputs in alone} == alone
    for first, second in permutations(alone, 2):
        assert domains(*first, *second) == domains(*second) | domains(*first)


def test_an_archive_keeps_its_subjects_beside_another_input():
    put({"qa.jsonl": RECORD, "all.zip": packed("zip", {"physics/a.txt": "A", "biology/b.txt": "B"})})
    put({f"web-00{number}.zip": packed("zip", {"a.txt": "A", "b.txt": "B"}) for number in range(2)})
    assert {entry.domain for entry in entries("qa.jsonl", *shell("*.zip"))} == {"qa", "physics", "biology", "web"}


@pytest.mark.parametrize("rule", [None, "folder"])
def test_no_account_and_no_folder_above_the_input_names_a_domain(tmp_path, monkeypatch, rule):
    home = write(tmp_path / "Alice", {"a.pdf": "", "00001.jsonl": ""})
    monkeypatch.setenv("HOME", str(home))
    put({f"{number}.pdf": "" for number in range(9)})
    assert set(counts(*shell("*.pdf"), domain_from=rule)) == set(counts("*.pdf", domain_from=rule)) == {"unlabelled"}
    assert set(counts(".", domain_from=rule)) == {"private"}
    assert set(counts("..", domain_from=rule)) == {"private", "unlabelled"}
    monkeypatch.chdir(home)
    for given in (".", "~", str(home), str(home / "00001.jsonl")):
        assert set(counts(given, domain_from=rule)) == {"unlabelled"}


@pytest.mark.parametrize(
    "names",
    [
        "train_delays.csv blood_test_notes.csv",
        "train_delays.csv test_results.csv",
        "train.csv blood_test_notes.csv",
        "weight_training.csv blood_test.csv",
        "train_delays.csv dev_costs.csv",
        "Training.md Testing.md",
        "training.md testing.md validation.md",
        "Training.txt Testing.txt",
        "strength-training.pdf strength-testing.pdf",
    ],
)
def test_words_in_a_name_make_no_split(names):
    write(Path("in"), dict.fromkeys(names.split(), ""))
    listing = list_inputs(["in"])
    assert [one.split for one in listing.sources] == [""] * len(names.split()) and not listing.tests


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training.csv", "Testing.csv"),
        ("training.txt", "testing.txt"),
        ("wiki.train.txt", "wiki.test.txt"),
        ("train-v2.0.json", "test-v1.1.json"),
        ("train_sft-00000-of-00003-a3ec.parquet", "test_sft-00000-of-00001-f7df.parquet"),
        ("train_balanced.csv", "test.csv"),
        ("qa_train_10k.csv", "qa_test_1k.csv"),
        ("train.jsonl", "gsm8k_test.jsonl"),
        ("train/a.txt", "test/b.txt"),
        ("train.zip", "test.zip"),
    ],
)
def test_the_test_split_is_listed_with_its_training_files_domain(train, test):
    write(Path("set"), {train: "", test: "", "other/notes.txt": ""})
    for inputs in (["set"], [f"set/{train}", f"set/{test}"], [f"own=set/{train}", f"set/{test}"]):
        listing = list_inputs(inputs)
        ((source,), (held_out,)) = [one for one in listing.sources if one.path == Path("set", train)], listing.tests
        assert (held_out.path, held_out.split, held_out.domain) == (Path("set", test), "test", source.domain)
        assert "test split" in dict(listing.left_out)[held_out.path]


def test_each_subjects_test_split_has_its_domain_also_in_an_archive():
    files = {f"{name}_{split}.csv": f"text\n{name} {split}" for name in ("art", "law") for split in ("train", "test")}
    write(Path("set"), files)
    assert [one.domain for one in list_inputs(["set"]).tests] == ["art", "law"]
    put({"set.zip": packed("zip", files)})
    found = [(one.document.text, one.domain, one.document.split) for one in entries("set.zip") if one.document]
    assert found[:2] == [("art test", "art", "test"), ("law test", "law", "test")]


def test_splits_with_subfolders_and_a_test_file_without_its_training_file():
    put({f"set/{split}/{name}/a.txt": "" for name in ("art", "law") for split in ("train", "test")})
    for inputs in (["set"], ["set/train", "set/test"]):
        listing = list_inputs(inputs)
        assert [one.domain for one in listing.tests] == [one.domain for one in listing.sources] == ["art", "law"]
    put({"in/qa.jsonl": RECORD, "in/test.jsonl": RECORD})
    assert [(one.path.name, one.domain) for one in list_inputs(["in"]).tests] == [("test.jsonl", "qa")]
    assert len(domains("in/qa.jsonl", "in/test.jsonl")) == 2


def test_a_test_file_that_is_named_unlike_the_training_file_is_announced():
    put({f"in/{name}.csv": "text\na" for name in ("train_easy", "test_hard", "blood_test_notes")})
    assert [entry.file for entry in entries("in") if entry.kind == "notice"] == ["in/test_hard.csv"]
    put({"in/dev_easy.csv": ""})
    assert [one.path.name for one in list_inputs(["in"]).tests] == ["test_hard.csv"]


def test_a_split_column_counts_in_a_file_that_only_mentions_a_test():
    put({"blood_test_notes.csv": "text,split\na,train\nb,test"})
    assert [one.document.split for one in entries("blood_test_notes.csv")] == ["train", "test"]


@pytest.mark.parametrize("name", ["exam.jsonl", "more/exam.csv", "exam.parquet", "exam.zip", "all.zip"])
def test_a_benchmark_among_data_is_left_out_with_a_notice(corpus, capsys, name):
    lines = write(Path("spare"), {"exam.jsonl": QUESTIONS}).joinpath("exam.jsonl").read_text()
    files = {
        "exam.jsonl": lines,
        "more/exam.csv": "question,A,B,answer\nWhich?,this,that,B",
        "exam.zip": packed("zip", {"exam.jsonl": lines}),
        "all.zip": packed("zip", {"exam.jsonl": lines, "a.txt": "Some text."}),
    }
    folder = write(Path("in"), {name: files.get(name, "")} | ({} if name == "all.zip" else {"a.jsonl": RECORD}))
    if name == "exam.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(QUESTIONS), folder / name)
    made = Made(folder, "out", tokenizer=corpus)
    assert made.texts == ["Some text."]
    assert any(row["status"] == "left out" and "benchmark" in row["reason"] for row in made.inputs)
    said = []
    locate_corpus(["in"], Path("run"), Options(tokenizer=str(corpus)), said.append)
    assert any(line.startswith(f"Left out in/{name}") and "name the file itself" in line for line in said)


def test_questions_are_read_if_named_alone_or_for_training():
    put({"in/exam.jsonl": QUESTIONS, "in/a.jsonl": RECORD, "only/a.jsonl": QUESTIONS, "only/b.jsonl": QUESTIONS})
    assert domains("in") == {"in/a.jsonl": "a"}
    assert domains("in", "in/exam.jsonl") == {"in/a.jsonl": "a", "in/exam.jsonl": "exam"}
    assert not list_inputs(["in", "in/exam.jsonl"]).left_out
    assert len(domains("only", "in")) == 3 and len(domains("in", every_split=True)) == 2
    put({"in/quiz_train.jsonl": QUESTIONS, "in/quiz_dev.jsonl": QUESTIONS, "in/train/b.jsonl": QUESTIONS})
    put(
        {
            "in/c.jsonl": [one | {"split": "train"} for one in QUESTIONS],
            "in/qa.jsonl": [{"question": "q", "answer": "a"}],
        }
    )
    assert [path.name for path, _ in list_inputs(["in"]).left_out] == ["exam.jsonl"]
