"""Take projects through seeded faults, and compare with unbroken ones: `python campaign.py FOLDER FAULTS [SEED]`.

Each project prepares, trains, branches, exports and evaluates. Every command runs in real processes, forked from this
one to save the imports. A fault strikes at a file operation, or inside a step or an evaluation.
"""

import errno
import json
import os
import random
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

from nexa_ds.cluster.environment import before_importing_torch

os.environ |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
before_importing_torch()

import helpers  # noqa: E402
import pytest  # noqa: E402

import nexa_ds.run.run  # noqa: E402, F401
from nexa_ds.cli import main  # noqa: E402
from nexa_ds.engine.engine import Engine  # noqa: E402

OPTIMIZERS = {"AdamW": {"name": "adamw"}, "Azure Sky V2": {"name": "azure_sky", "base": "muon"}}
ERRORS = {"full disk": errno.ENOSPC, "I/O error": errno.EIO}
SIGNALS = {
    "kill": [signal.SIGKILL],
    "signal": [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT],
    "stop": [signal.SIGSTOP],
}
DAMAGE = ("damaged checkpoint", "damaged corpus", "damaged log")
STAGES = {"preparing": 2, "training": 8, "branching": 3, "export": 2, "evaluation": 1}  # faults to try in each
FILE_EVENTS = ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.link", "os.truncate")


def arm(kind, number, moment, report):
    """In a child: strike at the `moment`-th chance, and write where to the descriptor `report`."""
    chances, struck = iter(range(10**9)), []

    def chance(place, is_read=False, is_file=True):
        if struck or (kind in ERRORS and not is_file) or (kind == "full disk" and is_read) or next(chances) < moment:
            return
        struck.append(place)
        os.write(report, place.encode())
        if kind in ERRORS:
            raise OSError(number, os.strerror(number))
        os.kill(os.getpid(), number)

    def on_file(path, is_read):
        path = os.path.abspath(os.fsdecode(path))
        if path.startswith(os.getcwd()):
            chance("saving" if "/.step-" in path else "evaluation" if path.endswith("evals.jsonl") else "-", is_read)

    def audit(event, arguments):
        if event in FILE_EVENTS and not isinstance(arguments[0], int):
            on_file(arguments[0], event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR))

    def preceded(owner, name, before):
        call = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **options: before(*arguments) or call(*arguments, **options))

    sys.addaudithook(audit)
    preceded(os, "fsync", lambda file: on_file(os.readlink(f"/proc/self/fd/{file}"), False))
    preceded(os, "preadv", lambda file, *_: on_file(os.readlink(f"/proc/self/fd/{file}"), True))
    preceded(Engine, "accumulate", lambda *_: chance("-", is_file=False))
    preceded(Engine, "evaluate", lambda *_: chance("evaluation", is_file=False))


def launch(folder, arguments, ranks=1, fault=None):
    """Run a command to its end. Returns the statuses, the output, and where the fault struck, if it did."""
    port, (heard, report), pids = helpers.free_port(), os.pipe(), []
    with open(folder.with_suffix(".txt"), "w+") as output:
        for rank in range(ranks):
            sys.stdout.flush()
            if pid := os.fork():
                pids.append(pid)
                continue
            status = 1
            try:
                os.chdir(folder)
                os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
                if ranks > 1:
                    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
                    os.environ |= {key: str(value) for key, value in place.items()} | {"MASTER_ADDR": "127.0.0.1"}
                if fault and fault[0] % ranks == rank:
                    arm(*fault[1:], report)
                main(list(map(str, arguments)))
            except SystemExit as end:
                status = end.code
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(status)
        os.close(report)
        statuses, deadline = {}, time.monotonic() + 240
        while len(statuses) < ranks:
            time.sleep(0.01)
            for pid in set(pids) - set(statuses):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    statuses[pid] = os.waitstatus_to_exitcode(ended[1])
                    deadline = min(deadline, time.monotonic() + 2) if statuses[pid] not in (0, 2, 75) else deadline
                elif time.monotonic() > deadline:  # as a launcher ends the others
                    os.kill(pid, signal.SIGKILL)
                    assert statuses, f"{arguments} hung under {fault}"
        output.seek(0)
        with open(heard) as pipe:
            return list(statuses.values()), output.read(), pipe.read()


def harm(folder, run, kind, rng):
    """Damage a file. Returns it and what it held, or None if there is none to damage yet."""
    saved = sorted(run.glob("checkpoints/step-*"))
    files = {
        "damaged checkpoint": sorted(saved[-1].iterdir()) if len(saved) > 1 else [],
        "damaged corpus": sorted(path for path in (folder / "corpus").iterdir() if path.suffix != ".jsonl"),
        "damaged log": sorted([*run.glob("*.jsonl"), *run.glob("run.json"), *run.glob("config.json")]),
    }[kind]
    if not (files := [file for file in files if file.stat().st_size > 8]):
        return None
    file = rng.choice(files)
    content, at = file.read_bytes(), rng.randrange(file.stat().st_size - 2)
    file.unlink()  # a branch shares its first checkpoint with its parent, by hard links
    flipped = content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]
    if harmed := rng.choice([None, content[:at], content[:at] + bytes(len(content) - at), flipped, flipped]):
        file.write_bytes(harmed)
    return file, content


