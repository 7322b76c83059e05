"""What checksums cost, and how start-up and evaluation grow with a corpus."""

import os
import resource
import subprocess
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from common import NEXA, log, nexa, parser, sets, workspace
from shapes import wide_corpus

from nexa_ds.corpus.checksums import ChecksumPart
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.dataloader import DataLoader
from nexa_ds.dispatch.order import Position, Shuffled

SMALL = {"nexa.model.hidden_size": 32, "nexa.model.num_hidden_layers": 1, "nexa.model.moe_intermediate_size": 32}


def measured(*arguments: object) -> tuple[float, float]:
    """A command's seconds and peak megabytes, under `ulimit -n 256`."""
    started = time.perf_counter()
    limit = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))  # noqa: E731
    process = subprocess.Popen([*NEXA, *map(str, arguments)], stdout=subprocess.DEVNULL, preexec_fn=limit)
    _, status, usage = os.wait4(process.pid, 0)
    assert not status, f"nexa {arguments} failed"
    return time.perf_counter() - started, usage.ru_maxrss / 1e3


def checking(folder: Path, like: Path) -> None:
    corpus, steps = wide_corpus(folder / "long", like, parts=1, domains=4, tokens=2**25), range(1, 201)
    nexa("pretrain", "--data", corpus, "--out", folder / "tiny", "--stop-after", 20)
    step, spent, check = median(row["step_seconds"] for row in log(folder / "tiny")), [], ChecksumPart._check_sums

    def timed(*arguments: object) -> None:
        started = time.thread_time()
        check(*arguments)  # type: ignore[arg-type]
        spent.append(time.thread_time() - started)

    ChecksumPart._check_sums = timed  # type: ignore[assignment, method-assign]
    read = Shuffled(Corpus([corpus]).split("train", 256), 0)
    with closing(DataLoader(read, [0.25] * 4, lambda number: (4096, 256), [Position()] * 4, steps)) as feed:
        taken = sum(1 for _ in feed)
    each = sum(spent) / taken
    print(
        f"Checking takes {1e3 * each:.2f} ms of CPU time a step of tiny: {each / step:.2%} of its {1e3 * step:.0f} ms."
    )


def starting(folder: Path, like: Path) -> None:
    corpora = {
        parts: wide_corpus(folder / f"parts-{parts}", like, parts, domains=100, tokens=2000) for parts in (1, 64)
    }
    seconds: dict[int, list[float]] = {1: [], 64: []}
    for turn in range(3):
        for parts, corpus in corpora.items():
            run = folder / f"wide-{parts}-{turn}"
            measured(
                "pretrain",
                "--data",
                corpus,
                "--out",
                run,
                "--steps",
                10,
                *sets(SMALL),
                "--set=nexa.eval.max_tokens=20000",
            )
            start = next(event for event in log(run, "events") if event["kind"] == "start")
            seconds[parts].append(start["time"] - start["launched"] + log(run)[0]["step_seconds"])
    one, many = map(median, seconds.values())
    print(f"With 100 domains, the first step ends after {one:.1f} s for one part, and {many:.1f} s for 64.")


def evaluating(folder: Path, like: Path) -> None:
    nexa("pretrain", "--data", like, "--out", folder / "small", "--steps", 2, *sets(SMALL))
    results = []
    for tokens in (10**3, 2 * 10**6, 2 * 10**7):
        corpus = wide_corpus(folder / f"held-{tokens}", like, parts=1, domains=2, tokens=100, held_out=tokens // 2)
        results.append(measured("eval", folder / "small", "--data", corpus))
    (idle, _), (short, least), (long, most) = results
    print(
        f"Evaluating 20M tokens takes {long / short:.1f} times as long as 2M, or {(long - idle) / (short - idle):.1f} "
        f"times without start-up, in {most:.0f} MB against {least:.0f}."
    )


if __name__ == "__main__":
    options = parser(__doc__, "checking", "starting", "evaluating").parse_args()
    for name in options.only:
        with workspace(options.data, 4096 if name == "checking" else 300) as (scratch, text):
            globals()[name](scratch, text)
