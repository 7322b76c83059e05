"""Debian's Chromium under Playwright, and run folders with made-up logs of any length."""

import json
import math
import os
import shutil
import threading
import time
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from nexa_ds.config import load_config
from nexa_ds.dashboard.server import make_server
from nexa_ds.storage.files import write_checked
from nexa_ds.telemetry.recorder import Report

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        flags = [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=BROWSER, args=flags, chromium_sandbox=os.geteuid() != 0)


@contextmanager
def serving(*runs, port=0):
    with make_server(list(runs), "127.0.0.1", port) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.address
        finally:
            server.shutdown()


def add(run, name, rows):
    with open(run / f"{name}.jsonl", "a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def add_event(run, kind, message, step=0):
    add(run, "events", [{"time": time.time(), "step": step, "kind": kind, "message": message}])


def add_steps(run, steps, ranks=1, spike=0):
    fixed = {"grad_norm": 1.0, "lr": 0.004, "tokens": 4096, "balance_loss": 1.01234567, "z_loss": 4.0123456789}
    fixed |= {"domain_loss": 0.71234567, "step_seconds": 0.5, "data_wait_ms": 0.0123456, "tokens_per_second": 8192.0}
    fixed |= {"mfu": 0.3123456789, "micro_tokens": 4096, "seconds_left": 60.0}
    losses = ((step, 20 if step == spike else 3 + 5 / step**0.3 + math.sin(step**2) / 9) for step in steps)
    add(run, "metrics", ({"step": step, "loss": loss, **fixed} for step, loss in losses))
    by_rank = json.dumps({"tokens": [256] * ranks} | dict.fromkeys(Report._fields[3:], [0.12345] * ranks))
    with open(run / "ranks.jsonl", "a") as file:
        file.writelines(f'{{"step": {step}, {by_rank[1:]}\n' for step in steps)


def add_record(run, tokenizer="a" * 16, corpus="b" * 16):
    described = {"names": ["papers"], "fingerprint": corpus, "tokenizer_fingerprint": tokenizer}
    described |= {"paths": [], "domains": ["subject 0"], "shares": [1.0]}
    write_checked(run / "run.json", {"config": {}, "experts": {"subject 0": [0, 1]}, "corpus": described})


def made_up(run, steps, domains=2, ranks=1, spike=0, settings=(), evaluations=10):
    run.mkdir(parents=True)
    (run / "config.json").write_text(load_config("tiny", [f"nexa.steps={steps}", *settings]).model_dump_json())
    add_event(run, "start", "model     2.3M parameters")
    add_steps(run, range(1, steps + 1), ranks, spike)
    names = [f"subject {number}" for number in range(domains)]
    counts = {name: [[9 + 50 * (one == at) for one in range(16)]] * 8 for at, name in enumerate(names)}
    for step in range(steps // evaluations, steps + 1, steps // evaluations):
        losses = {name: 3 + 5 / step**0.3 + (7 * at % 16) / 10 for at, name in enumerate(names)}
        row = {"step": step, "val_loss": sum(losses.values()) / domains, "val_loss_by_domain": losses, "val_tokens": 9}
        row["bits_per_byte"] = row["val_loss"] / 3
        row |= {"specialisation": 0.2, "busiest_expert_load": 1.1, "dead_experts": [], "expert_tokens": counts}
        add(run, "evals", [row | {"benchmarks": {"quiz": {"accuracy": 0.25 + step / steps / 4, "examples": 80}}}])
    return run
