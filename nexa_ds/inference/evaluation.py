"""`nexa eval`: a stored model's loss, bits per byte, expert use and benchmark scores, in one process."""

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple

from nexa_ds.checkpoint.trained_text import records_of
from nexa_ds.corpus.chunks import Chunk
from nexa_ds.corpus.store import Corpus
from nexa_ds.errors import InputError, did_you_mean
from nexa_ds.hf.carrier import parent_of
from nexa_ds.hf.stored import StoredModel
from nexa_ds.inference.eval_text import SPLITS, EvalText, own_corpus
from nexa_ds.inference.free_answers import Column, ask
from nexa_ds.inference.generator import Generator
from nexa_ds.inference.loading import check_dtype
from nexa_ds.inference.models import EvaluatedModel, evaluated_model
from nexa_ds.inference.multiple_choice import Benchmark
from nexa_ds.inference.passages import Passages
from nexa_ds.inference.scores import Scores
from nexa_ds.inference.sources import Sources
from nexa_ds.ingest.choices import USUAL_FIELDS, QuestionFields
from nexa_ds.ingest.free_questions import FreeQuestion
from nexa_ds.ingest.questions import Benchmarks, check_unseen, read_benchmarks
from nexa_ds.storage.scratch import scratch_folder
from nexa_ds.terminal import say

_REMEDY = "Pass --split all if nothing is held out, or raise --seq-len if the conversations do not fit."


class Evaluation(NamedTuple):
    """A model's line of `nexa eval --json`, and its replies to the questions without choices."""

    result: dict[str, Any]
    columns: list[Column]


def evaluate_models(
    sources: Sequence[Path],
    data: Sequence[str],
    dtype: str,
    seq_len: int | None,
    tokens_per_domain: int | None,
    split: str = "validation",
    benchmarks: Sequence[str] = (),
    fields: QuestionFields = USUAL_FIELDS,
    papers: Sequence[str] = (),
    with_parent: bool = False,
) -> Iterator[Evaluation]:
    """Evaluate models one at a time, all on the same text. Without `data`, that is the first run's corpus.

    `papers` is --sources. `with_parent` has the frozen parent of a lone model answer the questions too, last of all.
    """
    check_dtype(dtype)
    if split not in SPLITS:
        raise InputError(f"--split is {split}. {did_you_mean(str(split), SPLITS)}")
    if fields != USUAL_FIELDS and not benchmarks:
        raise InputError("The flags that name a question's fields are for a benchmark. Pass --benchmark FILE.")
    questions, models = read_benchmarks(benchmarks, say, fields), list(map(evaluated_model, sources))
    if papers and not questions.free:
        raise InputError("--sources is for questions without choices. Pass a --benchmark that has some.")
    index = Sources.read(papers) if papers else None
    data = data or _default_text(models, split, questions)
    if not data and not benchmarks:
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
        for number, model in enumerate(models):
            exams = [
                Benchmark(name, own, model.tokenizer, seq_len or shortest.context)
                for name, own in questions.with_choices.items()
            ]
            if data or exams:
                model.load(dtype)
            result: dict[str, Any] = {"model": model.name, "step": model.manifest and model.manifest.step}
            if data:
                result |= {"split": split, "seq_len": length, "trained_documents": text.trained_documents}
                result |= _losses(model, passages.domains, passages.of(number))
            for exam in exams:
                exam.warn(say)
                read = model.read(enumerate(exam.chunks))
                likelihoods = [-float(losses.sum(dtype=float)) for _, _, losses, _ in read]
                result.setdefault("benchmarks", {})[exam.name] = exam.grade(likelihoods)
            if model is not models[-1] or questions.free:
                model.unload()
            yield _with_answers(result, model.source, dtype, questions.free, index)
    stored = models[0].source
    if with_parent and questions.free and len(models) == 1 and isinstance(stored, StoredModel) and stored.model.added:
        parent = replace(stored, model=parent_of(stored.model))
        yield _with_answers({"model": "its parent"}, parent, dtype, questions.free, index)


def _default_text(models: Sequence[EvaluatedModel], split: str, questions: Benchmarks) -> list[str]:
    """The first run's corpus. Questions without choices need none, and a study holds no text out."""
    if questions.free and split == "validation":
        return []
    paths = own_corpus(models)
    is_study = any(model.manifest and model.manifest.questions for model in models)
    if is_study and paths and split == "validation" and not any(Corpus(list(map(Path, paths))).split(split, 1).tokens):
        if not questions.with_choices:
            raise InputError("A study holds no text out. Pass --benchmark STUDY/exam.jsonl, or other text as --data.")
        return []
    return paths


def _with_answers(
    result: dict[str, Any],
    model: StoredModel | Path,
    dtype: str,
    benchmarks: Mapping[str, Sequence[FreeQuestion]],
    sources: Sources | None,
) -> Evaluation:
    columns: list[Column] = []
    if benchmarks:
        generator = Generator(model, dtype)
        for (name, questions), own in product(benchmarks.items(), dict.fromkeys([None, sources])):
            say(f"Asking {result['model']} {len(questions):,} questions of {name}{', with sources' if own else ''}.")
            columns.append(Column(name, result["model"], bool(own), ask(generator, questions, own)))
            result.setdefault("benchmarks", {}).setdefault(name, {}).update(columns[-1].score())
        del generator
        gc.collect()  # the weights are in a cycle, and would stay beside the next model's
    return Evaluation(result, columns)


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
