"""`prepare`, `study`, `evaluate`, `export` and `merge`: these commands, as functions. See docs/python.md."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any

from nexa_ds.arguments import as_names, as_path, as_paths, check_number
from nexa_ds.cluster.environment import library_call
from nexa_ds.cluster.launcher import placement
from nexa_ds.errors import InputError, did_you_mean
from nexa_ds.run.registry import bring_up_to_date
from nexa_ds.storage.files import write_json
from nexa_ds.storage.locks import exclusive
from nexa_ds.terminal import ProgressBar, print_table, printable, say

_AnyPath = str | os.PathLike[str]
# For each format, the default comes first.
_DTYPES = {"hf": ("float32", "bfloat16"), "gguf": ("float16", "bfloat16", "float32", "q8_0", "q4_0")}


def prepare(
    inputs: _AnyPath | Sequence[_AnyPath],
    out: _AnyPath,
    *,
    text_field: str | Sequence[str] | None = None,
    domain_field: str | None = None,
    domain: str | None = None,
    prompt_field: str | Sequence[str] | None = None,
    response_field: str | None = None,
    reasoning_field: str | None = None,
    tokenizer: _AnyPath | None = None,
    vocab_size: int | None = None,
    validation_fraction: float = 0.02,
    encoding: str | None = None,
    skip_broken: bool = False,
    part: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    readers: Mapping[str, Callable[[Path], Iterable[str | dict[str, Any]]]] | None = None,
    reuse: bool = True,
    domain_from: str | None = None,
    drop_near_duplicates: bool = False,
    decontaminate: _AnyPath | Sequence[_AnyPath] | None = None,
    question_field: str | None = None,
    choices_field: str | Sequence[str] | None = None,
    answer_field: str | None = None,
    distractor_field: str | Sequence[str] | None = None,
    answers_from: int | None = None,
) -> Path:
    """Turn files, folders and globs into a tokenized corpus, and return its path.

    The options are the flags of `nexa prepare`. `readers` maps a file suffix to a function that yields a file's
    records. With `reuse`, a corpus that the same call made from the same files is kept, so a script can run again.
    """
    from nexa_ds.config.nexa_section import MAX_VOCABULARY
    from nexa_ds.corpus.store import is_corpus
    from nexa_ds.ingest import prepare as corpus
    from nexa_ds.ingest.choices import question_fields
    from nexa_ds.ingest.documents import Reading
    from nexa_ds.ingest.doubts import print_worst_papers
    from nexa_ds.ingest.fields import Fields
    from nexa_ds.ingest.inputs.listing import list_inputs
    from nexa_ds.ingest.remote.mirror import mirrored
    from nexa_ds.ingest.report import print_domains, print_inputs, print_withheld, read_inputs, read_withheld

    for pair, both in (
        ("--domain-field and --domain", domain_field and domain),
        ("--domain-from and --domain or --domain-field", domain_from and (domain or domain_field)),
        ("--tokenizer and --vocab-size", tokenizer and vocab_size),
        ("--text-field and --prompt-field or --response-field", text_field and (prompt_field or response_field)),
    ):
        if both:
            raise InputError(f"{pair} exclude each other. Pass one.")
    if domain and re.search("[\ud800-\udfff]", domain):
        raise InputError(f"--domain {domain} is not UTF-8. Type it again in a UTF-8 terminal.")
    if domain_from not in (None, "file", "folder"):
        raise InputError(f"--domain-from is {domain_from}. {did_you_mean(str(domain_from), ('file', 'folder'))}")
    check_number("vocab_size", vocab_size, 257, MAX_VOCABULARY)
    check_number("validation_fraction", validation_fraction, 0.0, 0.5)
    check_number("workers", workers, 1, 4096)
    _check_encoding(encoding)
    given_inputs, whole, (index, parts) = as_paths("inputs", inputs or ()), as_path("out", out), _parse_part(part)
    if part and is_corpus(whole):
        raise InputError(f"{whole} is a whole corpus, which would hide parts inside it. Choose another --out.")
    prompt = prompt_field if isinstance(prompt_field, str) else tuple(prompt_field or ()) or None
    questions = question_fields(question_field, choices_field, answer_field, distractor_field, answers_from)
    fields = Fields(as_names(text_field), domain_field, domain, prompt, response_field, reasoning_field, questions)
    given = os.fspath(tokenizer) if tokenizer else None
    reading = Reading(fields, encoding, skip_broken)
    filters = bool(drop_near_duplicates), as_paths("decontaminate", decontaminate or None)
    options = corpus.Options(
        reading, given, vocab_size or 32_768, validation_fraction, index, parts, domain_from, *filters
    )
    target = whole / f"part-{index:05d}" if part else whole

    def write() -> None:
        with closing(ProgressBar()) as bar:
            manifest = corpus.prepare(
                files,
                target,
                options,
                workers=workers,
                overwrite=overwrite,
                notify=bar.print,
                progress=lambda done, total: bar.update(done, total, f"{done / 1e6:,.1f} of {total / 1e6:,.1f} MB"),
                readers=readers,
            )
        report = read_inputs([target])
        print_inputs(report, manifest["unused_fields"], target)
        print_worst_papers(report, 5, with_places=False)
        print_domains(manifest)
        print_withheld(read_withheld([target]), target, 0)
        print(f"Wrote {target}, with a vocabulary of {manifest['vocab_size']:,}. Next: nexa pretrain --data {whole}")

    with library_call(), mirrored(given_inputs) as files:
        if not reuse:
            write()
            return whole
        job = corpus.describe_job(list_inputs(files, readers, domain_from).sources, options)
        stamps = _stamps(*(Path(given).expanduser() / name for name in ("", "tokenizer.json"))) if given else []
        if not _write_once(target, target / "tokenizer.json", [job, stamps], write, overwrite):
            doubt = " If code or files that a reader uses have changed, pass overwrite=True." if readers else ""
            say(f"Keeping {target}, which was made from the same files and settings.{doubt}")
    return whole


def study(
    inputs: _AnyPath | Sequence[_AnyPath],
    out: _AnyPath,
    *,
    writer: _AnyPath,
    writer_model: str | None = None,
    times: int = 1,
    text_field: str | Sequence[str] | None = None,
    domain_field: str | None = None,
    encoding: str | None = None,
    skip_broken: bool = False,
) -> Path:
    """Turn papers into material to train on and an exam, and return the study's path.

    The options are the flags of `nexa study`. A second call asks the writer only for what is missing.
    """
    papers, target = as_paths("inputs", inputs or ()), as_path("out", out)
    name = writer if isinstance(writer, str) and writer else str(as_path("writer", writer))
    check_number("times", times, 1, 1000)
    _check_encoding(encoding)
    with library_call():
        from nexa_ds.cluster.process import torch_defaults
        from nexa_ds.ingest.documents import Reading
        from nexa_ds.ingest.fields import Fields
        from nexa_ds.material.study import write_study

        reading = Reading(Fields(as_names(text_field), domain_field), encoding, skip_broken)
        with torch_defaults(), _in_turn(target):
            record = write_study(papers, target, name, writer_model, times, reading)
    questions = record["questions"]
    kept = {"questions to train on": questions["trained"], "questions for the exam": questions["exam"]}
    kept |= {"questions that follow the run": questions["checks"], "rewrites": record["rewrites"]}
    dropped = {f"dropped: {reason}": count for reason, count in record["dropped"].items()}
    print_table([f"By {record['writer']}", "count"], (kept | dropped).items())
    print(f"Wrote {target}. Next: nexa pretrain --init-from MODEL --data {target} --out RUN")
    return target


def evaluate(
    model: _AnyPath,
    data: _AnyPath | Sequence[_AnyPath] | None = None,
    *,
    seq_len: int | None = None,
    tokens_per_domain: int | None = None,
    dtype: str = "float32",
    split: str = "validation",
    benchmarks: _AnyPath | Sequence[_AnyPath] | None = None,
    sources: _AnyPath | Sequence[_AnyPath] | None = None,
    question_field: str | None = None,
    choices_field: str | Sequence[str] | None = None,
    answer_field: str | None = None,
    distractor_field: str | Sequence[str] | None = None,
    answers_from: int | None = None,
) -> dict[str, Any]:
    """Measure a run, an export or any causal model. Returns `nexa eval --json`'s object.

    `data` is a corpus or raw files, and by default the corpus that the run trained on. `split` is validation,
    test or all. `benchmarks` are files of questions, and `sources` papers to search for each. The other options name
    the questions' fields.
    """
    source, paths, files = as_path("model", model), as_paths("data", data), as_paths("benchmarks", benchmarks or None)
    check_number("seq_len", seq_len, 2)
    check_number("tokens_per_domain", tokens_per_domain, 1)
    with library_call():
        from nexa_ds.cluster.process import torch_defaults
        from nexa_ds.inference.evaluation import evaluate_models
        from nexa_ds.ingest.choices import question_fields

        fields = question_fields(question_field, choices_field, answer_field, distractor_field, answers_from)
        bring_up_to_date(source)
        with torch_defaults():
            name = str(dtype).removeprefix("torch.")
            papers = as_paths("sources", sources or None)
            (one,) = evaluate_models([source], paths, name, seq_len, tokens_per_domain, split, files, fields, papers)
    return one.result


def export(
    run: _AnyPath,
    out: _AnyPath,
    *,
    dtype: str | None = None,
    format: str | None = None,
    inexact_tokenizer: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write a run's model as a Hugging Face model or a GGUF file, and return its path.

    `format` is hf or gguf, and by default follows from `out`. `dtype` is float32 (hf's default) or bfloat16, and for
    gguf also float16 (its default), q8_0 or q4_0. An unedited export of the same run is replaced, and any other export
    only with `overwrite`.
    """
    source, target = as_path("run", run), as_path("out", out)
    kind = format or ("gguf" if target.suffix == ".gguf" else "hf")
    if kind not in _DTYPES:
        raise InputError(f"An export cannot have the format {kind}. {did_you_mean(kind, _DTYPES)}")
    if (name := str(dtype or _DTYPES[kind][0]).removeprefix("torch.").lower()) not in _DTYPES[kind]:
        remedy = did_you_mean(name, _DTYPES[kind]) + (" It is for --format gguf." if name in _DTYPES["gguf"] else "")
        raise InputError(f"An export cannot have the dtype {name}. {remedy}")
    with library_call():
        import torch

        from nexa_ds.checkpoint.store import candidates
        from nexa_ds.cluster.process import torch_defaults
        from nexa_ds.hf import export as checkpoint
        from nexa_ds.hf.gguf import export_gguf

        def write() -> None:
            with torch_defaults():
                if kind == "gguf":
                    export_gguf(source, target, name, inexact_tokenizer, say, overwrite)
                    print(f"Wrote {target}, in {name}. Next: llama-cli --model {target}")
                    return
                difference = checkpoint.export(source, target, getattr(torch, name), say, overwrite)
            print(f"Wrote {target}. In stock transformers its logits are within {difference:.1g} of the checkpoint's.")

        bring_up_to_date(source)
        if _has_other_ranks():
            job = [name, source.name, _stamps(*(directory / "manifest.json" for directory in candidates(source)))]
            _write_once(target, target if kind == "gguf" else target / "model.safetensors", job, write, again=True)
        else:
            write()
    return target


