"""`mini` beside the tuned stock recipe, at two lengths, and on two ranks. It uses the GPU where there is one."""

import subprocess
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
from common import HERE, MINI, Contender, nexa_contender, parser, race, rate, ratio, stock_contender, workspace

from nexa_ds.config import load_config
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.order import Shuffled
from nexa_ds.model.spec import model_sizes

ON_GPU = torch.cuda.is_available()
TOKENS = 131_072 if ON_GPU else 8192


def against_stock(folder: Path, corpus: Path, seq_len: int, options: Namespace) -> None:
    revision, precision = options.against, ["bf16.enabled=false", "fp16.enabled=false"] if options.fp32 else []
    settings = MINI | {"nexa.batch.tokens": TOKENS, "nexa.batch.seq_len": seq_len, "nexa.batch.adaptive": False}
    settings |= dict(one.split("=") for one in precision)
    contenders = {"Nexa": nexa_contender("mini", corpus, folder / f"run-{seq_len}", settings, warm_up=3, rests=ON_GPU)}
    if revision:
        old = nexa_contender("mini", corpus, folder / f"old-{seq_len}", settings, warm_up=3)
        tree = _tree_of(revision, folder / f"tree-{seq_len}")
        command = [tree / "benchmarks/turns.py", *old.command[1:]]
        contenders[f"Nexa at {revision}"] = replace(old, command=command, env=old.env | {"PYTHONPATH": str(tree)})
    else:  # all three together need more than 24 GiB
        contenders["tuned stock"] = stock_contender("mini", corpus, settings, rests=ON_GPU)
    rows = race(contenders | {"matmul": Contender([HERE / "stock_recipe.py", "matmul", *precision])}, options.steps)
    flops = median(row["tokens"] for row in rows.pop("matmul"))
    sizes, chunk = model_sizes(load_config("mini").nexa.model, 32_768), _chunk_length(corpus, seq_len)
    print(f"mini, {TOKENS:,} tokens a step, length {seq_len}, chunks of {chunk}; matmul {flops / 1e9:,.0f} GFLOP/s")
    for name, own in rows.items():
        work = sizes.flops(1, seq_len if name == "tuned stock" else chunk)  # stock attends across documents
        print(
            f"  {name:<22}{rate(own):>9,.0f} tokens/s  Nexa is {ratio(rows['Nexa'], own):.2f} times that  "
            f"{work * rate(own) / flops:.0%} of matmul  peak {own[-1]['peak_bytes'] / 2**30:.2f} GiB"
        )
    if not revision:
        print("  Stock's choices, by relative speed:", *rows["tuned stock"][-1]["notes"], sep="\n    ", flush=True)


def _chunk_length(folder: Path, seq_len: int) -> int:
    """The length of a token's chunk, on average over a sample of each domain."""
    corpus = Corpus([folder])
    read = Shuffled(corpus.split("train", seq_len), 0)
    lengths = [len(one.tokens) for own in range(len(corpus.domains)) for slot in range(64) for one in read(own, slot)]
    return sum(length**2 for length in lengths) // sum(lengths)


def _tree_of(revision: str, folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", revision], cwd=HERE.parent)
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return folder


def scaling(folder: Path, corpus: Path, steps: int) -> None:
    if ON_GPU and torch.cuda.device_count() < 2:
        print("Scaling needs two GPUs.")
        return
    contenders = {
        str(ranks): nexa_contender(
            "mini",
            corpus,
            folder / f"ranks-{ranks}",
            MINI | {"nexa.batch.tokens": ranks * TOKENS, "nexa.batch.micro_tokens": 2 * TOKENS},
            ranks=ranks,
            cores=() if ON_GPU else (0, 1),
        )
        for ranks in (1, 2)
    }
    one, two = (rows[2:] for rows in race(contenders, 2 + steps).values())
    print(f"one rank {rate(one):,.0f} tokens/s, two {rate(two):,.0f}: {ratio(two, one) / 2:.0%} of twice one")


if __name__ == "__main__":
    flags = parser(__doc__, "512", "2048", "scaling")
    flags.add_argument("--steps", type=int, default=11)
    flags.add_argument("--against", metavar="REVISION", help="race this git revision of Nexa, not the stock recipe")
    flags.add_argument("--fp32", action="store_true", help="though the device has bf16")
    options = flags.parse_args()
    with workspace(options.data, 32_768) as (scratch, prepared):
        for part in options.only:
            if part == "scaling":
                scaling(scratch, prepared, options.steps)
            else:
                against_stock(scratch, prepared, int(part), options)
