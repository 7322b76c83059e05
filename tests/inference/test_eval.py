"""`nexa eval` and `nexa experts`, against stock transformers."""

import csv
import json
import math
import random
import shutil
from itertools import permutations

import numpy as np
import pyarrow.parquet
import pytest
import torch
from helpers import WORDS, column, distinct_records, layout, log, nexa, run, sample_records, sets, write_jsonl
from open_models import edit_config
from prose import paper
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, GPT2Config

from nexa_ds import InputError, Trainer, evaluate, prepare
from nexa_ds.cli import main
from nexa_ds.inference.evaluation import evaluate_models
from nexa_ds.ingest.questions import read_benchmarks
from nexa_ds.tokenizer.tokenizer import train_tokenizer


def results_of(*arguments):
    return [one.result for one in evaluate_models(*arguments)]


def quiz(count=60):
    rng, words = random.Random(0), " ".join(WORDS.values()).split()

    def text(most):
        return " ".join(rng.choices(words, k=rng.randint(1, most)))

    return [{"question": text(9), "choices": [text(3) for _ in range(4)], "answer": n % 4} for n in range(count)]


def unseen():
    records = distinct_records(WORDS, 15, seed=5)
    return [record | {"text": record["text"] + " ψ ≤ 10⁻³ Å." * (n % 3 == 0)} for n, record in enumerate(records)]


def saved(folder, config):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    train_tokenizer([record["text"] for record in sample_records(5)], 290).save(folder)
    return folder


@pytest.fixture(scope="module")
def gpt2(home):
    return saved(home / "gpt2", GPT2Config(vocab_size=290, n_embd=32, n_layer=1, n_head=2, n_positions=128))


