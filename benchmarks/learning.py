"""How fast `tiny` learns: what each part of its recipe, the width rule, domain routing and experts are worth.

Give it text that does not repeat: the longest runs read 15M tokens.
"""

from pathlib import Path
from typing import Any

from common import nexa_contender, parser, race, ratio, workspace
from experiments import Variant, compare

from nexa_ds.config import load_config
from nexa_ds.model.roles import proxy_settings

TINY = load_config("tiny").nexa
ADAMW = {"optimizer.name": "adamw", "optimizer.lr": 0.003}  # the best of its own search
V2 = {"optimizer.name": "azure_sky"}
DENSE = {"model.num_experts": 1, "model.num_experts_per_tok": 1, "model.moe_intermediate_size": 256}


def _at_width(width: int, rate: float) -> Variant:
    """A shallow `tiny` on short steps, so that the wide one is affordable on a CPU."""
    shape: dict[str, Any] = dict(setting.removeprefix("nexa.").split("=") for setting in proxy_settings(TINY, width))
    small = {"model.num_hidden_layers": 2, "model.num_experts": 4, "batch.tokens": 2048, "steps": 120}
    return "tiny", shape | small | {"optimizer.lr": rate, "eval.tokens_per_domain": 4096}


TABLES: dict[str, dict[str, Variant]] = {
    "steps": {"tiny-v1, 750 steps": ("tiny-v1", {"steps": 750}), "tiny": ("tiny", {})},
    "shares": {
        "tiny-v1": ("tiny-v1", {}),
        "+ schedule, betas, balance": (
            "tiny",
            ADAMW | {"optimizer.rates.embedding": 1, "init.output": 1, "model.initializer_range": 0.05},
        ),
        "+ initialisation": ("tiny", ADAMW | {"optimizer.rates.embedding": 1}),
        "+ the embedding's rate": ("tiny", ADAMW),
        "+ Muon": ("tiny", {}),
        "+ exploration": ("tiny", V2),
    },
    "longer": {
        "AdamW, 1,080 steps": ("tiny", ADAMW | {"steps": 1080}),
        "V2, 900 steps": ("tiny", V2 | {"steps": 900}),
    },
    "noise": {"none": ("tiny", {})}
    | {
        f"{noise}, {temperature}": ("tiny", V2 | {"optimizer.noise": noise, "optimizer.temperature": temperature})
        for noise, temperature in {"weights": 0.3, "router": 3.0, "update": 1.0}.items()
    },
    "width": {
        f"width {width}, lr {TINY.optimizer.lr * factor:g}": _at_width(width, TINY.optimizer.lr * factor)
        for width in (128, 512)
        for factor in (0.5, 1, 2, 4)
    },
    "routing": {"domain routing": ("tiny", {}), "domain_weight 0": ("tiny", {"routing.domain_weight": 0})},
    "dense": {
        "dense": ("tiny", DENSE | {"steps": 3700}),
        "2 of 8 experts": ("tiny", {"steps": 3700}),
        "4 of 32 experts": ("tiny-fine", {"steps": 3700}),
    },
}


def _step_times(variants: dict[str, Variant], corpus: Path, scratch: Path) -> None:
    """Print each variant's time for a step over the first's, with steps taken in turns."""
    contenders = {}
    for index, (name, (config, own)) in enumerate(variants.items()):
        settings = {f"nexa.{key}": value for key, value in (own | {"compile": True, "batch.adaptive": False}).items()}
        contenders[name] = nexa_contender(config, corpus, scratch / str(index), settings, warm_up=10)
    rows = race(contenders, 40)
    for name in rows:
        print(f"{name:<36}step time {ratio(next(iter(rows.values())), rows[name]):.3f}", flush=True)


if __name__ == "__main__":
    flags = parser(__doc__, *TABLES)
    flags.add_argument("--keep", type=Path, help="a folder for the runs, so that the same command goes on from them")
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--steps", type=int, help="for every run, in place of its own")
    flags.add_argument("--vocab-size", type=int, default=4096, help="where --data is raw text")
    options = flags.parse_args()
    length = {"steps": options.steps} if options.steps else {}
    with workspace(options.data, options.vocab_size) as (folder, prepared):
        for part in options.only:
            print(f"\n{part}", flush=True)
            table = {name: (config, own | length) for name, (config, own) in TABLES[part].items()}
            compare(options.keep or folder, prepared, table, options.seeds)
            if part in ("steps", "dense"):
                _step_times(table, prepared, folder / part)
