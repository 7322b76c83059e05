"""An optimizer, a reader, a loss term and an evaluation from outside the package."""

import gzip
import json
import math
import runpy
import sys
from functools import partial

import pytest
import torch
from helpers import ROOT, assert_identical, assert_same_run, finish, log, run, start_ranks, state
from transformers import AutoModelForCausalLM, AutoTokenizer

from nexa_ds import InputError, Trainer, export, prepare
from nexa_ds.corpus.store import Corpus
from nexa_ds.optim.external import ExternalOptimizer

EXAMPLES = ROOT / "examples"
PAIRS = [("The cell", " divides"), ("", "A force"), ("A polar molecule reacts. " * 4, "The ion burns."), ("Mass", "")]
RIS = "TY  - JOUR\nTI  - Waves {0}\nAB  - Light is a wave.\nKW  - Physics\nKW  - Optics\nER  - \n\n"


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.slow
def test_the_example_optimizer_resumes_on_two_ranks_and_only_with_itself(corpus, tmp_path, monkeypatch):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    run_example(monkeypatch, "own_optimizer.py", corpus, whole)
    run_example(monkeypatch, "own_optimizer.py", corpus, parts, 5)
    with pytest.raises(InputError, match="state of SoftSign, which muon cannot use"):
        Trainer("tiny", corpus, parts, allow_changes=True)
    with pytest.raises(InputError, match="names SoftSign.* Pass it to Trainer"):
        Trainer(parts / "config.json", corpus, tmp_path / "new")
    statuses, outputs = finish(start_ranks(2, sys.executable, EXAMPLES / "own_optimizer.py", corpus, parts))
    assert statuses == [0, 0] and "Resuming from step 5" in outputs[0], outputs
    assert_same_run(whole, parts)
    assert log(whole)[-1]["loss"] < log(whole)[0]["loss"] - 0.5
    assert "SoftSign(beta=0.9" in (export(parts, tmp_path / "model") / "README.md").read_text()


def test_pytorchs_adamw_from_outside_is_nexas_own(config, corpus, tmp_path):
    Trainer(config, corpus, tmp_path / "own", 4, {"nexa.optimizer.name": "adamw"}).train()
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    Trainer(config, corpus, tmp_path / "given", 4, stop_after=2, optimizer=adamw).train()
    with pytest.raises(InputError, match=r"was AdamW\(.*0\.95.*is AdamW\(.*0\.999"):
        Trainer(config, corpus, tmp_path / "given", 4, optimizer=torch.optim.AdamW)
    Trainer(config, corpus, tmp_path / "given", 4, optimizer=adamw).train()
    assert_identical(state(tmp_path / "own", 4), state(tmp_path / "given", 4))


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adagrad", "Adamax", "RAdam"])
def test_element_wise_optimizers_are_accepted(name):
    assert ExternalOptimizer(getattr(torch.optim, name)).description.startswith(f"{name}(")


class Counting(torch.optim.SGD):
    def step(self):
        self.calls = getattr(self, "calls", 0) + 1
        super().step()


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (Counting, "keeps 'calls' outside `state`"),
        (lambda groups, lr: torch.optim.SGD(groups, lr=0.5), "Pass on the one given"),
        (torch.optim.Adafactor, "changes when a parameter is split"),
        (torch.optim.Rprop, "state is reloaded"),
        (torch.optim.NAdam, "'mu_product' is not a tensor with a value for each element"),
        (torch.optim.LBFGS, "without a closure"),
        (partial(torch.optim.SGD, lr=0.1), "set nexa.optimizer.lr"),
        ("adamw", "chosen with nexa.optimizer.name"),
    ],
)
def test_optimizers_that_would_break_the_promise_are_refused(tmp_path, optimizer, message):
    with pytest.raises(InputError, match=message):
        Trainer(out=tmp_path / "run", optimizer=optimizer)
    assert not (tmp_path / "run").exists()


def test_the_example_reader(tmp_path, monkeypatch):
    raw = tmp_path / "raw"
    raw.mkdir()
    (raw / "a.ris").write_text(RIS.format(1) + RIS.format(2))
    (raw / "b.RIS.gz").write_bytes(gzip.compress(RIS.format(3).encode()))
    (raw / "c.txt").write_text("A plain file.")
    run_example(monkeypatch, "own_reader.py", raw, tmp_path / "corpus")
    corpus = Corpus([tmp_path / "corpus"])
    documents = [one for split in ("train", "validation") for one in corpus.documents(split)]
    assert sorted((domain, corpus.tokenizer.decode(tokens)) for domain, tokens, *_ in documents) == [
        *(("physics", f"Waves {number}\n\nLight is a wave.") for number in (1, 2, 3)),
        ("raw", "A plain file."),
    ]
    (raw / "d.ris").write_text(RIS.format(4) + "TY  - JOUR\n")
    readers = {"ris": runpy.run_path(str(EXAMPLES / "own_reader.py"))["read_ris"]}
    with pytest.raises(InputError, match="d.ris:2: its reader stopped here: the last reference has no ER line"):
        prepare(raw, tmp_path / "strict", readers=readers)
    manifest = json.loads(
        (prepare(raw, tmp_path / "rest", readers=readers, skip_broken=True) / "manifest.json").read_text()
    )
    assert manifest["documents"] == 5 and manifest["dropped"]["raw"]["broken"] == 1
    with pytest.raises(InputError, match="already exists"):
        prepare(raw, tmp_path / "rest", readers={"ris": lambda path: path.read_text()}, skip_broken=True)


