"""Each family trains as what it is: against stock `transformers`, through the real engine."""

import json
import re
import shutil
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from families import TESTED, UNTESTED, WINDOW, family_model
from helpers import (
    ROOT,
    assert_identical,
    assert_same_run,
    events,
    kill_after_step,
    layout,
    log,
    nexa,
    state,
)
from open_models import SHORT, TEXT, edit_config, stock_logits, untrained_run
from transformers import AutoModelForCausalLM, AutoTokenizer

from nexa_ds import Generator, Sampling, Trainer, evaluate, export
from nexa_ds.engine.kernel_trial import one_layer, run_trial
from nexa_ds.errors import InputError
from nexa_ds.hf.names import pieces_of
from nexa_ds.hf.settings import model_in
from nexa_ds.model.families import FAMILIES
from nexa_ds.run.run import Run

CASES = TESTED | UNTESTED
PLAIN = {f"nexa.routing.{term}_weight": 0 for term in ("balance", "z", "domain")} | {"gradient_clipping": 0}


def as_it_is(source):
    return {"nexa.model.num_experts": model_in(source).num_experts}


def stock_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda case: family_model(tmp_path_factory.mktemp(case) / "source", *CASES[case]))


def one_step(source, raw, out):
    """Returns the chunks that it took."""
    chunks, next_batch = [], Run.next_batch

    def recorded(run):
        chunks.extend((batch := next_batch(run)).chunks)
        return batch

    with mock.patch.object(Run, "next_batch", recorded):
        untrained_run(source, raw, out, **PLAIN | as_it_is(source))
    return chunks


@pytest.mark.parametrize("case", CASES)
def test_a_family_trains_exports_and_generates_as_in_stock_transformers(source, raw, tmp_path, case):
    parent, run = source(case), tmp_path / "run"
    chunks, stock, total = one_step(parent, raw, run), stock_model(parent), 0
    assert len(chunks) > 2 and max(len(chunk.tokens) for chunk in chunks) > 2 * WINDOW
    for chunk in chunks:
        logits, labels = stock(torch.tensor(chunk.tokens)[None].long()).logits[0], torch.tensor(chunk.labels).long()
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    step = log(run, "metrics")[0]
    (total / step["tokens"]).backward()
    assert step["loss"] == pytest.approx(total.item() / step["tokens"], abs=1e-5)
    saved, shape = state(run, 1), model_in(parent)
    for name, param in stock.named_parameters():
        for piece in pieces_of(shape, name.replace("language_model.", ""), list(param.shape), Path(), ""):
            if param.grad is not None:  # after one update, Adam's first moment is a tenth of the gradient
                ours = 10 * torch.as_tensor(saved[f"exp_avg/{piece.name}"]).flatten()[piece.start :][: piece.length]
                torch.testing.assert_close(
                    ours, param.grad.flatten()[piece.offset :][: piece.length], atol=2e-5, rtol=1e-3
                )

    exported = stock_model(export(run, tmp_path / "export"))
    assert type(exported).__name__ == type(stock).__name__.replace("ConditionalGeneration", "CausalLM")
    prompt = AutoTokenizer.from_pretrained(parent)(TEXT, return_tensors="pt")
    assert (exported(**prompt).logits - stock(**prompt).logits).abs().max() < 1e-4
    ours = Generator(run, cache_tokens=1024)
    unused = list(range(ours.tokenizer.size, shape.vocab_size))
    expected = stock.generate(**prompt, max_new_tokens=12, suppress_tokens=unused)[0, prompt.input_ids.shape[1] :]
    assert ours.generate([TEXT, "The"], Sampling(12))[0].token_ids == expected.tolist()
    assert evaluate(run, dtype="float32")["val_loss"] == pytest.approx(log(run, "evals")[-1]["val_loss"], abs=0.05)
    assert ("a row for each document" in "".join(events(run, "start"))) == (case in ("lfm2", "mamba"))


def test_the_tools_around_a_run_take_a_dense_one(unbroken, tmp_path):
    run = unbroken("gemma3")[1]
    nexa("dashboard", run, "--html", tmp_path / "page.html")
    assert "Forgetting: loss on general text" in (tmp_path / "page.html").read_text()
    assert "is a dense model" in nexa("experts", run, "--prompt", "The cell", status=2).stderr
    assert Generator(run, "int8").generate("The cell", Sampling(3))[0].token_ids
    assert "Gain on held-out text: " in events(run, "done")[0] and log(run, "evals")[-1]["expert_tokens"] == {}


