"""The recipe add-experts beside LoRA with as many trained parameters: tokens a second, memory, and `nexa plan`."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from common import HERE, Contender, nexa, nexa_contender, parser, race, rate, ratio, sets, stock_environment

from nexa_ds import prepare


def beside_lora(
    parent: str | Path, corpus: Path, run: Path, sizes: tuple[int, int, int], turns: int, more: dict[str, Any]
) -> Iterator[str]:
    """Yields lines of text. `sizes` are the tokens of a step, of a chunk and of a micro-batch."""
    on_gpu, keys = torch.cuda.is_available(), ("tokens", "seq_len", "micro_tokens")
    settings = {f"nexa.batch.{key}": size for key, size in zip(keys, sizes, strict=True)}
    settings |= {"nexa.batch.adaptive": False, "nexa.steps": 1000, "nexa.eval.tokens_per_domain": 1} | more
    settings["nexa.compile"] = False  # as LoRA is not
    flags = ["--init-from", parent, *sets(settings), *([] if on_gpu else ["--cpu"])]
    plan = json.loads(nexa("plan", "--as-is", "--json", *flags))
    own = nexa_contender("add-experts", corpus, run, settings, warm_up=2, rests=on_gpu)
    own.command = [*own.command, "--init-from", parent]
    command = [HERE / "rivals.py", parent, corpus, plan["trained_parameters"], *sizes]
    rows = race({"Nexa": own, "LoRA": Contender(command, env=stock_environment(), warm_up=2, rests=on_gpu)}, turns)
    for name, own_rows in rows.items():
        yield f"{name}: {rate(own_rows):,.0f} tokens a second, in {own_rows[-1]['peak_bytes'] / 2**30:.2f} GiB"
    peak, estimate = rows["Nexa"][-1]["peak_bytes"], plan["estimates"]["peak_bytes"]
    yield f"Nexa has {ratio(rows['Nexa'], rows['LoRA']):.2f} times the speed. Both train {plan['trained_parameters']:,}"
    yield f"`nexa plan` says {estimate / 2**30:.2f} GiB ({estimate / peak - 1:+.0%})"


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--turns", type=int, default=5)
    flags.add_argument("--sizes", type=int, nargs=3, default=(2048, 512, 2048), metavar=("STEP", "CHUNK", "MICRO"))
    options = flags.parse_args()
    if not options.data:
        flags.error("give --data: long documents, so that LoRA's rows need little padding")
    with TemporaryDirectory(prefix="nexa-benchmark-") as folder:
        corpus = prepare(options.data, Path(folder, "corpus"), tokenizer=options.model, domain="papers")
        print(
            *beside_lora(options.model, corpus, Path(folder, "run"), tuple(options.sizes), options.turns, {}), sep="\n"
        )
