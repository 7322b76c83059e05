"""`mini` beside the stock recipe, at its own context, and on two ranks. It uses the GPU where there is one."""

from pathlib import Path
from statistics import median

import torch
from common import HERE, MINI, Contender, nexa_contender, parser, race, rate, ratio, workspace

from nexa_ds.cluster.allocator import TUNABLES
from nexa_ds.config import load_config
from nexa_ds.model.sizes import model_sizes

ON_GPU = torch.cuda.is_available()
SAME_ALLOCATOR = {"GLIBC_TUNABLES": f"{TUNABLES}:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}"}
TOKENS, MICRO_TOKENS = (131_072, 16_384) if ON_GPU else (8192, 4096)
SHAPER_SETTLES = 13  # steps: one cold, then three at each of three sizes, and the first size again


def against_stock(folder: Path, corpus: Path, seq_len: int, steps: int) -> None:
    settings = MINI | {"nexa.batch.tokens": TOKENS, "nexa.batch.seq_len": seq_len}
    stock = [
        HERE / "stock_recipe.py",
        corpus,
        "mini",
        MICRO_TOKENS,
        *(f"{key}={value}" for key, value in settings.items()),
    ]
    contenders = {
        "Nexa": nexa_contender("mini", corpus, folder / f"run-{seq_len}", settings, warm_up=SHAPER_SETTLES),
        "stock": Contender(stock, warm_up=1),
    }
    if not ON_GPU:
        contenders["stock, same allocator"] = Contender(stock, env=SAME_ALLOCATOR, warm_up=4)
    rows = race(contenders | {"matmul": Contender(stock[:1])}, steps)
    flops, active = (
        median(row["tokens"] for row in rows.pop("matmul")),
        model_sizes(load_config("mini").nexa.model, 32_768).active,
    )
    print(f"mini, {TOKENS:,} tokens a step, length {seq_len}; matmul {flops / 1e9:,.0f} GFLOP/s")
    for name, own in rows.items():
        print(
            f"  {name:<22}{rate(own):>9,.0f} tokens/s  Nexa is {ratio(rows['Nexa'], own):.2f} times that  "
            f"{6 * active * rate(own) / flops:.0%} of matmul  peak {own[-1]['peak_bytes'] / 2**30:.2f} GiB"
        )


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
    options = flags.parse_args()
    with workspace(options.data, 32_768) as (scratch, prepared):
        for part in options.only:
            scaling(scratch, prepared, options.steps) if part == "scaling" else against_stock(
                scratch, prepared, int(part), options.steps
            )
