"""What the benchmarks share. Contenders take turns a step at a time, so that a noisy machine treats all alike."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from nexa_ds.cluster.environment import TUNABLES
from nexa_ds.corpus.store import is_corpus
from nexa_ds.ingest.builtin import builtin_file
from nexa_ds.ingest.prepare import Options, prepare
from nexa_ds.telemetry.logs import read_log

HERE = Path(__file__).parent
NEXA = [sys.executable, "-m", "nexa_ds"]
ADAMW = {"nexa.optimizer.name": "adamw"}  # as the stock recipe has, and steps this short would overstate Muon's cost
MINI = {"nexa.batch.tokens": 8192, "nexa.batch.seq_len": 512, "nexa.model.vocab_size": 32_768, **ADAMW}
Rows = list[dict[str, Any]]


def parser(description: str | None, *parts: str) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--data", help="a corpus, or raw text with domains (default: the built-in corpus)")
    if parts:
        flags.add_argument("--only", nargs="+", choices=parts, default=parts)
    return flags


@contextmanager
def workspace(data: str | None, vocab_size: int) -> Iterator[tuple[Path, Path]]:
    """A scratch folder, and a corpus in it."""
    with tempfile.TemporaryDirectory(prefix="nexa-benchmark-") as folder:
        corpus = Path(data) if data and is_corpus(Path(data)) else Path(folder, "corpus")
        if not corpus.exists():
            prepare([data or str(builtin_file())], corpus, Options(vocab_size=vocab_size, validation_fraction=0.05))
        yield Path(folder), corpus


def sets(settings: dict[str, Any]) -> list[str]:
    return [f"--set={key}={value}" for key, value in settings.items()]


def nexa(*arguments: object, env: dict[str, str] | None = None) -> str:
    done = subprocess.run([*NEXA, *map(str, arguments)], capture_output=True, text=True, env=os.environ | (env or {}))
    if done.returncode:
        raise RuntimeError(f"nexa {arguments} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def log(run: Path, name: str = "metrics") -> Rows:
    return list(read_log(run, name))


@dataclass
class Contender:
    """A command that takes a step for each line it reads. `cores` pins each rank to one."""

    command: Sequence[object]
    ranks: int = 1
    env: dict[str, str] = field(default_factory=dict)
    cores: Sequence[int] = ()
    warm_up: int = 0  # steps taken before the race, and not reported
    rests: bool = False  # frees its cached GPU memory between turns, and takes an untimed step to get it back


def nexa_contender(config: str, corpus: Path, out: Path, settings: dict[str, Any], **options: Any) -> Contender:
    command = [HERE / "turns.py", "--config", config, "--data", corpus, "--out", out]
    quiet = {"nexa.checkpoint.every": 0, "nexa.checkpoint.minutes": 0, "nexa.eval.every": 0}
    return Contender([*command, *sets(quiet | settings)], env={"GLIBC_TUNABLES": TUNABLES}, **options)


def stock_environment() -> dict[str, str]:
    """For a rival: the allocator settings that Nexa gives itself."""
    return {
        "GLIBC_TUNABLES": f"{TUNABLES}:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}",
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "2048",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    }


def stock_contender(config: str, corpus: Path, settings: dict[str, Any], **options: Any) -> Contender:
    """The tuned stock recipe."""
    command = [HERE / "stock_recipe.py", corpus, config, *(f"{key}={value}" for key, value in settings.items())]
    return Contender(command, env=stock_environment(), warm_up=2, **options)


def race(contenders: dict[str, Contender], steps: int) -> dict[str, Rows]:
    """Each contender's steps: tokens, seconds, and the peak bytes of its largest rank."""
    teams = {name: _start(contender) for name, contender in contenders.items()}
    rows: dict[str, Rows] = {name: [] for name in teams}
    try:
        for process in (process for team in teams.values() for process in team):
            _answer(process)
        for name, team in teams.items():
            for _ in range(contenders[name].warm_up):
                _take_turn(team)
            if contenders[name].rests:
                _take_turn(team, "rest")
        for _ in range(steps):
            for name, team in teams.items():
                lines = ("", "", "rest") if contenders[name].rests else ("",)
                rows[name].append([_take_turn(team, line) for line in lines][len(lines) // 2])
    finally:
        for process in (process for team in teams.values() for process in team):
            process.kill()
            process.wait()
    return rows


def rate(rows: Rows) -> float:
    return median(row["tokens"] / row["seconds"] for row in rows)


def ratio(ours: Rows, theirs: Rows) -> float:
    """The median, over turns, of one's tokens a second over the other's."""
    return median(rate([a]) / rate([b]) for a, b in zip(ours, theirs, strict=True))


def _start(contender: Contender) -> list["subprocess.Popen[str]"]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
            "WORLD_SIZE": str(contender.ranks),
        }
    team = []
    for rank in range(contender.ranks):
        env = (
            os.environ
            | shared
            | {"RANK": str(rank), "LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
            | contender.env
        )
        pin = ["taskset", "-c", str(contender.cores[rank])] if contender.cores else []
        command = [*pin, sys.executable, *map(str, contender.command)]
        team.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env))
    return team


def _take_turn(team: list["subprocess.Popen[str]"], line: str = "") -> dict[str, Any]:
    for process in team:
        print(line, file=process.stdin, flush=True)
    answers = [_answer(process) for process in team]
    return {key: max(answer[key] for answer in answers) for key in answers[0]}


def _answer(process: "subprocess.Popen[str]") -> dict[str, Any]:
    said: deque[str] = deque(maxlen=20)
    for line in process.stdout or ():
        if line.startswith("TURN "):
            return json.loads(line[5:])
        said.append(line)
    raise RuntimeError(f"{process.args!r} ended early, with status {process.wait()}:\n{''.join(said)}")
