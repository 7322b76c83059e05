"""Data sets as they are published: their layouts, splits, domains, and documents of any length."""

import io
import json
import random

import numpy as np
import pyarrow
import pytest
from helpers import events, log, nexa
from hypothesis import given
from hypothesis import strategies as st
from papers import Made, write
from transformers import AutoTokenizer

from nexa_ds import InputError, Trainer
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.spans import locate_chunks
from nexa_ds.tasks.files import make_task, read_examples
from nexa_ds.tokenizer import encoding, tokenizer
from nexa_ds.tokenizer.chat import FIRST_TEMPLATE, Span
from nexa_ds.tokenizer.encoding import Document

END = "<|endoftext|>"


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def shown(made):
    """Each document, with what is trained on in brackets."""
    from nexa_ds.ingest.inspection import inspect_corpus

    samples = inspect_corpus(made.path, 99)["samples"]
    return [
        "".join(f"[{one['text']}]" if one["trained"] else one["text"] for one in sample["spans"]) for sample in samples
    ]


@pytest.fixture
def make(tmp_path, corpus):
    return lambda files, **options: Made(
        write(tmp_path / "in", files), tmp_path / "out", **{"tokenizer": corpus} | options
    )


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"messages": turns("q", "a", "r", "b")}, {}, "User:\nq\nAssistant:\n[a$]\nUser:\nr\nAssistant:\n[b$]"),
        ({"system": "s", "conversations": turns("q", "a")}, {}, "System:\ns\nUser:\nq\nAssistant:\n[a$]"),
        (
            {"history": [["q", "a"]], "instruction": "r", "output": "b"},
            {},
            "User:\nq\nAssistant:\n[a$]\nUser:\nr\nAssistant:\n[b$]",
        ),
        (
            {"prompt": turns("q", "a", "r"), "completion": turns("", "b")[1:]},
            {},
            "User:\nq\nAssistant:\na$\nUser:\nr\nAssistant:\n[b$]",
        ),
        ({"context": "c", "question": "q", "answers": {"text": ["a", "b"]}}, {}, "User:\nc\n\nq\nAssistant:\n[a$]"),
        ({"QUESTION": "q", "CONTEXTS": ["c", "d"], "LONG_ANSWER": "a"}, {}, "User:\nc\n\nd\n\nq\nAssistant:\n[a$]"),
        ({"question": "q", "choices": ["x", "y"], "answer": 1}, {}, "User:\nq\nA. x\nB. y\nAssistant:\n[B. y$]"),
        ({"question": "q", "choices": "['2', '1']", "answer": "1"}, {}, "User:\nq\nA. 2\nB. 1\nAssistant:\n[1$]"),
        ({"question": "q", "A": "x", "B": "y", "answer": "A"}, {}, "User:\nq\nA. x\nB. y\nAssistant:\n[A$]"),
        (
            {"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
            {},
            "User:\nq\n1. x\n2. y\nAssistant:\n[2$]",
        ),
        (
            {"story": "s", "ask": "q", "answer": "a"},
            {"prompt_field": ["story", "ask"]},
            "User:\ns\n\nq\nAssistant:\n[a$]",
        ),
        ({"question": "q", "options": ["A) x", "B) y"], "answer": 0}, {}, "User:\nq\nA. x\nB. y\nAssistant:\n[A. x$]"),
        (
            {"messages": [one | {"weight": index // 2} for index, one in enumerate(turns("q", "a", "r", "b"))]},
            {},
            "User:\nq\nAssistant:\na$\nUser:\nr\nAssistant:\n[b$]",
        ),
        ({"contents": "t"}, {}, "[t$]"),
        ({"id": 1, "smiles": "CCO"}, {}, "[CCO$]"),
    ],
)
def test_layouts(make, record, options, expected):
    assert shown(make({"a.jsonl": [record]}, **options)) == [expected.replace("$", END)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"contents": "t", "document": "a/b.pdf"}, "The fields are: contents, document"),
        ({"text": "https://example.org/a", "words": "t"}, "only paths or links.*The fields are: text, words"),
        ({"body": "/data/papers/one", "words": "t"}, "only paths or links"),
        ({"messages": [*turns("q"), {"role": "assistant", "tool_calls": [{}]}]}, "tool_calls"),
        ({"question": "q", "choices": ["x", "y"], "answer": 3}, "the answer '3' is none of the choices"),
    ],
)
def test_refusals(make, record, message):
    with pytest.raises(InputError, match=message):
        make({"a.jsonl": [record]})


