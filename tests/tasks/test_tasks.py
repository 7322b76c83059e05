import json
import math
import random

import numpy as np
import pytest
from helpers import ROOT, nexa

from nexa_ds.errors import InputError
from nexa_ds.tasks import physics
from nexa_ds.tasks.files import find_task, make_task, read_examples
from nexa_ds.tasks.reasoning import final_answer
from nexa_ds.tasks.symbolic import judge, parse_formula

OWN_TASK = f"{ROOT}/examples/reverse_task.py:Reverse"


@pytest.mark.parametrize("name", ["protein", "physics", "symbolic", "reasoning", OWN_TASK])
def test_sets_are_apart_and_true_answers_beat_the_baseline_and_nonsense(tmp_path, name):
    rng, source = random.Random(0), tmp_path / "chains.csv"
    source.write_text(
        "input, dssp3\n"
        + "".join(f"{' '.join(rng.choices('ACDE', k=9))},{' '.join(rng.choices('HEC', k=9))}\n" for _ in range(30))
    )
    make_task(name, tmp_path / "task", source if name == "protein" else None, 270, 0.2, 0)
    train, test = (read_examples(tmp_path / f"task/{split}.jsonl") for split in ("train", "test"))
    assert not {one.prompt for one in train} & {one.prompt for one in test}
    assert not {one.group for one in train} & {one.group for one in test} - {""}
    right, wrong = (
        find_task(name).score(test, answers, train) for answers in ([one.response for one in test], ["?"] * len(test))
    )
    if name == "physics":
        assert right.model["rollout_rmse"] < 0.02 and wrong.model["rollout_rmse"] > right.baseline["rollout_rmse"] > 0.5
    else:
        assert (
            set(right.model.values()) == {1} and set(wrong.model.values()) == {0} and min(right.baseline.values()) < 0.6
        )


def test_close_homologues_stay_on_one_side_and_a_shared_tag_joins_nothing(tmp_path):
    rng, acids, tag = random.Random(0), "ACDEFGHIKLMNPQRSTVWY", "MGSSHHHHHHSSGLVPRGSH"
    chains = [tag + "".join(rng.choices(acids, k=120)) for _ in range(20)]
    mutants = ["".join(rng.choice(acids) if rng.random() < 0.1 else one for one in chain[25:]) for chain in chains]
    (tmp_path / "chains.csv").write_text(
        "sequence,dssp3\n" + "".join(f"{one},{'H' * len(one)}\n" for one in chains + mutants)
    )
    groups = [one.group for one in find_task("protein").examples(rng, tmp_path / "chains.csv")]
    assert groups[: 20 * 140 : 140] == groups[20 * 140 :: 115] and len(set(groups)) == 20


def test_mislabelled_proteins_are_refused(tmp_path):
    (tmp_path / "chains.csv").write_text("sequence,dssp3\nMKV,HH\n")
    with pytest.raises(InputError, match="chains.csv:2"):
        make_task("protein", tmp_path / "task", tmp_path / "chains.csv", None, 0.1, 0)


def test_gsm8k_records(tmp_path):
    (tmp_path / "gsm.jsonl").write_text(json.dumps({"question": "2+2?", "answer": "2+2=<<2+2=4>>4\n#### 4"}))
    (example,) = find_task("reasoning").examples(random.Random(), tmp_path / "gsm.jsonl")
    assert (example.prompt, final_answer(example.response)) == ("2+2?", "4")


@pytest.mark.parametrize(
    "response",
    [
        "3 and 4\n#### 1,200",
        "<think>\n#### 7\n</think>\n1200.0",
        "So \\boxed{1200}.",
        "The answer is $1,200.",
        "2400/2",
    ],
)
def test_final_answers(response):
    assert final_answer(response) == "1200"


def test_the_integrator_against_closed_forms():
    states = physics.integrate(lambda s: np.array([s[1], -s[0]]), np.array([1.0, 0.0]), 12)
    assert states[:, 0] == pytest.approx(np.cos(np.arange(12) / 2), abs=1e-5)
    orbit = physics.integrate(*physics.kepler(random.Random(1)), 12)
    energies = [(vx**2 + vy**2) / 2 - 1 / math.hypot(x, y) for x, y, vx, vy in orbit]
    assert max(energies) - min(energies) < 1e-4


@pytest.mark.parametrize(
    "text",
    [
        "open('made', 'w')",
        "__import__('os')",
        "x.real",
        "9**9**9",
        "(((9**6)**6)**6)**6",
        "exp(exp(exp(x)))",
        "1/0",
        "x +",
        "\0",
        "(" * 99,
    ],
)
def test_output_outside_the_grammar_is_invalid_and_never_run(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_formula(text) is None and not any(tmp_path.iterdir())


def test_equivalence_is_not_spelling():
    assert judge("(x+1)^2", "1*x**2+2*x+1")[2] and judge("x+sin(x)**2+cos(x)**2", "1*x+1")[2]
    valid, fit, same = judge("x+0.01", "1*x+0")
    assert valid and fit > 0.99 and not same


@pytest.mark.slow
def test_a_user_s_task_from_data_to_plot(tmp_path):
    nexa("task", "make", "reasoning", "--out", tmp_path / "sums", "--count", 30)
    nexa("task", "make", OWN_TASK, "--out", tmp_path / "task", "--count", 200)
    nexa(
        "pretrain",
        "--config",
        ROOT / "examples/task.yaml",
        "--data",
        tmp_path / "task/train.jsonl",
        "--out",
        tmp_path / "run",
        "--steps",
        3,
    )
    result = json.loads(nexa("task", "score", OWN_TASK, tmp_path / "run", "--data", tmp_path / "task", "--json").stdout)
    assert result["model"] == {"accuracy": 0} and "copying the prompt" in (tmp_path / "task/score.html").read_text()
