"""Near-duplicates and benchmark questions go, and nothing else does."""

import random
import re

import pytest
from papers import Made, write

from nexa_ds import InputError, prepare
from nexa_ds.corpus.store import Corpus
from nexa_ds.ingest import batches
from nexa_ds.ingest import prepare as preparing

RNG = random.Random(0)
VOCABULARY = ["".join(RNG.choices("abcdefghij", k=6)) for _ in range(3000)]
ORIGINALS = [RNG.choices(VOCABULARY, k=RNG.randint(200, 600)) for _ in range(60)]
QUESTIONS = [
    "A well-known train leaves Köln at 3.5 km/h; if it doesn't stop, how far has it gone after 1,200 seconds?",
    "Which gas do plants absorb?",
    "光合作用需要什么气体？",
]


def texts(documents):
    return [{"text": " ".join(words)} for words in documents]


def near_copy(words):
    return [
        "A",
        "new",
        "header",
        *(RNG.choice(VOCABULARY) if index % 50 == 7 else word for index, word in enumerate(words)),
    ]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def planted(tmp_path):
    halves = [
        words[: len(words) * 45 // 100] + RNG.choices(VOCABULARY, k=len(words) * 55 // 100) for words in ORIGINALS
    ]
    prefixes = [words[: len(words) * 45 // 100] for words in ORIGINALS[:20]]
    return write(
        tmp_path / "in",
        {"a.jsonl": texts(ORIGINALS + halves), "b.jsonl": texts(map(near_copy, ORIGINALS)), "c.jsonl": texts(prefixes)},
    )


def test_near_copies_go_and_name_their_originals(planted, corpus, tmp_path):
    made = Made(planted, tmp_path / "out", tokenizer=corpus, drop_near_duplicates=True, validation_fraction=0.3)
    assert [(row["file"], row["reason"], row["detail"]) for row in made.dropped] == [
        (f"{planted}/b.jsonl", "near-duplicate", f"{planted}/a.jsonl:{line}") for line in range(1, 61)
    ]


def test_a_shared_system_prompt_or_a_similar_molecule_is_no_copy(corpus, tmp_path):
    shared = " ".join(ORIGINALS[0])
    records = [{"system": shared, "prompt": " ".join(words[:20]), "response": "yes"} for words in ORIGINALS[1:9]]
    molecules = "".join("C(=O)N" * 20 + end + "\n" for end in "CNOF")
    folder = write(tmp_path / "in", {"a.jsonl": records, "b.smi": molecules})
    assert Made(folder, tmp_path / "out", tokenizer=corpus, drop_near_duplicates=True).dropped == []


@pytest.mark.parametrize("name", ["test.jsonl", "test.txt", "test.csv", "test.ndjson"])
def test_questions_go_whatever_their_case_and_punctuation(corpus, tmp_path, name):
    content = {"jsonl": [{"question": one, "answer": 1} for one in QUESTIONS], "txt": "\n".join(QUESTIONS)}
    content["ndjson"] = [{"instruction": "Answer.", "input": one} for one in QUESTIONS[:2]] + content["jsonl"][2:]
    content["csv"] = "Question,answer\n" + "".join(f'"{one}",1\n' for one in QUESTIONS)
    benchmark = write(tmp_path, {name: content[name.rpartition(".")[2]]}) / name
    spellings = (
        str,
        str.upper,
        lambda text: re.sub(r"[^\w\s]", "", text),
        lambda text: text.replace(" ", ",\n").replace("'", "’"),
    )
    dirty = [
        [*words[:9], spell(one), *words[9:]]
        for words, one in zip(ORIGINALS, QUESTIONS, strict=False)
        for spell in spellings
    ]
    folder = write(tmp_path / "in", {"a.jsonl": texts([*dirty, *ORIGINALS, ["Which gas do animals absorb?"]])})
    made = Made(folder, tmp_path / "out", tokenizer=corpus, decontaminate=benchmark)
    first = 1 + name.endswith("csv")
    assert [(row["line"], row["detail"]) for row in made.dropped] == [
        (line + 1, f"{benchmark}:{first + line // 4}") for line in range(12)
    ]


def test_any_workers_an_interruption_and_parts(planted, corpus, tmp_path, monkeypatch):
    benchmark = write(tmp_path, {"q.txt": " ".join(ORIGINALS[3][-20:])}) / "q.txt"
    options = preparing.Options(tokenizer=str(corpus), drop_near_duplicates=True, decontaminate=(str(benchmark),))
    preparing.prepare([str(planted)], tmp_path / "one", options, workers=1)
    monkeypatch.setattr(batches, "_BATCH_CHARS", 9000)
    monkeypatch.setattr(preparing, "_COMMIT_SECONDS", 0)

    def interrupt(done, total):
        if done > 0.7 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        preparing.prepare([str(planted)], tmp_path / "three", options, workers=3, progress=interrupt)
    preparing.prepare([str(planted)], tmp_path / "three", options, workers=2)
    assert files(tmp_path / "one") == files(tmp_path / "three")
    with pytest.raises(InputError, match="cannot work with --part"):
        prepare(planted, tmp_path / "parts", part="0/2", drop_near_duplicates=True)
    for part in range(2):
        prepare(
            planted,
            tmp_path / "parts",
            part=f"{part}/2",
            decontaminate=benchmark,
            tokenizer=corpus,
            validation_fraction=0,
        )
    assert (
        Corpus([tmp_path / "parts"]).tokens
        == Made(planted, tmp_path / "whole", decontaminate=benchmark, tokenizer=corpus).corpus.tokens
    )
