import codecs
import signal
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nexa_ds.errors import InputError, Interrupted


def command(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders and globs.", show_default=False)],
    out: Annotated[Path, Option(metavar="CORPUS", help="Where to write the corpus.", show_default=False)],
    text_field: Annotated[list[str] | None, Option(help="The field with the text. Repeat it to join several.")] = None,
    domain_field: Annotated[str | None, Option(help="The field with the domain, such as meta.pile_set_name.")] = None,
    domain: Annotated[str | None, Option(help="One domain for all documents.")] = None,
    prompt_field: Annotated[str | None, Option(help="The field with a prompt, which is not trained on.")] = None,
    response_field: Annotated[str | None, Option(help="The field with the response.")] = None,
    reasoning_field: Annotated[str | None, Option(help="The field with the reasoning that precedes it.")] = None,
    tokenizer: Annotated[str | None, Option(help="A Hugging Face name, tokenizer.json, corpus, run or model.")] = None,
    vocab_size: Annotated[int | None, Option(min=257, help="Train a tokenizer of this size.  [default: 32768]")] = None,
    validation_fraction: Annotated[float, Option(min=0, max=0.5, help="The share of documents held out.")] = 0.02,
    encoding: Annotated[str | None, Option(help="For files that are not UTF-8, UTF-16 or Windows-1252.")] = None,
    skip_broken: Annotated[bool, Option("--skip-broken", help="Count broken records and go on.")] = False,
    part: Annotated[str | None, Option(metavar="I/N", help="Prepare part I (from 0) of N, inside CORPUS.")] = None,
    workers: Annotated[int | None, Option(min=1, help="Tokenizer processes.  [default: all cores]")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing corpus.")] = False,
) -> None:
    """Turn files into a tokenized corpus.

    Example: nexa prepare papers/*.jsonl.gz --out corpora/papers --domain-field meta.subject
    """
    from nexa_ds.corpus.documents import Reading
    from nexa_ds.corpus.fields import Fields
    from nexa_ds.corpus.prepare import Options, prepare
    from nexa_ds.corpus.store import is_corpus
    from nexa_ds.telemetry.terminal import ProgressBar, quiet_libraries

    for pair, both in (
        ("--domain-field and --domain", domain_field and domain),
        ("--tokenizer and --vocab-size", tokenizer and vocab_size),
        ("--text-field and --prompt-field or --response-field", text_field and (prompt_field or response_field)),
    ):
        if both:
            raise InputError(f"{pair} exclude each other. Pass one.")
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise InputError(f"--encoding {encoding} is unknown. Use a Python name, such as latin2 or shift_jis.") from None
    index, parts = _parse_part(part)
    if part and is_corpus(out):
        raise InputError(f"{out} is a whole corpus, which would hide parts inside it. Choose another --out.")
    quiet_libraries()
    fields = Fields(tuple(text_field or ()), domain_field, domain, prompt_field, response_field, reasoning_field)
    options = Options(
        Reading(fields, encoding, skip_broken), tokenizer, vocab_size or 32_768, validation_fraction, index, parts
    )
    target = out / f"part-{index:05d}" if part else out
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with closing(ProgressBar()) as bar:

        def progress(done: int, total: int) -> None:
            bar.update(done, total, f"{done / 1e6:,.1f} of {total / 1e6:,.1f} MB")

        try:
            manifest = prepare(
                inputs, target, options, workers=workers, overwrite=overwrite, notify=bar.print, progress=progress
            )
        except KeyboardInterrupt:
            raise Interrupted("Interrupted. The same command goes on from here.") from None
    _print_closing_table(manifest)
    print(f"Wrote {target}, with a vocabulary of {manifest['vocab_size']:,}. Next: nexa pretrain --data {out}")


def _parse_part(part: str | None) -> tuple[int, int]:
    index, _, parts = (part or "0/1").partition("/")
    if not (index.isdigit() and parts.isdigit() and int(index) < int(parts)):
        raise InputError(f"--part {part}: write I/N with I from 0 to N-1, such as --part 0/8.")
    return int(index), int(parts)


def _print_closing_table(manifest: dict[str, Any]) -> None:
    from nexa_ds.telemetry.terminal import print_table

    nothing = {"documents": 0, "tokens": 0, "validation": {"documents": 0}}
    rows = []
    for name, dropped in manifest["dropped"].items():
        kept: Any = manifest["domains"].get(name, nothing)
        rows.append([name, kept["documents"], kept["tokens"], kept["validation"]["documents"], *dropped.values()])
    total = ["total", *(sum(row[column] for row in rows) for column in range(1, 7))]
    print_table(["domain", "documents", "tokens", "validation", "empty", "duplicate", "broken"], [*rows, total])