def merge(
    models: _AnyPath | Sequence[_AnyPath] | Mapping[str, _AnyPath],
    out: _AnyPath,
    *,
    drop: str | Sequence[str] | None = None,
    dtype: str = "float32",
    overwrite: bool = False,
) -> Path:
    """Merge the experts that were added to one parent into a Hugging Face model, and return its path.

    `models` are runs or exports. "NAME=MODEL", or a dictionary by name, renames a model's domain. `drop` leaves domains
    out. Any other export at `out` is replaced only with `overwrite`.
    """
    from nexa_ds.config.nexa_section import domain_name
    from nexa_ds.ingest.inputs.listing import split_domain_name

    named = models.items() if isinstance(models, Mapping) else map(split_domain_name, as_paths("models", models))
    sources = [(domain_name(name), as_path("models", path)) for name, path in named]
    if not sources:
        raise InputError("There is nothing to merge. Give one or more runs or exports.")
    target = as_path("out", out)
    if (name := str(dtype).removeprefix("torch.").lower()) not in _DTYPES["hf"]:
        raise InputError(f"A merge cannot have the dtype {name}. {did_you_mean(name, _DTYPES['hf'])}")
    if target.suffix == ".gguf":
        raise InputError(f"A merge is a folder. Write that first, then run `nexa export FOLDER --out {target}`.")
    with library_call():
        import torch

        from nexa_ds.cluster.process import torch_defaults
        from nexa_ds.hf.merge import merge_models

        for _, source in sources:
            bring_up_to_date(source)
        with torch_defaults():
            domains = merge_models(sources, target, as_names(drop), getattr(torch, name), say, overwrite)
    print(printable(f"Wrote {target}, with an expert for each of: {', '.join(domains)}. Next: nexa chat {target}"))
    return target