def test_the_example_loss_and_evaluation(corpus, tmp_path, monkeypatch):
    run_example(monkeypatch, "extra_loss.py", corpus, tmp_path / "loss")
    entropies = [row["entropy_loss"] for row in log(tmp_path / "loss")]
    assert 0.9 < entropies[0] / (0.5 * math.log(8)) < 1 and entropies[-1] < entropies[0] / 2  # from nearly uniform
    for _ in range(2):
        run_example(monkeypatch, "own_evaluation.py", corpus, tmp_path / "evaluation")
    assert [
        (row["step"], 3 * row["custom"]["accuracy"] in range(4)) for row in log(tmp_path / "evaluation", "evals")
    ] == [
        (6, True),
        (12, True),
    ]


def z_loss(outputs):
    return 0.5 * outputs.router_logits.logsumexp(-1).square().mean(0)


def test_an_extra_loss_counts_as_a_built_in_one_does(config, corpus, tmp_path):
    Trainer(config, corpus, tmp_path / "own", 6, {"nexa.routing.z_weight": 0.5}).train()
    overrides = {"nexa.routing.z_weight": 0, "nexa.batch.micro_tokens": 70}
    given = partial(Trainer, config, corpus, tmp_path / "given", 6, overrides)
    given(extra_losses={"my_loss": z_loss}, stop_after=3).train()
    with pytest.raises(InputError, match=r"nexa.extra_losses: was \['my_loss'\], is \[\]"):
        given()
    with pytest.raises(InputError, match=r"my_loss returned shape \[\] .* one value a token"):
        given(extra_losses={"my_loss": lambda outputs: z_loss(outputs).mean()}).train()
    with pytest.raises(InputError, match="cannot be logged as 'z_loss'"):
        given(extra_losses={"z_loss": z_loss})
    given(extra_losses={"my_loss": z_loss}).train()
    assert_same_run(tmp_path / "own", tmp_path / "given")
    assert [2 * row["my_loss"] for row in log(tmp_path / "given")] == pytest.approx(
        [row["z_loss"] for row in log(tmp_path / "own")], rel=1e-4
    )


def test_a_loss_without_a_gradient_or_across_tokens_is_warned_of(config, corpus, tmp_path, capsys):
    losses = {
        "good_loss": z_loss,
        "detached_loss": lambda outputs: z_loss(outputs).detach(),
        "centred_loss": lambda outputs: (outputs.hidden - outputs.hidden.mean(0)).square().mean(-1),
    }
    Trainer(config, corpus, tmp_path, 2, extra_losses=losses).train()
    warned = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert len(warned) == 2 and "centred_loss depends on other" in warned[0] and "detached_loss has no" in warned[1]


def test_a_reader_with_other_settings_is_another_reader(tmp_path):
    def first(count):
        return {".lines": lambda path: path.read_text().splitlines()[:count]}

    (tmp_path / "a.lines").write_text("one\ntwo\nthree\n")
    for _ in range(2):
        prepare(tmp_path / "a.lines", tmp_path / "corpus", readers=first(2))
    with pytest.raises(InputError, match="already exists"):
        prepare(tmp_path / "a.lines", tmp_path / "corpus", readers=first(3))


def train_with_everything(config, corpus, out, *overrides):
    scores = {str(index): lambda score, index=index: score(PAIRS)[index] for index in range(len(PAIRS))}
    extensions = {"optimizer": torch.optim.Adagrad, "extra_losses": {"my_loss": z_loss}, "evaluations": scores}
    Trainer(config, corpus, out, 6, ["nexa.eval.every=3", *overrides], **extensions).train()


@pytest.mark.slow
def test_all_extensions_on_any_layout_and_scores_against_stock_transformers(config, corpus, tmp_path):
    train_with_everything(config, corpus, tmp_path / "one")
    Trainer(
        config, corpus, tmp_path / "plain", 6, optimizer=torch.optim.Adagrad, extra_losses={"my_loss": z_loss}
    ).train()
    assert [row["loss"] for row in log(tmp_path / "one")] == [row["loss"] for row in log(tmp_path / "plain")]
    assert log(tmp_path / "one")[-1]["loss"] < log(tmp_path / "one")[0]["loss"] - 0.05
    folder = export(tmp_path / "one", tmp_path / "model")
    model, tokenizer, expected = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder), []
    for prompt, completion in PAIRS:
        context, rest = tokenizer.encode(prompt) or [tokenizer.eos_token_id], tokenizer.encode(completion)
        logs = model(torch.tensor([context + rest])).logits[0, len(context) - 1 :].log_softmax(-1)
        expected.append(sum(logs[index, token].item() for index, token in enumerate(rest)))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run(
        *torchrun,
        "--nproc-per-node=2",
        __file__,
        config,
        corpus,
        tmp_path,
        env={"PYTHONPATH": f"{ROOT}:{ROOT}/tests/support"},
    )
    for name in ("one", "sharded", "sequences"):
        assert_same_run(tmp_path / "one", tmp_path / name)
        assert list(log(tmp_path / name, "evals")[-1]["custom"].values()) == pytest.approx(expected, abs=0.01)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")  # as a user's script may
    *inputs, home = sys.argv[1:]
    train_with_everything(*inputs, f"{home}/sharded", "zero_optimization.stage=3", "expert_parallel.autoep_size=2")
    train_with_everything(*inputs, f"{home}/sequences", "nexa.sequence_parallel=2", "nexa.batch.micro_tokens=64")
    by_rank = {"mixed": lambda score: score(PAIRS[:: 1 - 2 * torch.distributed.get_rank()])[0]}
    with pytest.raises(InputError, match="different pairs"):
        Trainer(*inputs, f"{home}/mixed", 1, evaluations=by_rank).train()
    torch.distributed.destroy_process_group()
