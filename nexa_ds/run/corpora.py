"""The corpus of a run: what --data names, or what the run or its parent has kept."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nexa_ds.checkpoint.manifest import CorpusRecord, read_manifest
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.corpus.manifest import encoding_difference, read_corpus_manifest
from nexa_ds.corpus.store import Corpus, corpus_parts, is_corpus
from nexa_ds.errors import InputError
from nexa_ds.hf.stored import StoredModel
from nexa_ds.ingest.inputs.listing import all_files, studies_among
from nexa_ds.ingest.inputs.studies import CHECKS, read_study_file
from nexa_ds.ingest.locate import SOURCES, check_tokenizer, extended_corpus, locate_corpus, note_sources
from nexa_ds.ingest.prepare import Options
from nexa_ds.ingest.remote.mirror import mirrored
from nexa_ds.privacy import without_credentials
from nexa_ds.run.request import Request
from nexa_ds.storage.files import link_folder
from nexa_ds.tokenizer.tokenizer import Tokenizer, load_tokenizer

_NAMES_SHOWN = 8


class Feedback(NamedTuple):
    """How slow work reports: a message for the user, and its progress, which raises if the job must stop."""

    say: Callable[[str], None]
    progress: Callable[[int, int], None]


def first_corpus(request: Request, nexa: Nexa, parent: StoredModel | None, feedback: Feedback) -> Corpus:
    """For a run without a checkpoint. It reads with its parent's tokenizer, if it has a parent."""
    run = request.out
    if parent:
        parent.tokenizer.save(run)
        for corpus in (record.parent for record in (run / "corpus").glob(f"*/{SOURCES}")):
            if encoding_difference(corpus, read_corpus_manifest(corpus), parent.tokenizer, is_new_model=True):
                shutil.rmtree(corpus)  # a start from another model has prepared it
    with mirrored(request.data) as data:
        paths = locate_corpus(data, run / "corpus", _options(nexa, run if parent else None), *feedback)
        if data and not corpus_parts(Path(data[0])):
            note_sources(paths[0], all_files(data))
    if not parent:
        return Corpus(paths)
    check_tokenizer(paths, parent.tokenizer, request.init_from, not parent.is_nexas)
    return _opened(paths, parent.tokenizer)


def next_corpus(
    request: Request, checkpoint: Path, accepted: CorpusRecord, nexa: Nexa, owner: Path, feedback: Feedback
) -> Corpus:
    """For a run that goes on from a checkpoint of the run `owner`. Without --data, it is the `accepted` corpus."""
    run, tokenizer, trained = request.out, load_tokenizer(checkpoint), read_manifest(checkpoint).corpus
    tokenizer.save(run)  # where raw files find it
    if request.data:
        in_use = [run / "corpus" / Path(path).name for path in (*accepted.paths, *trained.paths)]
        kept = [
            path
            for path in dict.fromkeys([*in_use, *sorted((run / "corpus").glob("*"))])
            if is_corpus(path) and path.suffix != ".partial" and _tokenizer_of(path) == trained.tokenizer_fingerprint
        ]
        with mirrored(request.data) as data:
            paths = extended_corpus(data, kept, run / "corpus", _options(nexa, run), *feedback)
    else:
        paths = accepted.locate(run)
    if not _is_trained_on(paths, trained):
        check_tokenizer(paths, tokenizer, owner)
    return _opened(paths, tokenizer)


def _opened(paths: list[Path], tokenizer: Tokenizer) -> Corpus:
    corpus = Corpus(paths)
    corpus.tokenizer = tokenizer  # the run saves the model's own
    return corpus


def _options(nexa: Nexa, tokenizer: Path | None) -> Options:
    folder = str(tokenizer.resolve()) if tokenizer else None
    return Options(vocab_size=nexa.data.vocab_size, tokenizer=folder, benchmarks=tuple(nexa.eval.benchmarks))


def _is_trained_on(paths: list[Path], trained: CorpusRecord) -> bool:
    """Whether a checkpoint was trained on just this corpus, which then suits it, whichever release accepted it."""
    with suppress(InputError):
        corpus = Corpus(paths)
        return (corpus.fingerprint, corpus.tokenizer_fingerprint) == (
            trained.fingerprint,
            trained.tokenizer_fingerprint,
        )
    return False


def take_parents_corpus(text: CorpusRecord, parent: Path, run: Path, is_needed: bool) -> CorpusRecord:
    """Give a branch its own copy of what its parent prepared, and describe the corpus as the branch finds it."""
    paths = list(map(Path, text.paths))
    for path in paths:
        if is_corpus(own := parent / "corpus" / path.name):
            link_folder(own, run / "corpus" / path.name)
    try:
        paths = text.locate(parent)
    except InputError:
        if is_needed:
            raise
    own_paths = [run / "corpus" / path.name if path.parent == parent / "corpus" else path for path in paths]
    return text.replace(paths=[str(path.resolve()) for path in own_paths], run=str(run.resolve()))


def held_out_questions(data: tuple[str, ...]) -> list[tuple[str, str]]:
    """Those of the studies among the data, each with its right reply."""
    rows = (row for study in studies_among(data) for row in read_study_file(study, CHECKS, ("question", "quotation")))
    return [(question, reply) for question, reply in rows]


def data_names(data: tuple[str, ...]) -> list[str]:
    names = [Path(without_credentials(given)).absolute().name for given in data] or ["the built-in corpus"]
    return names if len(names) <= _NAMES_SHOWN else [*names[:_NAMES_SHOWN], f"{len(names) - _NAMES_SHOWN:,} more"]


def _tokenizer_of(corpus: Path) -> str:
    with suppress(InputError):  # damage is reported if the corpus is used
        return read_corpus_manifest(corpus).tokenizer_fingerprint
    return ""
