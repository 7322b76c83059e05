"""A seeded campaign of faults must end with the unbroken run's weights. NEXA_CAMPAIGN_KILLS sets its length."""

import contextlib
import os
import random
import shutil
import signal
import sys
import time

import psutil
import pytest
from helpers import NEXA, ROOT, assert_identical, events, finish, layout, log, nexa, run, start, state, wait_until

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("NEXA_CAMPAIGN_KILLS", 4))


def harm_newest(out, kind, rng):
    folders = sorted((out / "checkpoints").glob("step-*"))
    if len(folders) < 2:
        return 0
    path = rng.choice(sorted(folders[-1].iterdir()))
    content = bytearray(path.read_bytes())
    if kind == "missing":
        path.unlink()
    elif kind == "truncated":
        path.write_bytes(content[: rng.randrange(len(content) - 2)])
    else:
        content[rng.randrange(len(content))] ^= 0x40
        path.write_bytes(content)
    return 1


def test_kills_damage_and_a_stopped_rank(job, tmp_path):
    rng, steps, out = random.Random(7), 20 * KILLS + 60, tmp_path / "run"
    flags = [
        "--steps",
        steps,
        "--ranks",
        2,
        *layout(2, 2, checkpoint__every=3, checkpoint__keep=4, guard__hang_seconds=30),
    ]
    nexa("pretrain", *job, tmp_path / "unbroken", *flags)
    command = start(*NEXA, "pretrain", *job, out, *flags, "--max-restarts", KILLS + 1)
    harmed = during_saves = 0
    try:
        for attempt in range(KILLS + 1):
            wait_until(lambda: len(events(out, "start")) > attempt or command.poll() is not None)  # noqa: B023
            assert command.poll() is None, finish([command])
            target = len(log(out)) + rng.randint(8, 12) * (attempt == 0) + rng.randint(0, 12)
            wait_until(lambda: len(log(out)) >= target)  # noqa: B023
            ranks = psutil.Process(command.pid).children()
            if attempt == KILLS:
                rng.choice(ranks).send_signal(signal.SIGSTOP)
                break
            if attempt % 2:
                while not any((out / "checkpoints").glob(".step-*.partial")) and command.poll() is None:
                    time.sleep(0.0005)
            else:
                time.sleep(rng.random() / 20)
            for rank in rng.choice([ranks[:1], ranks[1:], ranks]):
                with contextlib.suppress(psutil.NoSuchProcess):
                    rank.kill()
            wait_until(lambda: not any(rank.is_running() for rank in ranks))  # noqa: B023
            during_saves += any((out / "checkpoints").glob(".step-*.partial"))
            if attempt % 10 in (1, 2, 3):
                harmed += harm_newest(out, ("missing", "truncated", "flipped")[attempt % 10 - 1], rng)
    finally:
        statuses, outputs = finish([command])
    print(f"{KILLS} kills, {during_saves} of them during a save; {harmed} damaged files; 1 stopped rank")
    assert statuses == [0], outputs
    assert len(events(out, "restart")) == KILLS + 1 and events(out, "hang") and len(events(out, "damage")) == harmed > 0
    assert_identical(state(tmp_path / "unbroken", steps), state(out, steps))
    assert [(row["step"], row["loss"]) for row in log(out)] == [
        (row["step"], row["loss"]) for row in log(tmp_path / "unbroken")
    ]


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("unshare"), reason="mounting a small disk needs root")
def test_a_really_full_disk(reference, job, tmp_path):
    (tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=4m tmpfs disk
        "$@"; echo "first status $?"
        mount -o remount,size=64m disk
        "$@" && cp -r disk/run run
    """
    done = run(
        "unshare",
        "--mount",
        "bash",
        "-c",
        script,
        "-",
        sys.executable,
        "-m",
        "nexa_ds",
        "pretrain",
        *job,
        "disk/run",
        cwd=tmp_path,
    )
    assert "first status 1" in done.stdout and "no space left" in done.stderr and "Traceback" not in done.text
    assert events(tmp_path / "run", "resume")
    assert_identical(state(reference, 20), state(tmp_path / "run", 20))


def test_faults_of_every_kind_in_every_command(tmp_path):
    count = os.environ.get("NEXA_CAMPAIGN_FAULTS", 16)
    report = run(sys.executable, ROOT / "tests/support/campaign.py", tmp_path, count, timeout=60 * int(count)).stdout
    print(report)
    assert "('AdamW', 'bit for bit')" in report and "('Azure Sky V2', 'within the promise')" in report