def test_training_servers_and_chat_agree_on_each_replys_end(make):
    made, messages = make({"a.jsonl": [{"messages": turns("q", "a", "r", "b")}]}), turns("q", "a", "r", "b")
    stock, ((_, tokens),) = AutoTokenizer.from_pretrained(made.path), made.corpus.documents("train")
    assert stock.apply_chat_template(messages)["input_ids"] == tokens.tolist()
    asked = stock.apply_chat_template(messages[:3], add_generation_prompt=True)["input_ids"]
    assert made.corpus.tokenizer.chat_ids(messages[:3]) == asked == tokens[: len(asked)].tolist()


def test_a_released_template_is_kept_and_still_ends_each_reply(make, corpus, tmp_path):
    settings = json.loads((corpus / "tokenizer_config.json").read_text()) | {"chat_template": FIRST_TEMPLATE}
    old = write(
        tmp_path / "old",
        {"tokenizer.json": (corpus / "tokenizer.json").read_text(), "tokenizer_config.json": json.dumps(settings)},
    )
    today = make({"a.jsonl": [{"messages": turns("q", "a", "r", "b")}]}).path.rename(tmp_path / "today")
    made = make({}, tokenizer=old)
    assert shown(made) == [
        f"User:\nq\nAssistant:\n[a{END}]",
        f"User:\nq\nAssistant:\na\nUser:\nr\nAssistant:\n[b{END}]",
    ]
    plain = Made(write(tmp_path / "plain", {"a.txt": "Text."}), tmp_path / "text", tokenizer=old).path
    assert Corpus([plain, corpus]).tokens > 0
    with pytest.raises(InputError, match="another chat template"):
        Corpus([made.path, corpus, today])


def test_unused_fields_are_named_once_and_keyed_records_are_all_read(make, capsys):
    keyed = {str(index): {"text": f"Text {index}", "doi": "x", "note": None} for index in range(1000)}
    made = make(
        {
            "a.json": json.dumps(keyed, indent=1),
            "b.json": json.dumps({"version": 2, "data": [{"text": "B", "doi": "y"}]}),
        }
    )
    said = capsys.readouterr().out
    assert len(made.texts) == 1001 and said.count("doi") == 1 and "note" not in said


@pytest.mark.parametrize(
    "pattern", ["{}-00000-of-00001.jsonl", "qa_{}.jsonl", "{}/data.jsonl", "{}/pos/a.jsonl", "{}Set.jsonl"]
)
def test_given_splits(make, pattern):
    texts = {"train": [*map(str, range(50)), "both"], "validation": ["both", "held"], "test": ["secret"]}
    made = make(
        {pattern.format(name): [{"text": text} for text in own] for name, own in texts.items()}, validation_fraction=0.3
    )
    assert made.texts == texts["train"][:-1] and [text for _, text in made.validation] == texts["validation"]
    assert len(made.corpus.domains) == 1 and sum("test split" in row.get("reason", "") for row in made.inputs) == 1


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": "text\na", "validation_matched.jsonl": [{"text": "b"}], "test_matched.jsonl": [{"text": "c"}]},
        {"auxiliary_train/x.txt": "a", "dev/y_dev.txt": "b", "test/y_test.txt": "c"},
        {"all.json": json.dumps({"train": [{"text": "a"}], "dev": [{"text": "b"}], "test": [{"text": "c"}]})},
    ],
)
def test_splits_that_are_not_named_alike(make, files):
    made = make(files)
    assert (made.texts, made.validation) == (["a"], [(made.train[0][0], "b")])


