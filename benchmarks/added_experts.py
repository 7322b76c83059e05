"""Experts that are trained apart and merged, against LoRA and full training on all domains together.

--data is a folder with a JSON Lines file for each domain, and --other a file of text of no domain. All models read the
same tokens, and are scored on the same chunks of other documents. A rival's rate is the best of those tried on the
first seed. With --keep, the same command goes on from what is done, also beside another that does other --only parts.
"""

import json
import random
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from itertools import zip_longest
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from common import parser
from rivals import DEVICE, DTYPE, chunks_in_order, load, lora, mean_loss, optimizer_of, take_step

from nexa_ds import Trainer, merge, prepare
from nexa_ds.corpus.chunks import Chunk
from nexa_ds.corpus.store import Corpus
from nexa_ds.hf.stored import load_stock_model, open_model
from nexa_ds.ingest.columns import read_columns
from nexa_ds.model.spec import model_sizes
from nexa_ds.optim.schedule import bridged_rate
from nexa_ds.run.recipe import InitSource, new_config

_TOKENS, _SEQ_LEN = 512, 256
_CHARACTERS = 600_000  # of each domain, for training and again for scoring
_SCORED, _SCORED_OTHER = 5000, 10_000  # tokens
_RATES = {"LoRA": (5e-4, 1e-3, 2e-3), "Full training": (5e-5, 1e-4, 2e-4)}
Losses = dict[str, float]