@torch.no_grad()
def direct(source, texts):
    """Each text's nats and bytes after its first token, which nothing predicts."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    rows = []
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids
        nats = float(model(ids, labels=ids).loss) * (ids.shape[1] - 1)
        rows.append((nats, len(text.encode()) - len(tokenizer.decode(ids[0, :1]).encode())))
    return np.array(rows)


def bits(rows):
    return rows[..., 0].sum(-1) / rows[..., 1].sum(-1) / math.log(2)


def test_bits_per_byte_are_those_of_stock_transformers(exported, gpt2, tmp_path):
    records = unseen()
    file = write_jsonl(tmp_path / "new.jsonl", records)
    encoded = prepare(file, tmp_path / "corpus", vocab_size=270)
    for model in (exported, gpt2):
        rows = direct(model, [record["text"] for record in records])
        for data in (file, encoded):
            result = evaluate(model, data, split="all", seq_len=128)
            assert result["bits_per_byte"] == pytest.approx(bits(rows), rel=1e-4)
            assert result["bits_per_byte_by_domain"]["biology"] == pytest.approx(bits(rows[:15]), rel=1e-4)
            assert result["val_bytes"] == rows[:, 1].sum()
        resampled = rows[np.random.default_rng(0).integers(len(rows), size=(4000, len(rows)))]
        assert result["bits_per_byte_stderr"] == pytest.approx(bits(resampled).std(), rel=0.1)


@pytest.mark.slow
def test_bits_per_byte_of_distilgpt2(tmp_path):
    records = unseen()
    result = evaluate("distilbert/distilgpt2", write_jsonl(tmp_path / "new.jsonl", records), split="all")
    expected = bits(direct("distilbert/distilgpt2", [record["text"] for record in records]))
    assert result["bits_per_byte"] == pytest.approx(expected, rel=1e-4)


def test_several_models_read_the_same_text(reference, gpt2, tmp_path, capsys):
    ours, theirs = results_of([reference, gpt2], (), "float32", None, 100)
    assert (theirs["val_bytes"], theirs["seq_len"]) == (ours["val_bytes"], 64)
    assert ours["val_bytes"] < evaluate(reference)["val_bytes"] / 2
    assert evaluate(reference)["bits_per_byte"] == pytest.approx(log(reference, "evals")[-1]["bits_per_byte"], abs=1e-5)
    with pytest.raises(SystemExit, match="0"):
        main(["eval", str(reference), str(gpt2), "--benchmark", str(write_jsonl(tmp_path / "quiz.jsonl", quiz(8)))])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.count("±") == 2]
    assert [row.split()[0] for row in rows] == ["bits", *WORDS, "quiz"]


def test_an_encoder_is_refused(raw, tmp_path):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    with pytest.raises(InputError, match="reads ahead"):
        evaluate(saved(tmp_path, BertConfig(vocab_size=290, intermediate_size=32, **shape)), raw)


def read(path):
    return read_benchmarks([str(path)], print).with_choices[path.stem]


def test_every_layout_of_a_benchmark_reads_alike(tmp_path):
    records = [one for one in quiz() if len(set(one["choices"])) == 4]
    expected = read(write_jsonl(tmp_path / "plain.jsonl", records))
    assert expected[1] == (f"Question: {records[1]['question']}\nAnswer:", tuple(records[1]["choices"]), 1)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "columns.parquet")
    assert read(tmp_path / "columns.parquet") == expected
    for answer in (lambda one: "abcd"[one["answer"]], lambda one: one["choices"][one["answer"]]):
        assert read(write_jsonl(tmp_path / "b.jsonl", [one | {"answer": answer(one)} for one in records])) == expected
    for header, cells in ((["Choices"], lambda own: [own]), ([*"ABCD"], list), ([f"option {n}" for n in "abcd"], list)):
        with open(tmp_path / "table.csv", "w", encoding="utf-8-sig", newline="") as file:
            rows = [[one["question"], *cells(one["choices"]), one["answer"]] for one in records]
            csv.writer(file, delimiter=";").writerows([["Question", *header, "Answer"], *rows])
        assert read(tmp_path / "table.csv") == expected


@pytest.mark.parametrize(
    ("choices", "answers", "expected"),
    [
        ("1 2 3 4", [1, 3], [1, 3]),
        ("1 2 3 4", ["1", "4"], [0, 3]),
        ("1 2 3 4", ["1", "3"], "could be a choice's text or an index"),
        ("A C G T", ["C", "T"], [1, 3]),
        ("A C G T", ["C", "B"], [2, 1]),
        ("A C G T", ["C", "A"], "could be a choice's text or a letter"),
        ("A C G T", ["(C)", "(A)"], [2, 0]),
        ("w x y z", [1, 5], r"quiz.jsonl:2: the answer '5' is none of the 4 choices.*an index"),
        ("alone", [0], "fewer than two choices"),
    ],
)
def test_an_answer_is_never_guessed(tmp_path, choices, answers, expected):
    records = [{"question": "Which?", "choices": choices.split(), "answer": answer} for answer in answers]
    file = write_jsonl(tmp_path / "quiz.jsonl", records)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read(file)
    else:
        assert [question.answer for question in read(file)] == expected


def test_choices_keep_their_text_and_numbers_are_not_taken_for_indices(tmp_path):
    species = {"question": "Which?", "choices": ["A. thaliana", "B. subtilis"], "answer": "B. subtilis"}
    assert read(write_jsonl(tmp_path / "a.jsonl", [species]))[0][1:] == (("A. thaliana", "B. subtilis"), 1)
    numbered = [{"question": "Which?", "option1": "x", "option2": "y", "answer": answer} for answer in (1, 2, 0)]
    assert [one.answer for one in read(write_jsonl(tmp_path / "a.jsonl", numbered[:2]))] == [0, 1]
    assert [one.answer for one in read(write_jsonl(tmp_path / "a.jsonl", numbered[::2]))] == [1, 0]
    for record in (numbered[0], {"question": "1 + 1?", "choices": [1, 2, 3, 4], "answer": 2}):
        with pytest.raises(InputError, match="could be"):
            read(write_jsonl(tmp_path / "a.jsonl", [record]))


def test_text_that_a_model_is_not_scored_on_is_named(exported, gpt2, tmp_path, capsys):
    chats = [{"prompt": "the cell " * count, "response": "It divides."} for count in (1, 2, 40)]
    file = write_jsonl(tmp_path / "a.jsonl", chats)
    ours, theirs = results_of([exported, gpt2], [str(file)], "float32", None, None, "all")
    assert ours["val_bytes"] == theirs["val_bytes"] == 2 * len("It divides.")
    assert "1 conversation(s) are over 64 tokens, and are left out for every model" in capsys.readouterr().err


def test_a_score_depends_neither_on_the_models_own_context_nor_on_their_order(reference, exported, gpt2, tmp_path):
    longer = shutil.copytree(exported, tmp_path / "longer")
    (longer / "checksums.json").unlink()
    edit_config(longer, nexa_seq_len=128)
    file = str(write_jsonl(tmp_path / "long.jsonl", [{"text": paper(seed, 3)} for seed in range(3)]))
    short, long = results_of([exported, longer], [file], "float32", None, None, "all")
    assert short["bits_per_byte"] == long["bits_per_byte"] != evaluate(longer, file, split="all")["bits_per_byte"]
    one, other = (list(results_of(own, [file], "float32", None, None, "all")) for own in permutations([gpt2, longer]))
    assert one == other[::-1] and one[0]["val_bytes"] == one[1]["val_bytes"]


def test_a_start_token_and_its_added_space_are_no_text(upcycled, tmp_path):
    texts = ["The cell divides", "A polar bond"]
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    assert evaluate(upcycled("mistral") / "source", file, split="all")["val_bytes"] == len("".join(texts))


def test_benchmarks_change_nothing_and_score_alike_on_two_ranks(
    reference, expert_parallel, job, config, corpus, tmp_path
):
    file = write_jsonl(tmp_path / "quiz.jsonl", quiz())
    nexa(
        "pretrain", *job, "two", "--ranks", 2, *layout(2, 2), *sets(nexa__eval__benchmarks="[quiz.jsonl]"), cwd=tmp_path
    )
    Trainer(config, corpus, tmp_path / "one", overrides={"nexa.eval.benchmarks": [file]}).train()
    assert column(tmp_path / "two") == column(expert_parallel)
    assert column(tmp_path / "one") == pytest.approx(column(reference), abs=1e-6)
    one, two = ([row["benchmarks"] for row in log(tmp_path / name, "evals")] for name in ("one", "two"))
    assert one == two and len(one) == 2 and one[-1]["quiz"]["examples"] == 60
    assert evaluate(tmp_path / "two", benchmarks=file)["benchmarks"] == one[-1]


@pytest.mark.slow
def test_scores_equal_those_of_lm_evaluation_harness(exported, gpt2, tmp_path):
    records = quiz(200)
    records[0]["question"] *= 60  # longer than the context
    file = write_jsonl(tmp_path / "quiz.jsonl", records)
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(file)}}}
    task |= {
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    }
    task |= {
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))
    for model in (exported, gpt2):
        flags = [
            "--model_args",
            f"pretrained={model}",
            "--include_path",
            tmp_path,
            "--tasks",
            "quiz",
            "--device",
            "cpu",
        ]
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
        run("lm_eval", "--model", "hf", *flags, "--output_path", tmp_path / model.name, env=offline)
        theirs = json.loads(next((tmp_path / model.name).rglob("results_*.json")).read_text())["results"]["quiz"]
        ours = evaluate(model, benchmarks=file)["benchmarks"]["quiz"]
        assert [ours[key] for key in ("accuracy", "accuracy_norm", "stderr")] == pytest.approx(
            [theirs[f"{key},none"] for key in ("acc", "acc_norm", "acc_stderr")], abs=1e-9
        )


def test_the_experts_shown_are_those_that_the_router_chooses(exported, tmp_path, capsys):
    prompt, page = "The cell <b>divides ψ\x1b[2J", tmp_path / "experts.html"
    for flags in (["--json", "--html", str(page)], ["--layer", "-1"]):
        with pytest.raises(SystemExit, match="0"):
            main(["experts", str(exported), "--prompt", prompt, *flags])
    line, text = capsys.readouterr().out.split("\n", 1)
    shown, model, chosen = json.loads(line), AutoModelForCausalLM.from_pretrained(exported), []
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda module, inputs, outputs: chosen.append(outputs[2].tolist()))
    model(AutoTokenizer.from_pretrained(exported)(prompt, return_tensors="pt").input_ids)
    assert shown["experts"] == chosen and "".join(shown["tokens"]) == prompt
    assigned = json.loads((exported / "config.json").read_text())["nexa_experts"]
    assert [expert for expert, names in enumerate(shown["domains"]) if "physics" in names] == assigned["physics"]
    assert "layer 1  {}[{},{}]".format(shown["tokens"][0], *chosen[1][0]) in text and "\x1b" not in text
    assert page.read_text().count("<span title=") == 2 * len(chosen[0]) and "<b>divides" not in page.read_text()