def _write_once(target: Path, result: Path, job: list[Any], write: Callable[[], None], again: bool) -> bool:
    """Call `write`, unless a note beside `target` shows that `job` wrote the file `result`. Returns whether it did.

    A script's ranks take turns under a file lock, not a collective, so it works whether one rank calls it or all.
    `again` ignores the note, except among ranks, where a second writer would replace what the first is reading.
    """
    folder, is_shared = target.resolve(), _has_other_ranks()
    note = folder.with_name(f".{folder.name}.made-from")
    with _in_turn(target):
        if (is_shared or not again) and note.exists() and json.loads(note.read_bytes()) == [job, _stamps(result)]:
            return False
        write()
        write_json(note, [job, _stamps(result)])
    return True


def _in_turn(target: Path) -> AbstractContextManager[None]:
    folder = target.resolve()
    return exclusive(folder.parent, math.inf, f".{folder.name}.turn") if _has_other_ranks() else nullcontext()


def _check_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise InputError(f"--encoding {encoding} is unknown. Use a Python name, such as latin2 or shift_jis.") from None


def _stamps(*files: Path) -> list[list[int]]:
    return [[file.stat().st_size, file.stat().st_mtime_ns] for file in files if file.is_file()]


def _has_other_ranks() -> bool:
    place = placement()
    return place is not None and place.size > 1


def _parse_part(part: str | None) -> tuple[int, int]:
    from nexa_ds.corpus.manifest import MAX_PARTS

    index, _, parts = str(part or "0/1").partition("/")
    if not (re.fullmatch(r"[0-9]{1,9}/[0-9]{1,9}", f"{index}/{parts}") and int(index) < int(parts) <= MAX_PARTS):
        raise InputError(
            f"--part {part}: write I/N with I from 0 to N-1 and N up to {MAX_PARTS:,}, such as --part 0/8."
        )
    return int(index), int(parts)
