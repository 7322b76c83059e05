"""Choose the text that models are scored on, and leave out what any of them was trained on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nexa_ds.checkpoint.manifest import run_of
from nexa_ds.checkpoint.trained_text import records_of
from nexa_ds.corpus.store import Corpus, Shard, corpus_parts
from nexa_ds.corpus.trained import find_trained
from nexa_ds.errors import InputError
from nexa_ds.inference.models import EvaluatedModel
from nexa_ds.ingest.inputs.listing import list_inputs
from nexa_ds.ingest.inputs.splits import is_called_test
from nexa_ds.ingest.locate import locate_corpus, passing_notice
from nexa_ds.ingest.prepare import Options
from nexa_ds.ingest.remote.mirror import mirrored
from nexa_ds.privacy import without_credentials
from nexa_ds.terminal import say

SPLITS = {"validation": ("validation",), "test": ("test",), "all": ("train", "validation", "test")}


class EvalText:
    """One split of a corpus or of raw files, as `shards` by domain. Raw files are prepared in `scratch`."""

    def __init__(
        self,
        models: Sequence[EvaluatedModel],
        data: Sequence[str],
        split: str,
        benchmarks: Sequence[str],
        scratch: Path,
    ) -> None:
        self.is_raw = not corpus_parts(Path(data[0]))
        self._data, self._split, self._benchmarks, self._scratch = data, split, tuple(benchmarks), scratch
        # Not the first model, so that the order of the models changes no figure.
        self.corpus = self.encoded_for(min(models, key=lambda model: model.tokenizer.fingerprint))
        self.shards = shards_by_domain(self.corpus, SPLITS["all" if self._is_only_a_test_split() else split])
        if split == "test" and not self.shards:
            raise InputError(
                f"{without_credentials(', '.join(data))} has no test split, such as a test.jsonl beside a train.jsonl. "
                "Give --data those raw files, or pass --split validation."
            )
        self.trained_documents = self._find_trained(models)
        if self.is_raw and split == "validation":
            rest = "--split test scores their test split" if self.corpus.test_shards else "--split all scores them all"
            say(f"This scores the share of these files that a run would hold out. {rest}.")

    def encoded_for(self, model: EvaluatedModel) -> Corpus:
        """A prepared corpus as it is, and raw files in the tokens and chat template of `model`."""
        fraction = Options.validation_fraction if self._split == "validation" else 0.0
        options = Options(tokenizer=str(model.path), validation_fraction=fraction, benchmarks=self._benchmarks)
        return Corpus(locate_corpus(self._data, self._scratch, options, passing_notice))

    def _is_only_a_test_split(self) -> bool:
        if not (self.is_raw and self._split == "test"):
            return False
        with mirrored(self._data) as inputs:
            return all(map(is_called_test, list_inputs(inputs).sources))

    def _find_trained(self, models: Sequence[EvaluatedModel]) -> int:
        """Returns how many trained documents are scored. That is none, unless all were asked for."""
        shards = [shard for own in self.shards.values() for shard in own]
        records = {model: records_of(model.path, model.manifest) for model in models}
        for model in models:
            if model.is_nexas and not records[model]:
                say(f"{model.name} does not record its training text, so this text may hold some.")
        owners = " or ".join(model.name for model in models if records[model])
        if not owners:
            return 0
        found = find_trained(shards, self.corpus.tokenizer, {one for own in records.values() for one in own})
        trained, total = sum(int(own.sum()) for own in found), sum(map(len, found))
        if self._split == "all" or not trained:
            return trained
        if trained == total:
            raise InputError(
                f"{owners} was trained on all of this {self._split} text, or on near-copies, so a score would mean "
                "nothing. Give --data other text, or leave it out to use what the run has held out."
            )
        say(f"Left out {trained:,} of {total:,} documents, since they share text with what {owners} was trained on.")
        for shard, own in zip(shards, found, strict=True):
            shard.skipped = frozenset(np.flatnonzero(own).tolist())
        return 0


def shards_by_domain(corpus: Corpus, splits: Sequence[str]) -> dict[str, list[Shard]]:
    """Each part of a corpus holds the whole test split, and only one copy is taken."""
    shards: dict[str, list[Shard]] = {}
    for split in splits:
        if split == "test":
            for name, own in corpus.test_shards.items():
                shards.setdefault(name, []).extend({shard.identity: shard for shard in own}.values())
        else:
            for name, own in zip(corpus.domains, corpus.shards[split], strict=True):
                shards.setdefault(name, []).extend(own)
    return shards


def own_corpus(models: Sequence[EvaluatedModel]) -> list[str]:
    """The corpus of the first run among the models, if there is one."""
    model = next((model for model in models if model.manifest), None)
    if not model or not model.manifest:
        return []
    paths = model.manifest.corpus.locate(run_of(model.path))
    if Corpus(paths).fingerprint != model.manifest.corpus.fingerprint:
        raise InputError(
            f"The corpus at {paths[0]} is no longer the one that {model.name} was trained on. Restore it, or name "
            "the text with --data: what the run was trained on is then left out."
        )
    if len(models) > 1:
        say(f"Every model reads the corpus of {model.name}. --data names other text.")
    return list(map(str, paths))