def test_every_family_has_a_case(source):
    assert {model_in(source(case)).architecture for case in TESTED} == set(FAMILIES)
    assert not {kind for kind, _ in UNTESTED.values()} & set(FAMILIES)


@pytest.mark.parametrize("case", TESTED)
@pytest.mark.parametrize(
    "kernels",
    [{"attention": "blocked"}, {"attention": "varlen", "experts": "grouped_mm"}],
    ids=["for a CPU", "for a GPU"],
)
def test_the_fast_kernels_pass_their_check(source, case, kernels):
    import flash_on_cpu  # noqa: F401

    model = one_layer(model_in(source(case))).model_dump()
    assert run_trial({"kernels": kernels, "model": model, "precision": "bf16", "device": "cpu"}) == ""


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma3", "phi4", "olmo2", "glm4-moe"])
def test_whole_blocks_compile(source, case):
    import flash_on_cpu  # noqa: F401

    kernels = {"attention": "varlen", "experts": "grouped_mm", "fusion": "blocks"}
    model = one_layer(model_in(source(case))).model_dump()
    assert run_trial({"kernels": kernels, "model": model, "precision": "fp32", "device": "cpu"}) == ""


@pytest.fixture(scope="module")
def unbroken(source, raw, tmp_path_factory):
    """Returns the arguments of a run that learns, and the folder of that run on one rank."""

    @cache
    def run_of(case):
        settings = SHORT | {"nexa.optimizer.lr": 2e-3} | as_it_is(source(case))
        arguments = {"data": raw, "steps": 20, "overrides": settings, "init_from": source(case)}
        Trainer(out=(out := tmp_path_factory.mktemp("unbroken")), **arguments).train()
        return arguments, out

    return run_of


def command(arguments, out, *flags):
    settings = [f"--set={key}={value}" for key, value in arguments["overrides"].items()]
    sources = "--init-from", arguments["init_from"], "--data", arguments["data"]
    return "pretrain", *sources, "--steps", 20, "--out", out, *settings, *flags


@pytest.mark.parametrize("case", ["gemma3", "glm4-moe"])
def test_a_resume_is_exact_and_needs_no_parent(unbroken, tmp_path, case):
    arguments, whole = unbroken(case)
    arguments = arguments | {"init_from": shutil.copytree(arguments["init_from"], tmp_path / "source")}
    Trainer(out=tmp_path / "run", stop_after=7, **arguments).train()
    shutil.rmtree(tmp_path / "source")
    Trainer(out=tmp_path / "run", **arguments).train()
    assert_identical(state(tmp_path / "run", 20), state(whole, 20))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "layouts"),
    [
        ("gemma3", [layout(3, sequence_parallel=2), layout(2, activation_checkpointing="selective"), layout(1)]),
        ("glm4-moe", [layout(3, 2), layout(2, 2, sequence_parallel=2), layout(1, activation_checkpointing=True)]),
        ("lfm2", [layout(2), layout(1), layout(2)]),
    ],
)
def test_it_is_the_same_run_on_two_ranks_and_through_a_kill(unbroken, tmp_path, case, layouts):
    arguments, whole = unbroken(case)
    nexa(*command(arguments, tmp_path, "--ranks", 2, "--stop-after", 6, *layouts[0]))
    kill_after_step(10, tmp_path, *command(arguments, tmp_path, "--set=nexa.checkpoint.every=2", *layouts[1]))
    nexa(*command(arguments, tmp_path, "--ranks", 2, *layouts[2]))
    assert_same_run(whole, tmp_path)


