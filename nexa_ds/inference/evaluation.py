"""`nexa eval`: a stored model's loss, bits per byte, expert use and benchmark scores, in one process."""

import gc
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nexa_ds.checkpoint.lineage import _run_of
from nexa_ds.checkpoint.store import _newest_manifest, candidates
from nexa_ds.corpus.chunks import IGNORED, Chunk
from nexa_ds.corpus.kept import _saved_corpus
from nexa_ds.corpus.locate import _passing_notice, locate_corpus
from nexa_ds.corpus.prepare import Options
from nexa_ds.corpus.questions import _read_benchmarks
from nexa_ds.corpus.store import Corpus, corpus_parts
from nexa_ds.errors import InputError, did_you_mean
from nexa_ds.inference.bits import _BitsByDocument, _TextSizes
from nexa_ds.inference.judged import _check_exists, _Judged, _judged
from nexa_ds.inference.multiple_choice import _Exam
from nexa_ds.inference.passages import _passages
from nexa_ds.inference.preload import _check_dtype
from nexa_ds.model.objective import TokenSums
from nexa_ds.telemetry.terminal import say

_SPLITS = {"validation": ("validation",), "all": ("train", "validation")}
_REMEDIES = {"validation": "If the text has no validation documents, pass --split all.", "all": "Raise --seq-len."}
_UNEQUAL = 0.02


def evaluate(
    path: Path,
    data: Sequence[str],
    dtype: str = "float32",
    seq_len: int | None = None,
    tokens_per_domain: int | None = None,
) -> dict[str, Any]:
    """Evaluate a stored model on the validation split of `data`, or by default of the corpus it was trained on."""
    (result,) = _evaluations([path], data, dtype, seq_len, tokens_per_domain)
    return result


def _evaluations(
    models: Sequence[Path],
    data: Sequence[str],
    dtype: str,
    seq_len: int | None,
    tokens_per_domain: int | None,
    split: str = "validation",
    benchmarks: Sequence[str] = (),
) -> Iterator[dict[str, Any]]:
    """Evaluate models one at a time, all on the same text. Without `data`, that is the first run's corpus."""
    _check_dtype(dtype)
    if split not in _SPLITS:
        raise InputError(f"--split is {split}. {did_you_mean(str(split), _SPLITS)}")
    questions, data = _read_benchmarks(benchmarks, say), data or _own_corpus(models, split)
    sample, sizes = None, []
    for source in models:
        _check_exists(source)
    if data and split == "validation" and not corpus_parts(Path(data[0])):
        say("Only a share of these files is held out here. For text that no model has seen, pass --split all.")
    with tempfile.TemporaryDirectory() as scratch:
        for source in models:
            model = _judged(source, dtype)
            if not data and not questions:
                raise InputError(f"{source} does not record its corpus. Pass --data CORPUS, or --benchmark FILE.")
            if (length := seq_len or model.seq_len) > model.context:
                raise InputError(
                    f"--seq-len {length} exceeds the context or sliding window of {source}, {model.context}. Lower it."
                )
            exams = [_Exam(name, own, model.tokenizer, seq_len or model.context) for name, own in questions.items()]
            result: dict[str, Any] = {"model": str(source), "step": model.manifest.get("step")}
            if data:
                if not sample:  # a sample is drawn once, from the first model's tokens
                    options = Options(tokenizer=str(model.path))
                    corpus = Corpus(locate_corpus(data, Path(scratch), options, _passing_notice))
                    sample = (tokens_per_domain, length) if tokens_per_domain else None
                chunks = _passages(corpus, _SPLITS[split], model, source, length, sample)
                result |= {"split": split, "seq_len": length} | _losses(model, corpus.domains, chunks, _REMEDIES[split])
                sizes.append(result["val_bytes"])
                if abs(sizes[-1] - sizes[0]) > _UNEQUAL * sizes[0]:
                    say(
                        f"Warning: {source} is scored on {sizes[-1]:,} bytes, and {models[0]} on {sizes[0]:,}, so they "
                        "compare only roughly. The cause is a warning above, or short texts: without a start token, a "
                        "text's first token is not predicted."
                    )
            for exam in exams:
                exam.warn(say)
                likelihoods = [
                    -float(losses.sum(dtype=float)) for _, _, losses, _ in model.read(enumerate(exam.chunks))
                ]
                result.setdefault("benchmarks", {})[exam.name] = exam.grade(likelihoods)
            del model
            if source != models[-1]:
                gc.collect()  # the weights are in a cycle, and would stay beside the next model's
            yield result


def _own_corpus(models: Sequence[Path], split: str) -> list[str]:
    for source in models:
        if manifest := _newest_manifest(source):
            if len(models) > 1:
                say(f"Every model reads the corpus of {source}. --data names other text.")
            if split == "all":
                say(f"Warning: --split all includes the text that {source} was trained on.")
            return list(map(str, _saved_corpus(manifest["corpus"], _run_of(candidates(source)[0]))))
    return []


def _losses(model: _Judged, domains: Sequence[str], chunks: Iterable[tuple[int, Chunk]], remedy: str) -> dict[str, Any]:
    """Read the chunks as a stream, so that memory does not follow their number."""
    (layers, experts), sizes, bits = model.routing, _TextSizes(model.tokenizer), _BitsByDocument(domains)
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
        raise InputError(f"No token is left to score. {remedy}")
    totals = TokenSums(torch.tensor(sums[0]), torch.tensor(sums[1]), torch.zeros(0), torch.tensor(choices))
    return totals.evaluation(domains) | bits.result()