def commands(home, optimizer):
    settings = {f"nexa__optimizer__{key}": value for key, value in OPTIMIZERS[optimizer].items()}
    settings |= {"nexa__checkpoint__every": 2, "nexa__checkpoint__keep": 3, "nexa__eval__every": 3}
    recipe = ["--config", home / "small.yaml", "--steps", 14, *helpers.sets(**settings)]
    return {
        "preparing": [
            "prepare",
            home / "text.jsonl",
            "--out",
            "corpus",
            "--vocab-size",
            400,
            "--workers",
            1,
            "--overwrite",
        ],
        "training": ["pretrain", *recipe, "--data", "corpus", "--out", "run"],
        "branching": ["pretrain", "--branch-from", "run", "--anneal", 6, "--out", "branch"],
        "export": ["export", "branch", "--out", "model"],
        "evaluation": ["eval", "model", "--data", "corpus", "--json"],
    }


def project(home, name, optimizer, layouts, rng=None, struck=None, most=0):
    """Run every stage, under faults if given `rng`. Returns the folder and the final evaluation."""
    folder, previous = home / name, None
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for stage, command in commands(home, optimizer).items():
        trains, run = command[0] == "pretrain", folder / command[-1]
        for attempt in reversed(range(1 + STAGES[stage] * bool(rng and struck.total() < most))):
            ranks = (rng.choice(layouts) if rng else layouts[0]) if trains else 1
            kinds = ["kill", "kill", *ERRORS, *["signal", *DAMAGE] * trains, *["stop"] * (ranks > 1)]
            kind, fault, harmed = rng.choice(kinds) if attempt else "", None, None
            flags = [
                *helpers.layout(ranks),
                "--set",
                f"nexa.guard.hang_seconds={6 if kind == 'stop' else 200}",
            ] * trains
            if kind in DAMAGE and (harmed := harm(folder, run, kind, rng)):
                struck[kind, stage] += 1
            if kind and kind != "damaged corpus":
                kind = "kill" if kind in DAMAGE else kind
                moment = rng.randrange({"preparing": 130, "training": 260, "branching": 260}.get(stage, 70))
                moment = moment // 4 if kind == "full disk" or (stage == "evaluation") else moment
                rank = ranks - 1 if kind == "stop" else rng.choice([0, 0, 1])
                moment = moment // 6 + 30 * (kind == "stop") if rank % ranks else moment
                fault = rank, kind, ERRORS.get(kind) or rng.choice(SIGNALS[kind]), moment
            if kind == "stop" and not any(run.glob("checkpoints/step-*")):
                continue
            statuses, output, place = launch(folder, [*command, *flags], ranks, fault)
            assert "Traceback" not in output and (place or kind == "damaged corpus" or statuses == [0] * ranks), (
                f"{name}, {stage}, {fault}, after {harmed and harmed[0]}: {statuses}\n{output}"
            )
            if place:
                struck[kind, stage if place == "-" else place] += 1
            if trains and rng and previous not in (None, ranks):
                struck["other ranks", stage] += 1
            previous = ranks if trains else previous
            if kind == "damaged corpus":
                assert statuses == [0] * ranks or harmed[0].name in output, output
                harmed[0].write_bytes(harmed[1])
            if stage in ("preparing", "export") and run.exists():
                assert launch(folder, ["verify", run])[0] == [0], f"{name}: {fault} left half of {run}"
    return folder, json.loads(output.splitlines()[-1])


def campaign(home, faults, seed):
    (home / "small.yaml").write_text(helpers.SMALL)
    helpers.write_jsonl(home / "text.jsonl", helpers.sample_records())
    rng, struck, unbroken, projects = random.Random(seed), Counter(), {}, Counter()
    while struck.total() < faults:
        number = projects.total()
        optimizer, layouts = list(OPTIMIZERS)[number % 2], [[2], [1, 2, 3], [1], [2], [1, 2], [1], [1]][number % 7]
        if (key := (optimizer, layouts[0])) not in unbroken:
            unbroken[key] = project(home, f"unbroken-{len(unbroken)}", optimizer, layouts)
        (reference, expected), (folder, found) = (
            unbroken[key],
            project(home, "broken", optimizer, layouts, rng, struck, faults),
        )
        for run in ("run", "branch"):
            ours, theirs = (helpers.state(one / run, helpers.newest(reference / run)) for one in (folder, reference))
            if len(layouts) == 1:
                helpers.assert_identical(ours, theirs)
                continue
            histories = (helpers.manifest(one / run)["progress"]["history"] for one in (folder, reference))
            (losses, norms), (its_losses, its_norms) = ((one["losses"], one["grad_norms"]) for one in histories)
            assert losses == pytest.approx(its_losses, abs=1e-3) and norms == pytest.approx(its_norms, rel=0.01)
        assert found["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-3 * (len(layouts) > 1), rel=0)
        projects[optimizer, "bit for bit" if len(layouts) == 1 else "within the promise"] += 1
        print(f"{struck.total()} faults so far", flush=True)
    for index in (0, 1):
        print(dict(Counter(key[index] for key in struck.elements())))
    print(f"{struck.total()} faults in all; projects that ended as the unbroken one: {dict(projects)}")


if __name__ == "__main__":
    with suppress(FileExistsError):
        os.mkdir(sys.argv[1])
    campaign(Path(sys.argv[1]).resolve(), int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 0)