@pytest.mark.parametrize(
    ("case", "setting", "remedy"),
    [
        ("gemma3", {"nexa.model.num_experts": 4}, "it is a Gemma 3. Set nexa.model.num_experts=1"),
        ("smollm2", {"nexa.model.num_experts": 4}, "attention_bias is True. Set nexa.model.num_experts=1"),
        ("ministral", {"nexa.model.num_experts": 4}, "mixes sliding and full layers"),
        ("gemma3", {"nexa.model.rope_parameters.rope_theta": 5}, "RoPE that cannot be changed"),
        ("gemma3", {"nexa.model.hidden_size": 32}, "hidden_size: 64 there, 32 here"),
        ("phi4", {"nexa.batch.seq_len": 200}, "set nexa.batch.seq_len to 192 or less"),
        ("mamba", {"zero_optimization.stage": 3}, "ZeRO stage 3 cannot train mamba"),
        ("gpt2", {"nexa.optimizer.name": "muon"}, "Muon cannot train gpt2"),
    ],
)
def test_what_a_family_cannot_do_is_refused(source, raw, tmp_path, case, setting, remedy):
    with pytest.raises(InputError, match=remedy):
        untrained_run(source(case), raw, tmp_path, **as_it_is(source(case)) | setting)


def test_a_head_that_nexa_does_not_compute_is_refused(raw, tmp_path):
    parent = family_model(tmp_path / "source", "bert", {"is_decoder": True, "tie_word_embeddings": True})
    with pytest.raises(InputError, match="bert has a part that Nexa does not compute"):
        untrained_run(parent, raw, tmp_path / "run", **as_it_is(parent))


def test_phi_3_may_name_its_publishers_code_and_rope_may_be_stretched(source, raw, tmp_path):
    parent = shutil.copytree(source("phi3"), tmp_path / "source")
    edit_config(parent, auto_map={"AutoModelForCausalLM": "microsoft/Phi-3--modeling_phi3.Phi3ForCausalLM"})
    changes = {"nexa.model.rope_parameters.rope_theta": 5e4, "nexa.model.max_position_embeddings": 512}
    exported = export(untrained_run(parent, raw, tmp_path / "run", **as_it_is(parent) | changes), tmp_path / "export")
    settings = json.loads((exported / "config.json").read_text())
    assert "auto_map" not in settings and settings["max_position_embeddings"] == 512
    assert "without its resid_pdrop" in events(tmp_path / "run", "start")[0]
    edit_config(parent, auto_map=None, rope_parameters={"rope_type": "default", "rope_theta": 5e4})
    assert (stock_logits(exported) - stock_logits(parent)).abs().max() < 1e-4


def test_an_image_token_without_an_embedding_is_text(source, raw, tmp_path):
    """The text-only Gemma 3 has the tokenizer of the multimodal one."""
    parent = shutil.copytree(source("gemma3"), tmp_path / "source")
    tokenizer = AutoTokenizer.from_pretrained(parent)
    tokenizer.add_tokens([f"<unused{index}>" for index in range(5)])
    tokenizer.save_pretrained(parent)
    AutoTokenizer.from_pretrained(parent, extra_special_tokens={"image_token": "<image>"}).save_pretrained(parent)
    assert len(AutoTokenizer.from_pretrained(parent)) == model_in(parent).vocab_size + 1
    assert max(Generator(parent).tokenizer.prompt_ids("An <image> here")) < model_in(parent).vocab_size


def test_a_plan_needs_only_the_config_and_counts_the_host(source, tmp_path):
    shutil.copy(source("glm4-moe") / "config.json", tmp_path)
    plan = json.loads(nexa("plan", "--init-from", tmp_path, "--json", "--gpus", 2).stdout)
    stock = stock_model(source("glm4-moe"))
    assert plan["parameters"] == sum(tensor.numel() for tensor in stock.state_dict().values())
    assert plan["estimates"]["host_bytes"] > 12 * plan["parameters"]


def test_the_manuals_table_is_true():
    """Each cell is compared with the code that decides it. The tests above and in test_gguf.py show that it works."""
    page = (ROOT / "docs/open-models.md").read_text()
    rows = [
        [cell.strip(" `") for cell in row.split("|")[2:-1]] for row in re.findall(r"(?m)^\| .* \| `\w+` \|.*", page)
    ]
    expected = []
    for kind, family in FAMILIES.items():
        added = ("Routed" if family.routed_as else "Always on") if family.is_dense else "No"
        upcycled = FAMILIES[family.upcycles_to].title if family.upcycles_to and family.is_dense else "No"
        expected.append([kind, added, upcycled, "Yes" if family.autoep else "No", family.gguf])
    assert rows[1:] == expected