class Experiment:
    def __init__(self, folder: Path, parent: str, files: dict[str, Path], other: Path, steps: int) -> None:
        self.folder, self.parent, self.steps = folder, parent, steps
        self.corpora = {name: self._corpus(name, file, slice(0, None, 2)) for name, file in files.items()}
        held = {name: self._corpus(f"{name}-held", file, slice(1, None, 2)) for name, file in files.items()}
        self.scored = {name: _first(corpus, 0, _SCORED) for name, corpus in held.items()}
        self.scored["other"] = _first(self._corpus("other", other, slice(None)), 0, _SCORED_OTHER)
        self.settings = [f"nexa.steps={steps}", f"nexa.batch.tokens={_TOKENS}", f"nexa.batch.seq_len={_SEQ_LEN}"]
        self.settings += ["nexa.eval.every=0", "nexa.eval.tokens_per_domain=256", "nexa.checkpoint.keep=1"]

    def _corpus(self, name: str, file: Path, which: slice) -> Path:
        """The beginnings of many documents, in place of a few whole ones."""
        if not (out := self.folder / "corpora" / name).exists():
            texts = [text for _, (text,) in read_columns(file, print, ("text",))]
            random.Random(0).shuffle(texts)
            texts = texts[which][:200]
            records = (json.dumps({"text": text[: _CHARACTERS // len(texts)]}) + "\n" for text in texts)
            (sample := self.folder / f"{name}.jsonl").write_text("".join(records))
            prepare(sample, out, tokenizer=self.parent, domain=name, workers=1)
        return out

    def remembered(self, name: str, model: Callable[[], Any], domains: Sequence[str]) -> Losses:
        if not (file := self.folder / f"{name}.json").exists():
            loaded = model()
            file.write_text(json.dumps({domain: mean_loss(loaded, self.scored[domain]) for domain in domains}))
        return json.loads(file.read_text())

    def run(self, domain: str, seed: int) -> Path:
        out = self.folder / f"{domain}-{self.steps}-{seed}"
        settings = [*self.settings, f"nexa.seed={seed}"]
        Trainer(data=self.corpora[domain], out=out, init_from=self.parent, overrides=settings).train()
        return out

    def always_on(self, domain: str, seed: int) -> Any:
        model = load_stock_model(open_model(self.run(domain, seed)), DTYPE).to(DEVICE)
        model.model.layers[-1].mlp.added.assignment.rows = [slice(None)]
        return model

    def merged(self, seed: int) -> Any:
        return load(merge([self.run(domain, seed) for domain in self.corpora], self.folder / "merged", overwrite=True))

    def rival(self, kind: str, rate: float, seed: int) -> Any:
        """It takes the steps of all the runs, with the domains mixed, on the schedule of Nexa's recipe."""
        settings = [*self.settings, f"nexa.steps={self.steps * len(self.corpora)}", f"nexa.optimizer.lr={rate}"]
        nexa = new_config(None, settings, InitSource.at(Path(self.parent))).nexa
        torch.manual_seed(seed)
        every_layer = nexa.model.with_added(first_layer=0)  # LoRA is in all, so it has a little more than the experts
        trained = model_sizes(every_layer, nexa.model.vocab_size or 0).trained * len(self.corpora)
        model = lora(self.parent, trained) if kind == "LoRA" else load(self.parent, torch.float32)
        own = [_first(corpus, seed, self._tokens_read(name, seed)) for name, corpus in self.corpora.items()]
        chunks, optimizer = [one for row in zip_longest(*own) for one in row if one], optimizer_of(model, rate)
        for step in range(nexa.steps):
            optimizer.param_groups[0]["lr"] = bridged_rate(nexa, step + 1, None)
            take_step(
                model, optimizer, chunks[step * len(chunks) // nexa.steps : (step + 1) * len(chunks) // nexa.steps], 8
            )
        return model

    def _tokens_read(self, domain: str, seed: int) -> int:
        """A step takes chunks until the next would not fit."""
        total = in_step = steps = 0
        for chunk in chunks_in_order(Corpus([self.corpora[domain]]), _SEQ_LEN, seed):
            if in_step + len(chunk.tokens) > _TOKENS:
                in_step, steps = 0, steps + 1
            if steps == self.steps:
                break
            in_step, total = in_step + len(chunk.tokens), total + len(chunk.tokens)
        return total


def _first(corpus: Path, seed: int, tokens: int) -> list[Chunk]:
    text, chunks = chunks_in_order(Corpus([corpus]), _SEQ_LEN, seed), []
    while tokens > 0:
        chunks.append(next(text))
        tokens -= len(chunks[-1].tokens)
    return chunks


def _results(
    trial: Experiment, seeds: Sequence[int], parts: Sequence[str], rates: Sequence[float]
) -> dict[str, Losses]:
    domains, tag = list(trial.corpora), f"{len(trial.corpora)}x{trial.steps}"
    scored = partial(trial.remembered, domains=[*domains, "other"])
    rows = {"The parent": scored(f"parent-{tag}", partial(load, trial.parent))}
    for seed in seeds if "experts" in parts else ():
        rows[f"Each expert alone and always on, seed {seed}"] = {
            name: trial.remembered(f"on-{name}-{tag}-{seed}", partial(trial.always_on, name, seed), [name])[name]
            for name in domains
        }
        rows[f"Merged, seed {seed}"] = scored(f"merged-{tag}-{seed}", partial(trial.merged, seed))
    for kind in (kind for kind in _RATES if kind.split()[0].lower() in parts):
        tried: dict[float, float] = {}
        for seed in seeds:
            for rate in [min(tried, key=tried.__getitem__)] if tried else rates or _RATES[kind]:
                losses = scored(f"{kind}-{tag}-{rate}-{seed}", partial(trial.rival, kind, rate, seed))
                rows[f"{kind} at {rate:g}, seed {seed}"] = losses
                tried.setdefault(rate, mean(losses[name] for name in domains))
    return rows


if __name__ == "__main__":
    flags = parser(__doc__, "experts", "lora", "full")
    flags.add_argument("--other", type=Path, required=True)
    flags.add_argument("--domains", nargs="+", help="default: all")
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--steps", type=int, default=48, help=f"of {_TOKENS} tokens, for each domain")
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    flags.add_argument("--rates", type=float, nargs="+", help="to try for a rival (default: three)")
    flags.add_argument("--keep", type=Path, help="a folder for the runs and their results")
    options = flags.parse_args()
    files = {file.name.partition(".")[0]: file for file in sorted(Path(options.data).glob("*.jsonl*"))}
    files = {name: files[name] for name in options.domains or files}
    with TemporaryDirectory(prefix="nexa-benchmark-") as scratch, redirect_stdout(sys.stderr):
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        results = _results(
            Experiment(folder, options.model, files, options.other, options.steps),
            options.seeds,
            options.only,
            options.rates,
        )
    parent = results["The parent"]
    print("| Model |", " | ".join(files), "| Mean gain | Other text |")
    for name, losses in results.items():
        gain, rise = (
            mean(parent[one] - losses[one] for one in files),
            losses.get("other", torch.nan) / parent["other"] - 1,
        )
        print(f"| {name} |", " | ".join(f"{losses[one]:.3f}" for one in files), f"| {gain:.4f} | {rise:+.2%} |")
