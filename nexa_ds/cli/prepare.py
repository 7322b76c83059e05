import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nexa_ds.cli.options import AnswerField, AnswersFrom, ChoicesField, DistractorField, QuestionField
from nexa_ds.errors import Interrupted


def command(
    inputs: Annotated[
        list[str],
        Argument(metavar="[NAME=]INPUT...", help="Files, folders, archives and globs. NAME is that input's domain."),
    ],
    out: Annotated[Path, Option(metavar="CORPUS", help="Where to write the corpus.", show_default=False)],
    text_field: Annotated[list[str] | None, Option(help="The field with the text. Repeat it to join several.")] = None,
    domain_field: Annotated[str | None, Option(help="The field with the domain, such as meta.pile_set_name.")] = None,
    domain: Annotated[str | None, Option(help="One domain for all documents.")] = None,
    prompt_field: Annotated[
        list[str] | None, Option(help="The field with a prompt. Repeat it to join several.")
    ] = None,
    response_field: Annotated[str | None, Option(help="The field with the response.")] = None,
    reasoning_field: Annotated[str | None, Option(help="The field with the reasoning that precedes it.")] = None,
    tokenizer: Annotated[str | None, Option(help="A Hugging Face name, tokenizer.json, corpus, run or model.")] = None,
    vocab_size: Annotated[int | None, Option(min=257, help="Train a tokenizer of this size.  [default: 32768]")] = None,
    validation_fraction: Annotated[float, Option(min=0, max=0.5, help="The share of documents held out.")] = 0.02,
    encoding: Annotated[str | None, Option(help="For files that are not UTF-8, UTF-16 or Windows-1252.")] = None,
    skip_broken: Annotated[bool, Option("--skip-broken", help="Count broken records and files, and go on.")] = False,
    part: Annotated[str | None, Option(metavar="I/N", help="Prepare part I (from 0) of N, inside CORPUS.")] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Processes that read and tokenize.  [default: all cores]")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing corpus.")] = False,
    domain_from: Annotated[
        str | None, Option(metavar="file|folder", help="Name domains after each file, or each input's subfolders.")
    ] = None,
    drop_near_duplicates: Annotated[
        bool, Option("--drop-near-duplicates", help="Keep only the first of documents that are much alike.")
    ] = False,
    decontaminate: Annotated[
        list[str] | None, Option(metavar="FILE", help="Drop documents that hold a question of this benchmark.")
    ] = None,
    question_field: QuestionField = None,
    choices_field: ChoicesField = None,
    answer_field: AnswerField = None,
    distractor_field: DistractorField = None,
    answers_from: AnswersFrom = None,
) -> None:
    """Turn papers and data sets into a tokenized corpus.

    Example: nexa prepare physics=papers/ biology=pubmed.xml.gz --out corpora/papers --drop-near-duplicates
    """
    from nexa_ds.api import prepare
    from nexa_ds.terminal import quiet_libraries

    quiet_libraries()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        prepare(
            inputs,
            out,
            text_field=text_field,
            domain_field=domain_field,
            domain=domain,
            prompt_field=prompt_field,
            response_field=response_field,
            reasoning_field=reasoning_field,
            tokenizer=tokenizer,
            vocab_size=vocab_size,
            validation_fraction=validation_fraction,
            encoding=encoding,
            skip_broken=skip_broken,
            part=part,
            workers=workers,
            overwrite=overwrite,
            reuse=False,
            domain_from=domain_from,
            drop_near_duplicates=drop_near_duplicates,
            decontaminate=decontaminate,
            question_field=question_field,
            choices_field=choices_field,
            answer_field=answer_field,
            distractor_field=distractor_field,
            answers_from=answers_from,
        )
    except KeyboardInterrupt:
        raise Interrupted("Interrupted. The same command goes on from here.") from None
