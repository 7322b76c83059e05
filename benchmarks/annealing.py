"""What annealing on one domain gains there and costs elsewhere: `tiny`, and a branch of it from before the decay."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from common import parser, workspace
from experiments import _spread, _train, run_folder

from nexa_ds import Trainer
from nexa_ds.config import load_config
from nexa_ds.corpus.store import Corpus
from nexa_ds.optim.schedule import _decay_steps


def _plain_and_raised(folder: Path, corpus: Path, seed: int, domain: str, factor: float) -> list[dict[str, Any]]:
    """The run's own decay is the anneal on the unchanged mixture."""
    text, settings = Corpus([corpus]), {"seed": seed}
    weights = dict(zip(text.domains, text.split("train", 1).tokens, strict=True))
    mixture = {"nexa.data.mixture": weights | {domain: weights[domain] * factor}}
    plain, parent = _train(folder, corpus, "tiny", settings), run_folder(folder, corpus, "tiny", settings)
    steps, out = _decay_steps(load_config("tiny").nexa), f"{parent}-{domain}-{factor:g}"
    with redirect_stdout(sys.stderr):
        return [plain, Trainer(out=out, branch_from=parent, anneal=steps, overrides=mixture).train()]


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--keep", type=Path, help="a folder for the runs, so that the same command goes on from them")
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--domain", default="physics")
    flags.add_argument("--factor", type=float, default=4, help="by which the domain's weight is raised")
    options = flags.parse_args()
    with workspace(options.data, 4096) as (scratch, prepared):
        pairs = [
            _plain_and_raised(options.keep or scratch, prepared, seed, options.domain, options.factor)
            for seed in options.seeds
        ]
    for name, rows in zip(("unchanged", f"weight × {options.factor:g}"), zip(*pairs, strict=True), strict=True):
        own = _spread([row["val_loss_by_domain"][options.domain] for row in rows])
        print(f"{name:<14}{options.domain} {own}  all {_spread([row['val_loss'] for row in rows])}")
