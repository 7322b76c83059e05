"""What a fine-tune of `tiny` gains on its own text, and loses on its parent's, at the default rate and at others."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from common import log, nexa, parser, workspace

from nexa_ds import Trainer, evaluate
from nexa_ds.ingest.builtin import builtin_file


def _report(parent: Path, data: Path, out: Path, steps: int | None, rate: float | None) -> None:
    with redirect_stdout(sys.stderr):
        trainer = Trainer(None, data, out, steps, {"nexa.optimizer.lr": rate} if rate else {}, init_from=parent)
        trainer.train()
    corpus, evaluations = parent.with_name("corpus"), log(out, "evals")
    before, after = (evaluate(model, corpus, seq_len=256)["val_loss"] for model in (parent, f"{out}@last"))
    print(
        f"{data.parent.name:<10}{trainer.step:>4} steps at {trainer.config.nexa.optimizer.lr:<8g}"
        f"own text {evaluations[0]['val_loss']:.2f} to {evaluations[-1]['val_loss']:.2f}, "
        f"parent's text {before:.2f} to {after:.2f} ({after / before - 1:+.1%})",
        flush=True,
    )


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--rates", type=float, nargs="*", default=[3e-3], help="to try beside the default")
    options = flags.parse_args()
    if not options.data:
        flags.error("give --data, as raw text: the built-in corpus serves as the other text")
    with workspace(options.data, 4096) as (folder, corpus):
        with redirect_stdout(sys.stderr):
            Trainer("tiny", corpus, folder / "parent").train()
        nexa("task", "make", "reasoning", "--out", folder / "sums", "--count", 2000)
        for index, rate in enumerate([None, *options.rates]):
            for data, steps in ((folder / "sums/train.jsonl", None), (builtin_file(), 50)):
                _report(folder / "parent", data, folder / f"{data.stem}-{index}", steps, rate)
