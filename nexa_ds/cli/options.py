"""Flags that several commands share."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option
from typer.core import TyperCommand

Config = Annotated[
    str, Option("--config", metavar="NAME_OR_FILE", help="tiny, mini, cot, ultramax, upcycle, or a file.")
]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change any dotted config key. Repeatable.")
]
Data = Annotated[
    list[str] | None,
    Option(
        "--data",
        metavar="CORPUS_OR_FILES",
        help="Prepared corpora, or raw files, folders and globs. Default: the built-in corpus.",
    ),
]
MoreData = Annotated[list[str] | None, Argument(hidden=True, metavar="")]  # the rest of a glob that the shell expanded
Run = Annotated[
    Path, Argument(metavar="RUN", help="A run directory, also as RUN@STEP, @best or @last.", show_default=False)
]
Model = Annotated[
    Path,
    Argument(
        metavar="RUN_OR_MODEL",
        help="A run, also as RUN@STEP, @best or @last, or a model's folder or Hub name.",
        show_default=False,
    ),
]
Sources = Annotated[
    list[str] | None,
    Option(metavar="CORPUS_OR_FILES", help="Papers, a corpus or a study, to search for each question. Repeatable."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Dtype = Annotated[Literal["auto", "float32", "bfloat16", "int8"], Option(help="The weights' format in memory.")]
QuestionField = Annotated[str | None, Option(help="The field with the question.")]
ChoicesField = Annotated[list[str] | None, Option(help="The field with its choices. Repeat it if each has its own.")]
AnswerField = Annotated[str | None, Option(help="The field with the answer, or the right choice's index or letter.")]
DistractorField = Annotated[
    list[str] | None, Option(help="A field with wrong answers, to shuffle with the right one. Repeatable.")
]
AnswersFrom = Annotated[
    int | None, Option(min=0, max=1, help="The index of the first choice.  [default: what fits the whole file]")
]


class Command(TyperCommand):
    """Refuses a flag that takes one value and is given twice. Otherwise the last would win, unannounced."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for flag, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and not (flag.multiple or getattr(flag, "is_flag", True) or getattr(flag, "hidden", False)):
                ctx.fail(f"{flag.opts[0]} is given {count} times, and takes one value. Leave out all but one.")
        return super().parse_args(ctx, args)


def all_data(data: list[str] | None, more: list[str] | None) -> tuple[str, ...]:
    """Collect the paths of --data, including those that a shell glob turned into positional arguments."""
    from nexa_ds.errors import InputError

    if more and not data:
        raise InputError(f"Unexpected argument {more[0]!r}. Name a corpus with --data, and a config with --config.")
    return (*(data or ()), *(more or ()))
