"""Whole runs, through the real launchers."""

import json
import shutil
import sys

import plain
import pytest
import torch
from data_order import plan_step
from helpers import (
    ROOT,
    assert_same_run,
    events,
    free_port,
    layout,
    local_deepspeed,
    log,
    nexa,
    run,
    sample_records,
    sets,
    state,
    write_jsonl,
)

from nexa_ds.checkpoint.store import step_directory
from nexa_ds.config import parse_config
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.order import Position, Shuffled
from nexa_ds.optim.schedule import learning_rate


def test_logs_have_the_promised_fields(reference):
    rows = log(reference)
    assert [row["step"] for row in rows] == list(range(1, 21)) and rows[-1]["loss"] < rows[0]["loss"] - 0.5
    assert {"loss", "grad_norm", "lr", "tokens", "step_seconds", "data_wait_ms", "mfu", "seconds_left"} <= rows[
        0
    ].keys()
    last = log(reference, "evals")[-1]
    assert last["step"] == 20 and list(last["val_loss_by_domain"]) == ["biology", "chemistry", "physics"]
    assert torch.tensor(last["expert_tokens"]["physics"]).shape == (2, 8)


def test_two_ranks_with_expert_parallelism_agree(reference, expert_parallel):
    assert_same_run(reference, expert_parallel)


@pytest.mark.slow
def test_deepspeed_launcher_with_zero3_and_recomputation_agrees(reference, job, tmp_path):
    (tmp_path / "hosts").write_text((ROOT / "hostfiles/cluster").read_text().replace("slots=1", "slots=2"))
    launcher = local_deepspeed(tmp_path / "hosts")
    flags = layout(3, activation_checkpointing=True, batch__micro_tokens=100)
    run(*launcher, ROOT / "launch/pretrain.py", *job, tmp_path / "run", *flags)
    assert_same_run(reference, tmp_path / "run")


@pytest.mark.slow
def test_torchrun_prepares_raw_files_once_and_matches_plain_pytorch(config, tmp_path):
    raw, out = write_jsonl(tmp_path / "raw.jsonl", sample_records()), tmp_path / "run"
    launcher = ["torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    flags = layout(2, 2, optimizer__name="adamw", sequence_parallel=2) + sets(gradient_clipping=0.5)
    done = run(*launcher, ROOT / "launch/pretrain.py", "--config", config, "--data", raw, "--out", out, *flags)
    assert done.text.count("Preparing") == 1 and len(done.stdout.splitlines()) < 20

    manifest = json.loads((out / "checkpoints/step-00000020/manifest.json").read_text())
    settings, corpus = parse_config(manifest["config"]).nexa, Corpus(list((out / "corpus").glob("*/")))
    model = plain.initial_model(settings)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    cursor, load, own = (
        [Position()] * 3,
        torch.full((2, 8), 1 / 8),
        [manifest["experts"][name] for name in corpus.domains],
    )
    for row in log(out):
        step = plan_step(
            row["step"], cursor, manifest["corpus"]["shares"], 512, 64, Shuffled(corpus.split("train", 64), 0)
        )
        loss, counts = plain.backward(model, step.chunks, settings.routing, load, own)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss, float(norm)), abs=2e-4)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(settings, row["step"])
        optimizer.step()
        optimizer.zero_grad()
        cursor, load = step.cursor, counts / counts.sum(1, keepdim=True)
    stored = state(out, 20)
    assert all(
        abs(stored[f"weight/{name}"] - value.numpy()).mean() < 1e-5
        for name, value in plain.training_names(model).items()
    )


@pytest.mark.slow
def test_adaptation_unloads_a_slow_rank_and_changes_no_loss(reference, job, tmp_path):
    from helpers import finish, start_ranks

    flags = layout(2, 2, batch__adaptive=True)
    statuses, outputs = finish(
        start_ranks(
            2, sys.executable, ROOT / "tests/support/inject.py", *job, tmp_path, *flags, env={"FAULT": "straggler"}
        )
    )
    assert statuses == [0, 0], outputs
    assert_same_run(reference, tmp_path)
    fast, slow = log(tmp_path, "ranks")[-1]["tokens"]
    assert slow < fast / 2 and "rank 1" in events(tmp_path, "straggler")[0] and len(events(tmp_path, "shape")) > 1


@pytest.mark.slow
def test_monitors_profile_warm_ups_and_a_missing_compiler(job, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = sets(
        tensorboard__enabled=True, wandb__enabled=True, nexa__profile_steps=[2], nexa__compile=True, bf16__enabled=True
    )
    flags += sets(
        nexa__batch__tokens_warmup="{start: 64, steps: 4}", nexa__batch__seq_len_warmup="{start: 16, steps: 4}"
    )
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_DIR": str(tmp_path),
        "WANDB_ERROR_REPORTING": "false",
        "CXX": "no-such-compiler",
    }
    flags += sets(nexa__optimizer__name="adam", nexa__checkpoint__every=3)
    nexa("pretrain", *job, tmp_path / "run", "--steps", 5, *flags, env=offline)
    shutil.rmtree(step_directory(tmp_path / "run", 5))  # so that two steps are taken again
    done = nexa("pretrain", *job, tmp_path / "run", "--steps", 5, *flags, env=offline)
    assert "off: no-such-compiler is not installed" in done.stdout and "blocked matmuls" in done.stdout
    rows, board = log(tmp_path / "run"), EventAccumulator(str(tmp_path / "run/tensorboard/nexa")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx([row["loss"] for row in rows])
    assert rows[0]["tokens"] <= 64 < 400 < rows[-1]["tokens"]
    first, second = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert first.name == second.name and all(b"train/loss" in file.read_bytes() for file in (first, second))
    assert json.loads((tmp_path / "run/profile/step-00000002-rank-0.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "nexa.batch.seqlen=3"], "Did you mean seq_len?"),
        (["--ranks", 3, *layout(1, 2)], "must divide the number of ranks"),
        (["--data", "nowhere.jsonl"], "mixes prepared corpora"),
        (sets(nexa__data__mixture__fysics=2), "Did you mean physics?"),
    ],
)
def test_bad_input_exits_2(job, tmp_path, flags, message):
    assert message in nexa("pretrain", *job, tmp_path, *flags, status=2).stderr


def test_help_needs_no_heavy_import_and_shows_examples():
    from nexa_ds.cli import COMMANDS

    imported = run(sys.executable, "-X", "importtime", "-m", "nexa_ds", "--help").stderr
    assert not {line.split()[-1] for line in imported.splitlines()} & {"torch", "numpy", "pydantic", "transformers"}
    for command in (*COMMANDS, "task", "task make", "task score"):
        assert "Example: nexa" in nexa(*command.split(), "--help").stdout
