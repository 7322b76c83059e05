"""An open model before training, after dense continued pretraining, and upcycled: each on the same tokens."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import log, parser

from nexa_ds import Trainer, evaluate, prepare
from nexa_ds.corpus.store import is_corpus
from nexa_ds.hf.stored import experts_of, open_model
from nexa_ds.ingest.builtin import builtin_file

_SCORED_TOKENS = 8192  # of each domain


def _report(name: str, model: Path, corpus: Path, other: Path) -> None:
    own = evaluate(model, corpus, seq_len=1024, tokens_per_domain=_SCORED_TOKENS, dtype="auto")
    unseen = evaluate(model, other, seq_len=1024, tokens_per_domain=2 * _SCORED_TOKENS, dtype="auto")
    losses = own["val_loss_by_domain"] | {"other text": unseen["val_loss"]}
    print(f"{name:<12}" + "  ".join(f"{domain} {loss:.3f}" for domain, loss in losses.items()), flush=True)
    experts = experts_of(open_model(model))
    for domain in experts:
        counts = np.sum(own["expert_tokens"][domain], 0)
        shares = (f"{owner} {counts[owned].sum() / counts.sum():.0%}" for owner, owned in experts.items())
        print(f"{'':<12}{domain} goes to the experts of {', '.join(shares)}", flush=True)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--model", type=Path, default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--other", help="text of another kind, never trained on (default: the built-in corpus)")
    flags.add_argument("--steps", type=int, default=140)
    flags.add_argument("--experts", type=int, nargs="+", default=[4, 1])
    flags.add_argument("--keep", type=Path, help="a folder for the runs, so that the same command goes on from them")
    flags.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change the recipe")
    options = flags.parse_args()
    if not options.data:
        flags.error("give --data: the built-in corpus serves as the other text")
    with TemporaryDirectory(prefix="nexa-benchmark-") as scratch:
        folder, corpus = options.keep or Path(scratch), Path(options.data)
        with redirect_stdout(sys.stderr):
            if not is_corpus(corpus):
                corpus = prepare(corpus, folder / "corpus", tokenizer=options.model)
            other = prepare(options.other or builtin_file(), folder / "other", tokenizer=options.model, domain="other")
        _report("the parent", options.model, corpus, other)
        for count in options.experts:
            run = folder / f"experts-{count}"
            settings = [
                f"nexa.model.num_experts={count}",
                f"nexa.eval.tokens_per_domain={_SCORED_TOKENS}",
                *options.set,
            ]
            with redirect_stdout(sys.stderr):
                Trainer(data=corpus, out=run, steps=options.steps, overrides=settings, init_from=options.model).train()
            _report(f"{count} expert(s)", run, corpus, other)
            print(f"{'':<12}{sum(row['tokens'] for row in log(run)):,} tokens")
