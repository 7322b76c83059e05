"""The share of a `mini` step that goes to orthogonalising, timed inside that step."""

import time

import torch
from common import parser, workspace

from nexa_ds import Trainer
from nexa_ds.optim.muon import ShardedMatrices

TOKENS = 65_536


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _time_a_step(trainer: Trainer) -> None:
    orthogonalise, spent = ShardedMatrices.__call__, []

    def timed(matrices: ShardedMatrices, direction: torch.Tensor) -> torch.Tensor:
        started, result = _now(), orthogonalise(matrices, direction)
        spent.append(_now() - started)
        return result

    trainer.train_step()  # a short one, which compiles
    ShardedMatrices.__call__ = timed  # type: ignore[method-assign, assignment]
    started, tokens = _now(), trainer.train_step()["tokens"]
    rest = _now() - started - sum(spent)
    print(f"{tokens:,} tokens: orthogonalising adds {sum(spent):.2f} s to {rest:.2f} s, or {sum(spent) / rest:.1%}")


if __name__ == "__main__":
    with workspace(parser(__doc__).parse_args().data, 32_768) as (folder, corpus):
        settings = {"nexa.batch.tokens": TOKENS, "nexa.batch.tokens_warmup": {"start": 4096, "steps": 1}}
        settings |= {"nexa.batch.adaptive": False, "nexa.model.vocab_size": 32_768}
        with Trainer("mini", corpus, folder / "run", overrides=settings) as opened:
            _time_a_step(opened)