def test_papers_about_training_and_tests_are_no_splits(make):
    assert make({"test of gravity.txt": "a", "training dogs.txt": "b"}).texts == ["a", "b"]


def test_a_split_column_and_a_test_file_alone(make, tmp_path):
    made = make({"a.jsonl": [{"text": name, "split": name} for name in ("train", "dev", "test")]})
    assert (made.texts, made.validation, made.dropped[0]["reason"]) == (["train"], [("a", "dev")], "test")
    alone = write(tmp_path, {"test.jsonl": [{"text": "t", "split": "test"}]}) / "test.jsonl"
    assert Made(alone, tmp_path / "alone").texts == ["t"]


def test_a_saved_data_set_links_in_circles_and_licences(make, tmp_path):
    def arrow(text):
        table, out = pyarrow.table({"text": [text]}), io.BytesIO()
        with pyarrow.ipc.new_stream(out, table.schema) as writer:
            writer.write_table(table)
        return out.getvalue()

    files = {"data-0.arrow": arrow("Listed"), "cache-1.arrow": arrow("Cached"), "licenses/a.txt": "MIT"}
    write(tmp_path / "in", files | {"state.json": json.dumps({"_data_files": [{"filename": "data-0.arrow"}]})})
    for name in "xy":
        (tmp_path / "in" / name).symlink_to(".")
    assert make({}).texts == ["Listed"]


def test_domains_that_the_user_controls(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "raw/physics/a.txt": "A",
        "raw/biology/b.txt": "B",
        "more/c.txt": "C",
        "a/x/text/d.txt": "D",
        "b/y/seqs.fasta": ">a\nMKV",
    }
    write(
        tmp_path,
        files | {"year=2020/e.jsonl": [{"text": "E", "domain": "caf\xe9"}, {"text": "F", "domain": "cafe\u0301"}]},
    )

    def domains(*inputs, **options):
        return Made(inputs, "out", **options).corpus.domains, capsys.readouterr().out.count("NAME=PATH")

    assert domains("raw") == (["biology", "physics"], 0)
    assert domains("raw", "more") == (["biology", "more", "physics"], 0)
    assert domains("a/x/text", "b/y/seqs.fasta") == (["seqs", "text"], 0)
    assert domains("raw", "more", domain_from="folder") == (["biology", "more", "physics"], 0)
    assert domains("a/x/text", "b/y/seqs.fasta", domain_from="file") == (["d", "seqs"], 0)
    assert domains("raw", "Art=more", "own=year=2020") == (["art", "biology", "own", "physics"], 0)
    assert domains("all=raw", "own=raw/physics") == (["all", "own"], 0)
    write(tmp_path, {"n/sars-cov-1.txt": "1", "n/sars-cov-2.txt": "2", "n/web-00001-of-00002.txt": "3"})
    assert domains("n", domain_from="file") == (["sars-cov-1", "sars-cov-2", "web"], 0)
    assert domains("year=2020") == (["caf\xe9"], 0)


def test_inspect(make, tmp_path):
    made = make({"a.jsonl": [{"prompt": "The cell?", "response": "It \x1b[2J divides.", "id": 1}] * 2, "b.png": b""})
    report, said = (nexa("inspect", made.path, *flags).stdout for flags in (["--json"], []))
    domain = json.loads(report)["domains"]["a"]
    assert (
        domain["tokens"] == domain["length"]["max"] == made.corpus.tokens
        and json.loads(report)["inputs"] == made.inputs
    )
    assert domain["bytes_per_token"] == pytest.approx(len(made.texts[0]) / made.corpus.tokens, abs=1e-3)
    assert f"Assistant:\n[[It \\x1b[2J divides.{END}]]" in said and all(
        part in said for part in ("b.png", "1 duplicate", ": id.")
    )
    assert "not a prepared corpus" in nexa("inspect", tmp_path / "in", status=2).stderr


