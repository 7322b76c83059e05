"""`nexa eval`: a stored model's loss, bits per byte, expert use and benchmark scores, in one process."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.trained_text import records_of
from nexa_ds.corpus.chunks import Chunk
from nexa_ds.errors import InputError, did_you_mean
from nexa_ds.inference.eval_text import SPLITS, EvalText, own_corpus
from nexa_ds.inference.loading import check_dtype
from nexa_ds.inference.models import EvaluatedModel, evaluated_model
from nexa_ds.inference.multiple_choice import Benchmark
from nexa_ds.inference.passages import Passages
from nexa_ds.inference.scores import Scores
from nexa_ds.ingest.choices import USUAL_FIELDS, QuestionFields
from nexa_ds.ingest.questions import check_unseen, read_benchmarks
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
    fields: QuestionFields = USUAL_FIELDS,
) -> Iterator[dict[str, Any]]:
    """Evaluate models one at a time, all on the same text. Without `data`, that is the first run's corpus."""
    check_dtype(dtype)
    if split not in SPLITS:
        raise InputError(f"--split is {split}. {did_you_mean(str(split), SPLITS)}")
    if fields != USUAL_FIELDS and not benchmarks:
        raise InputError("The flags that name a question's fields are for a benchmark. Pass --benchmark FILE.")
    questions, models = read_benchmarks(benchmarks, say, fields), list(map(evaluated_model, sources))
    data = data or own_corpus(models)
    if not data and not questions:
        raise InputError(f"{sources[0]} does not record its corpus. Pass --data CORPUS, or --benchmark FILE.")
    for model in models:
        check_unseen(benchmarks, records_of(model.path, model.manifest), model.name, fields)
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
            result: dict[str, Any] = {"model": model.name, "step": model.manifest and model.manifest.step}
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
    scores = Scores(model.tokenizer, domains, model.routing)
    for _, passage in groupby(model.read(chunks), lambda read: read[0]):
        for _, chunk, losses, chosen in passage:
            scores.add(chunk.domain, chunk.tokens, chunk.labels, losses, chosen)
        scores.end_document(chunk.domain)
    if not scores.sums.any():
        raise InputError(f"No token is left to score. {_REMEDY}")
    return scores.result() | scores.standard_errors()
