"""Resolve `--data` to prepared corpora."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from nexa_ds.corpus.account import _read_inputs
from nexa_ds.corpus.builtin import builtin_file
from nexa_ds.corpus.formats import Source
from nexa_ds.corpus.manifest import _read_manifest
from nexa_ds.corpus.matching import _difference
from nexa_ds.corpus.prepare import Options, describe_job, prepare
from nexa_ds.corpus.sources import find_sources
from nexa_ds.corpus.store import corpus_parts, is_corpus
from nexa_ds.corpus.tokenizer import Tokenizer
from nexa_ds.errors import InputError
from nexa_ds.locks import exclusive
from nexa_ds.telemetry.terminal import _printable, say


def locate_corpus(
    data: Sequence[str],
    home: Path,
    options: Options,
    notify: Callable[[str], None],
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Path]:
    """Return the prepared corpora for `data`. Raw files, or by default the built-in corpus, are cached in `home`."""
    prepared = [bool(corpus_parts(Path(given))) for given in data]
    if data and all(prepared):
        return [Path(given) for given in data]
    if any(prepared):
        raise InputError("--data mixes prepared corpora with raw files. Run `nexa prepare` on the raw files first.")
    inputs = list(data) or [str(builtin_file())]
    sources, name = find_sources(inputs, lambda message: None), "" if data else "the built-in corpus"
    return [_prepared_in(home, inputs, sources, options, notify, progress, name)]


def _passing_notice(message: str) -> None:
    """Print a notice about a corpus that lasts only for this command, without its place."""
    say(re.sub(r"^(Preparing .*) into \S.*$| `nexa inspect .*", r"\1", message))


def _check_tokenizer(paths: Sequence[Path], tokenizer: Tokenizer, owner: object, is_new_model: bool = False) -> None:
    """Raise unless the corpora were encoded as the model `owner` reads."""
    for path in paths:
        for part in corpus_parts(path):
            if difference := _difference(part, _read_manifest(part), tokenizer, is_new_model):
                raise InputError(
                    f"The corpus {path} has another {difference} than {owner}, and a model keeps its own. Give --data "
                    f"the raw files, or prepare them again: nexa prepare FILES --out NEW --tokenizer {owner}"
                )


def _prepared_in(
    home: Path,
    inputs: Sequence[str],
    sources: Sequence[Source],
    options: Options,
    notify: Callable[[str], None],
    progress: Callable[[int, int], None],
    name: str = "",
) -> Path:
    """Prepare `sources`, which are some or all of the files of `inputs`, unless `home` has them already."""
    out = home / describe_job(sources, options)[:16]
    with exclusive(home, patience_seconds=math.inf):
        if not is_corpus(out):
            notify(f"Preparing {name or ', '.join(inputs)} into {out}")
            only = {one.path for one in sources}
            manifest = prepare(inputs, out, options, notify=notify, progress=progress, _only=only)
            if omitted := [row for row in _read_inputs([out]) if row["status"] not in ("read", "part")]:
                first = min(omitted, key=lambda row: row["status"] == "left out")
                example = _printable(f"{first['file']}: {first['reason']}")
                notify(f"Left out {len(omitted):,} file(s), such as {example}. `nexa inspect {out}` names the rest.")
            if manifest["unused_fields"] and not name:
                notify(_printable(f"Fields that are not used: {', '.join(manifest['unused_fields'])}."))
    return out
