"""The corpus of a run: what --data names, or what the run or its parent has kept."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nexa_ds.checkpoint.lineage import saved_corpus
from nexa_ds.config.nexa_section import Nexa
from nexa_ds.corpus.conversations import count_long_conversations
from nexa_ds.corpus.manifest import encoding_difference, read_corpus_manifest
from nexa_ds.corpus.store import Corpus, corpus_parts, is_corpus
from nexa_ds.errors import InputError
from nexa_ds.ingest.inputs.listing import all_files
from nexa_ds.ingest.locate import SOURCES, extended_corpus, locate_corpus, note_sources
from nexa_ds.ingest.prepare import Options
from nexa_ds.run.request import Request
from nexa_ds.storage.files import link_folder
from nexa_ds.tokenizer.tokenizer import Tokenizer

_Notify = Callable[[str], None]
_Progress = Callable[[int, int], None]
_NAMES_SHOWN = 8


def begin_with(tokenizer: Tokenizer, run: Path) -> None:
    """Save the tokenizer where raw files find it. What a start from another model has prepared is of no use."""
    tokenizer.save(run)
    for corpus in (record.parent for record in (run / "corpus").glob(f"*/{SOURCES}")):
        if encoding_difference(corpus, read_corpus_manifest(corpus), tokenizer, is_new_model=True):
            shutil.rmtree(corpus)


def first_corpus(request: Request, nexa: Nexa, notify: _Notify, progress: _Progress) -> list[Path]:
    """For a run without a checkpoint. With `init_from`, raw files are read with the tokenizer saved in the run."""
    home = request.out / "corpus"
    options = _options(nexa, request.out if request.init_from else None)
    paths = locate_corpus(request.data, home, options, notify, progress)
    if request.data and not corpus_parts(Path(request.data[0])):
        note_sources(paths[0], all_files(request.data))
    return paths


def next_corpus(
    request: Request, saved: list[dict[str, Any]], nexa: Nexa, notify: _Notify, progress: _Progress
) -> list[Path]:
    """For a run that goes on. `saved` describes the corpus that it last accepted, and then its checkpoint's."""
    run, tokenizer = request.out, saved[-1]["tokenizer_fingerprint"]
    if not request.data:
        return saved_corpus(saved[0], run)
    in_use = [run / "corpus" / Path(path).name for described in saved for path in described["paths"]]
    kept = [
        path
        for path in dict.fromkeys([*in_use, *sorted((run / "corpus").glob("*"))])
        if is_corpus(path) and path.suffix != ".partial" and _tokenizer_of(path) == tokenizer
    ]
    options = _options(nexa, run)
    return extended_corpus(request.data, kept, run / "corpus", options, notify, progress)


def _options(nexa: Nexa, tokenizer: Path | None) -> Options:
    folder = str(tokenizer.resolve()) if tokenizer else None
    return Options(vocab_size=nexa.data.vocab_size, tokenizer=folder, benchmarks=tuple(nexa.eval.benchmarks))


def surveyed(paths: list[Path], seq_len: int, tokenizer: Tokenizer | None = None) -> Corpus:
    """Open a corpus, and find out all that a start asks of its files, so that the other ranks need open none.

    `tokenizer` takes the place of the corpus's own.
    """
    corpus = Corpus(paths)
    corpus.tokenizer = tokenizer or corpus.tokenizer
    for shard in corpus.split("train", seq_len).shards:
        if shard.identity and shard.has_conversations:
            count_long_conversations(shard, seq_len)
    return corpus


def is_corpus_of(manifest: dict[str, Any], paths: list[Path]) -> bool:
    """Whether a checkpoint was trained on just this corpus, which then suits it, whichever release accepted it."""
    with suppress(InputError):
        corpus, saved = Corpus(paths), manifest["corpus"]
        return all(getattr(corpus, key) == saved[key] for key in ("fingerprint", "tokenizer_fingerprint"))
    return False


def take_parents_corpus(described: dict[str, Any], parent: Path, run: Path, is_needed: bool) -> dict[str, Any]:
    """Give a branch its own copy of what its parent prepared, and describe the corpus as the branch finds it."""
    for name in (Path(path).name for path in described["paths"]):
        if is_corpus(own := parent / "corpus" / name):
            link_folder(own, run / "corpus" / name)
    paths = list(map(Path, described["paths"]))
    with suppress(*([] if is_needed else [InputError])):
        paths = saved_corpus(described, parent)
    own_paths = [run / "corpus" / path.name if path.parent == parent / "corpus" else path for path in paths]
    return described | {"paths": [str(path.resolve()) for path in own_paths], "run": str(run.resolve())}


def data_names(data: tuple[str, ...]) -> list[str]:
    names = [Path(given).absolute().name for given in data] or ["the built-in corpus"]
    return names if len(names) <= _NAMES_SHOWN else [*names[:_NAMES_SHOWN], f"{len(names) - _NAMES_SHOWN:,} more"]


def _tokenizer_of(corpus: Path) -> str:
    with suppress(InputError, KeyError):  # damage is reported if the corpus is used
        return read_corpus_manifest(corpus)["tokenizer_fingerprint"]
    return ""
