"""`nexa eval`: a stored model's loss, bits per byte, expert use and benchmark scores, in one process."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nexa_ds.corpus.chunks import IGNORED, Chunk
from nexa_ds.errors import InputError, did_you_mean
from nexa_ds.inference.eval_text import SPLITS, EvalText, check_benchmarks_are_unseen, own_corpus
from nexa_ds.inference.loading import check_dtype
from nexa_ds.inference.models import EvaluatedModel, evaluated_model
from nexa_ds.inference.multiple_choice import Benchmark
from nexa_ds.inference.passages import Passages
from nexa_ds.inference.scores import BitsByDocument, TextSizes
from nexa_ds.ingest.questions import read_benchmarks
from nexa_ds.model.objective import TokenSums
from nexa_ds.storage.scratch import scratch_folder
from nexa_ds.terminal import say

_REMEDY = "Pass --split all if nothing is held out, or raise --seq-len if the conversations do not fit."


def evaluate_models(
    sources: Sequence[Path],
    data: Sequence[str],
    dtype: str,
    seq_len: int | None,
    tokens_per_domain: int | None,
    split: str = "validation",
    benchmarks: Sequence[str] = (),
) -> Iterator[dict[str, Any]]:
    """Evaluate models one at a time, all on the same text. Without `data`, that is the first run's corpus."""
    check_dtype(dtype)
    if split not in SPLITS:
        raise InputError(f"--split is {split}. {did_you_mean(str(split), SPLITS)}")
    questions, models = read_benchmarks(benchmarks, say), list(map(evaluated_model, sources))
    data = data or own_corpus(models)
    if not data and not questions:
        raise InputError(f"{sources[0]} does not record its corpus. Pass --data CORPUS, or --benchmark FILE.")
    check_benchmarks_are_unseen(models, benchmarks)
    shortest, length = min(models, key=lambda model: model.context), seq_len or min(one.seq_len for one in models)
    if length > shortest.context:
        raise InputError(
            f"--seq-len {length} exceeds the context or sliding window of {shortest.name}, "
            f"{shortest.context}. Lower it."
        )
    with scratch_folder() as scratch:
        if data:
            text = EvalText(models, data, split, benchmarks, scratch)
            passages = Passages(text, models, length, tokens_per_domain)
        for index, model in enumerate(models):
            exams = [
                Benchmark(name, own, model.tokenizer, seq_len or shortest.context) for name, own in questions.items()
            ]
            model.load(dtype)
            result: dict[str, Any] = {"model": model.name, "step": model.manifest.get("step")}
            if data:
                result |= {"split": split, "seq_len": length, "trained_documents": text.trained_documents}
                result |= _losses(model, passages.domains, passages.of(index))
            for exam in exams:
                exam.warn(say)
                read = model.read(enumerate(exam.chunks))
                likelihoods = [-float(losses.sum(dtype=float)) for _, _, losses, _ in read]
                result.setdefault("benchmarks", {})[exam.name] = exam.grade(likelihoods)
            if model is not models[-1]:
                model.unload()
            yield result


def _losses(model: EvaluatedModel, domains: Sequence[str], chunks: Iterable[tuple[int, Chunk]]) -> dict[str, Any]:
    """Read the chunks as a stream, so that memory does not follow their number."""
    (layers, experts), sizes, bits = model.routing, TextSizes(model.tokenizer), BitsByDocument(domains)
    sums, choices = np.zeros((2, len(domains))), np.zeros((len(domains), layers, experts))
    for _, passage in groupby(model.read(chunks), lambda read: read[0]):
        own = np.zeros(2)
        for _, chunk, losses, chosen in passage:
            own += sizes.nats_and_bytes(chunk.tokens, chunk.labels, losses).sum(1)
            sums[:, chunk.domain] += losses.sum(dtype=float), (chunk.labels != IGNORED).sum()
            cells = (chosen + experts * np.arange(layers)[:, None, None]).ravel()
            choices[chunk.domain] += np.bincount(cells, minlength=layers * experts).reshape(layers, experts)
        bits.add(chunk.domain, *own)
    if not sums[1].any():
        raise InputError(f"No token is left to score. {_REMEDY}")
    totals = TokenSums(torch.tensor(sums[0]), torch.tensor(sums[1]), torch.zeros(0), torch.tensor(choices))
    return totals.evaluation(domains) | bits.result()
