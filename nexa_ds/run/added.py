"""How a run of added experts begins: which domains get an expert, their routers, and their first weights."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from nexa_ds.checkpoint.manifest import RunRecord
from nexa_ds.checkpoint.store import is_export
from nexa_ds.checkpoint.tensors import RangeReader
from nexa_ds.config import RunConfig
from nexa_ds.config.nexa_section import UNLABELLED, Added, Expert, Nexa, Parent
from nexa_ds.corpus.chunks import Chunk
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.order import validation_chunks
from nexa_ds.dispatch.schedule import learned_domains
from nexa_ds.errors import InputError
from nexa_ds.hf.carrier import weighing_of
from nexa_ds.hf.frozen import Assembled, NewExperts, parent_digest
from nexa_ds.hf.hub import is_hub_name
from nexa_ds.hf.stored import StoredModel, find_parent, open_model, with_origins
from nexa_ds.inference.general_text import Writer
from nexa_ds.inference.router_fit import Moments, Sample, as_studied, as_used, measure, router_rows
from nexa_ds.keys import key64
from nexa_ds.privacy import Redactor
from nexa_ds.run.corpora import Feedback

_ALL = "all"  # the domain of an expert that is always on
_DOCUMENTS, _LENGTH, _REPLY = 64, 128, 64  # of the text that a router is fitted on
_WIDTH = 768  # a parent writes that many documents for each so much of its width, which the covariance must span
_DOMAIN_TOKENS = 16_384  # in short chunks, since the number of documents counts for more than their length
_STUDY_TOKENS, _STUDY_LENGTH = 32_768, 256


def with_experts(config: RunConfig, corpus: Corpus, source: StoredModel, name: Path) -> RunConfig:
    """Fill in the parent and the experts. Those of `source` stay, and train if the corpus has their domain."""
    model, inherited = config.nexa.model, with_origins(source).added
    experts = {expert.domain: expert for expert in inherited.experts} if inherited else {}
    for domain in trained_domains(config.nexa, corpus):
        new = Expert(domain=domain, width=model.moe_intermediate_size, is_studied=bool(config.nexa.data.general_share))
        experts[domain] = experts.get(domain, new).model_copy(update={"is_trained": True})
    if inherited:
        parent = inherited.parent
    else:
        on_hub = is_hub_name(name)
        public = str(name) if on_hub else Redactor([source.path]).name(source.path.resolve().name)
        digest = parent_digest(source.model, source.weights)
        parent = Parent(name=public, revision=source.path.name if on_hub else "", digest=digest)
    ordered = [experts[domain] for domain in sorted(experts)]
    model = model.with_added(parent=parent, experts=ordered, weighing=weighing_of(model))
    return config.updated({"nexa.model": model.model_dump()})


def trained_domains(nexa: Nexa, corpus: Corpus, known: Sequence[str] = ()) -> list[str]:
    if not (nexa.model.added and nexa.model.added.routed):
        return [_ALL]
    return learned_domains(nexa, corpus.domains, corpus.split("train", 1).tokens, known)


def check_each_has_an_expert(nexa: Nexa, corpus: Corpus, run: Path, known: Sequence[str]) -> None:
    """For a run that goes on with another corpus or mixture."""
    trained = [expert.domain for expert in (nexa.model.added or Added()).experts if expert.is_trained]
    if new := [domain for domain in trained_domains(nexa, corpus, known) if domain not in trained]:
        raise InputError(
            f"{run} trains no expert for {', '.join(new)}. To add one, begin a new run with --init-from {run} and that "
            f"text as --data. To add the text to an expert that it has, give it as {trained[0]}=PATH."
        )


def is_parent(source: Path, record: RunRecord, run: Path) -> bool:
    """Whether the folder `source` is meant as the new place of a run's frozen parent.

    An export with experts of its own is not, while the run still has its parent: the user may expect those experts.
    """
    if not (added := record.config.nexa.model.added) or not is_export(source):
        return False
    stored = open_model(source)
    if stored.model.added:
        with suppress(InputError):
            find_parent(record, run, print)
            return False
    return parent_digest(stored.model, stored.weights) == added.parent.digest


def added_notices(added: Added, source: StoredModel) -> Iterator[tuple[str, str]]:
    was = [expert.domain for expert in (source.model.added or Added()).experts]
    if again := [expert.domain for expert in added.experts if expert.is_trained and expert.domain in was]:
        message = f"These experts train on, and keep their routers: {', '.join(again)}."
        yield "experts", f"{message} To leave one as it is, give the new text a domain of its own, as NAME=PATH."


def first_weights(nexa: Nexa, corpus: Corpus, source: StoredModel, parent: Any, feedback: Feedback) -> RangeReader:
    """The weights of step 0. `parent` is the frozen model, loaded."""
    added, was = nexa.model.added or Added(), [expert.domain for expert in (source.model.added or Added()).experts]
    new = [index for index, expert in enumerate(added.experts) if expert.domain not in was]
    routers = {}
    if added.routed and new:
        fit = _fit_study_routers if nexa.data.general_share else _fit_routers
        rows = fit(parent, nexa, corpus, [added.experts[index].domain for index in new], feedback)
        routers = dict(zip(new, rows, strict=True))
    fresh = NewExperts(source.weights, nexa.model, [key64(nexa.seed, one.domain) for one in added.experts], routers)
    return Assembled(
        source.weights,
        [
            (fresh, index) if index in new else (source.weights, was.index(expert.domain))
            for index, expert in enumerate(added.experts)
        ],
    )


def _fit_routers(parent: Any, nexa: Nexa, corpus: Corpus, domains: list[str], feedback: Feedback) -> torch.Tensor:
    model, tokenizer, progress = nexa.model, corpus.tokenizer, feedback.progress
    feedback.say("Fitting the router, on the corpus and on general text that the parent writes.")
    context, length = model.longest_chunk, min(_LENGTH, model.longest_chunk)
    texts = {
        name: [one.tokens.tolist() for one in own] for name, own in _sample(corpus, length, _DOMAIN_TOKENS).items()
    }
    writer = Writer(parent, tokenizer, progress, (model.added or Added()).parent.digest)
    firsts = range(0, _DOCUMENTS * max(1, round(model.hidden_size / _WIDTH)), _DOCUMENTS)
    documents = [text for first in firsts for text in writer.documents(range(first, first + _DOCUMENTS), length)]
    documents += [] if UNLABELLED in domains else texts.get(UNLABELLED, [])
    chats = [Sample(text[:context]) for text in writer.conversations(_REPLY)]
    general = measure(parent, as_used(documents, tokenizer, context, counts_template=True) + chats, True, progress)
    own = (as_used(texts[domain], tokenizer, context, counts_template=False) for domain in domains)
    return torch.stack([router_rows(general, measure(parent, samples, False, progress)) for samples in own])


def _fit_study_routers(parent: Any, nexa: Nexa, corpus: Corpus, domains: list[str], feedback: Feedback) -> torch.Tensor:
    """On the corpus alone: the run trains under its router, and what a parent writes follows the device."""
    feedback.say("Fitting the router, on the corpus.")
    chunks = _sample(corpus, min(_STUDY_LENGTH, nexa.model.longest_chunk), _STUDY_TOKENS)

    def moments(domain: str) -> Moments:
        samples = as_studied(chunks[domain], corpus.tokenizer, is_general=domain == UNLABELLED)
        return measure(parent, samples, True, feedback.progress)

    general = moments(UNLABELLED)
    return torch.stack([router_rows(general, moments(domain)) for domain in domains])


def _sample(corpus: Corpus, length: int, tokens: int) -> dict[str, list[Chunk]]:
    chunks: dict[str, list[Chunk]] = {}
    for chunk in validation_chunks(corpus.split("train", length), tokens, corpus.domains):
        chunks.setdefault(corpus.domains[chunk.domain], []).append(chunk)
    return chunks