@given(
    st.lists(
        st.sampled_from(["The cell", " moves", " in a", ". ", "\n", "\n\n# Head", "é 12"]), min_size=30, max_size=200
    )
)
def test_a_long_document_is_encoded_in_pieces_as_it_is_whole(corpus, parts):
    encoder = encoding.Encoder(tokenizer.load_tokenizer(corpus))
    document = Document((Span("".join(part + " a b" * (index % 2) for index, part in enumerate(parts)), True),), "a")
    (whole,) = encoder.encode([document])
    with pytest.MonkeyPatch.context() as patch:
        for module in (encoding, tokenizer):
            patch.setattr(module, "PIECE_CHARS", 64)
        (cut,) = encoder.encode([document])
    assert all(np.array_equal(*both) for both in zip(whole, cut, strict=True))


def test_unbroken_dna_is_kept_whole_and_adds_only_its_start_to_the_tokenizer(tmp_path):
    dna = "".join(random.Random(0).choices("ACGT", k=300_000))
    made = Made(write(tmp_path / "in", {"a.txt": dna}), tmp_path / "out")
    assert (
        made.texts == [dna]
        and made.corpus.tokenizer.fingerprint == tokenizer.train_tokenizer([dna[:1000]], 300).fingerprint
    )


def test_no_response_is_trained_without_its_prompt(make, config, tmp_path):
    def words(count, seed):
        return " ".join(random.Random(seed).choices(["cell", "gene", "acid", "wave"], k=count))

    sizes = [(8, 4), (300, 4), (8, 300)] * 20
    records = [
        {"prompt": words(asked, seed), "response": words(said, seed)} for seed, (asked, said) in enumerate(sizes)
    ]
    made = make({"a.jsonl": [*records, {"text": words(300, 0)}]}, validation_fraction=0.1)
    split = made.corpus.split("train", 64)
    chunks = [chunk for slot in range(split.slots[0]) for chunk in split.read_slot(0, slot)]
    replies = [chunk for chunk in chunks if made.corpus.tokenizer.decode(chunk.tokens).startswith("User:")]
    assert all((chunk.labels >= 0).any() for chunk in replies)
    assert sum(len(chunk.tokens) for chunk in chunks) - sum(len(chunk.tokens) for chunk in replies) in range(300, 400)
    spans = locate_chunks(split, 0, np.arange(split.slots[0]), 0)
    assert spans.length.tolist() == [len(chunk.tokens) for chunk in chunks]
    assert spans.offset.tolist() == [
        sum(len(one.tokens) for one in own[:index])
        for own in (split.read_slot(0, slot) for slot in range(split.slots[0]))
        for index in range(len(own))
    ]
    Trainer(config, made.path, tmp_path / "run", 4).train()
    long = [
        sum(text.startswith("User:") and test(text) for text in made.texts)
        for test in (lambda text: len(text) > 999, lambda text: text.find("Assistant") > 999)
    ]
    (notice,) = events(tmp_path / "run", "data")
    assert notice.startswith(f"Warning: {long[0]} of") and f"{long[1]} are left out" in notice
    assert all(row["loss"] > 1 for row in log(tmp_path / "run"))
    with pytest.raises(InputError, match="no response begins within it"):
        Trainer(config, make({"a.jsonl": records[1::3]}).path, tmp_path / "none", 4)


def test_gsm8k_and_a_source_that_would_not_be_read(tmp_path):
    records = [
        {"question": f"Half of {2 * half}?", "answer": f"It is <<{2 * half}/2={half}>>{half}.\n#### {half}"}
        for half in range(30)
    ]
    source = write(tmp_path, {"a.jsonl": records}) / "a.jsonl"
    make_task("reasoning", tmp_path / "task", source, None, 0.3, 0)
    for one in read_examples(tmp_path / "task/train.jsonl"):
        half = int(one.prompt[8:-1]) // 2
        assert (one.reasoning, one.response) == (f"It is {half}.", f"#### {half}")
    with pytest.raises(InputError, match="would not read"):
        make_task("symbolic", tmp_path / "other", source, None, 0.3, 0)
