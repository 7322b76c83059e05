import json
import re
import shlex

import pytest
import torch
from helpers import events, log, manifest, nexa, sets

from nexa_ds import InputError, Trainer
from nexa_ds.cli import main
from nexa_ds.cluster.datasheets import _TERAFLOPS, gpu_named
from nexa_ds.config import load_config
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.schedule import Mixtures
from nexa_ds.engine.kernel_choice import kernel_choices
from nexa_ds.planning.layout import Cluster, assess, recommend
from nexa_ds.planning.length import count_epochs, suggest_recipe
from nexa_ds.planning.memory import estimate_memory


@pytest.mark.parametrize("name", ["mini", "cot", "ultramax"])
@pytest.mark.parametrize("gpus", [1, 3, 16, 512])
def test_recommended_flags_are_valid_fit_and_stay_within_a_node(name, gpus):
    cluster = Cluster(gpus, 24 * 2**30, ranks_per_node=4)
    config = load_config(name, shlex.split(recommend(load_config(name), cluster).flags)[1::2])
    config.check_ranks(gpus)
    assert assess(config, cluster).fits and config.expert_parallel.autoep_size <= 4


def test_the_command():
    command = ["plan", "--config", "ultramax", "--gpus", 16]
    assert "Estimates" in nexa(*command, "--gpu-memory", 80).stdout
    assert not json.loads(nexa(*command, "--gpu-memory", 2, "--json").stdout)["fits"]


def test_pretrain_warns_when_a_run_cannot_fit(job, tmp_path):
    flags = sets(
        nexa__compile=False,
        nexa__batch__tokens=10**9,
        nexa__batch__micro_tokens=10**9,
        nexa__batch__tokens_warmup="{start: 64, steps: 1000000000}",
    )
    assert "is estimated to need" in nexa("pretrain", *job, tmp_path, "--steps", 1, *flags).stdout


def planned(capsys, *flags):
    with pytest.raises(SystemExit, match="0"):
        main(["plan", *map(str, flags), "--json"])
    return json.loads(capsys.readouterr().out)


def test_hours_follow_from_the_datasheet_and_the_stated_mfu(capsys):
    plan = planned(capsys, "--config", "cot", "--gpus", 8, "--gpu", "A100-80GB", "--mfu", 0.4)
    flops = plan["tokens"] * (6 * plan["active_parameters"] + 6 * 18 * 1024 * 4096)
    assert plan["hours"] == pytest.approx(flops / (0.4 * 312e12 * 8) / 3600, rel=0.01)
    assert plan["gpu_hours"] == 8 * plan["hours"] and "40% MFU" in plan["basis"]
    cards = [gpu_named(name) for name in ("H100", "a100", "NVIDIA A100-SXM4-80GB", "L40S", "RTX4090", "H100 PCIe")]
    assert [(card.flops / 1e12, card.gib) for card in cards] == [
        (989, 74.5),
        (312, 37.3),
        (312, 74.5),
        (362, 44.7),
        (165, 22.4),
        (756, 74.5),
    ]
    assert gpu_named("GH200 480GB") == gpu_named("GH200")
    assert all(gpu_named(name).gib for name in _TERAFLOPS)
    with pytest.raises(InputError, match="not listed.*--from-run"):
        gpu_named("RTX 3090 Ti")


def test_a_measured_run_gives_its_own_time_and_disk_space(reference, capsys):
    plan, longer = (planned(capsys, "--from-run", reference, "--steps", steps) for steps in (20, 30))
    events, steps = log(reference, "events"), [row["step_seconds"] for row in log(reference)]
    evaluation = [event["seconds"] for event in events if event["kind"] == "evaluation"][-1]
    assert 3600 * (longer["hours"] - plan["hours"]) == pytest.approx(10 * sum(sorted(steps)[:6]) / 6 + evaluation)
    sizes = [file.stat().st_size for file in reference.glob("checkpoints/*/*.safetensors")]
    assert plan["checkpoint_bytes"] == pytest.approx(sizes[0], rel=0.03)
    assert sum(sizes) / 1.03 < plan["checkpoint_space_bytes"] < 1.5 * sum(sizes)


def test_epochs_are_those_that_a_run_reads(config, corpus, tmp_path, capsys):
    settings = [
        "nexa.batch.tokens=2048",
        "nexa.batch.tokens_warmup={start: 512, steps: 6}",
        "nexa.data.mixture.physics=9",
    ]
    settings.append("nexa.data.phases=[{from_step: 15, mixture: {biology: 0}}]")
    plan = planned(capsys, "--config", config, "--data", corpus, *(f"--set={one}" for one in settings))
    Trainer(config, corpus, tmp_path, overrides=settings).train()
    slots, cursor = Corpus([corpus]).split("train", 64).slots, manifest(tmp_path)["progress"]["cursor"]
    read = [place[0] / count for place, count in zip(cursor, slots, strict=True)]
    assert list(plan["epochs_by_domain"].values()) == pytest.approx(read, rel=0.05, abs=0.02 + 1 / min(slots))
    assert plan["warnings"] == events(tmp_path, "data") and re.findall(r"(\w+) [\d.]+ times", plan["warnings"][0]) == [
        "than",
        "physics",
    ]
    assert plan["suggestion"]["open_model"] and plan["suggestion"]["config"] == "tiny"


@pytest.mark.parametrize(
    ("tokens", "size"), [(10**7, "tiny"), (3 * 10**8, "mini"), (10**9, "cot"), (10**12, "ultramax")]
)
def test_the_suggested_run_fits_the_corpus(tokens, size):
    nexa = load_config("mini").nexa
    suggestion = suggest_recipe(nexa, count_epochs(nexa, Mixtures([1.0], {}), ["all"], [tokens]), "mini", False, 32_768)
    recipe = load_config(suggestion.config).nexa
    assert suggestion.config == size and suggestion.open_model == (size == "tiny")
    assert suggestion.steps == recipe.steps or 3.99 < suggestion.steps * recipe.batch.tokens / tokens <= 4


@pytest.mark.parametrize(
    ("settings", "kernel"),
    [
        (["nexa.steps=1"], "sdpa"),
        (["nexa.steps=1", "nexa.compile=true"], "blocked"),
        (["nexa.steps=1", "nexa.kernels.attention=blocked"], "blocked"),
        (["nexa.steps=1000000"], "blocked"),
        (["nexa.steps=1000000", "nexa.kernels.attention=sdpa"], "sdpa"),
    ],
)
def test_memory_is_planned_for_the_attention_that_a_cpu_takes(settings, kernel):
    def per_token(*settings):
        return estimate_memory(load_config("tiny", settings), 1, "cpu", 4).per_token

    candidates, _ = kernel_choices(load_config("tiny", settings), "fp32", torch.device("cpu"))
    assert candidates["attention"][0] == kernel
    assert per_token(*settings) == per_token(f"nexa.kernels.attention={kernel}")
    assert per_token("nexa.kernels.attention=blocked") > per_token("nexa.kernels.attention=sdpa")
