import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nexa_ds.errors import Interrupted


def command(
    inputs: Annotated[
        list[str],
        Argument(metavar="[NAME=]INPUT...", help="Papers, as for prepare, or a corpus. NAME is their domain."),
    ],
    writer: Annotated[
        str,
        Option(
            metavar="MODEL_OR_URL",
            help="A chat model by folder or Hub name, or an OpenAI-compatible server, with any key in OPENAI_API_KEY.",
            show_default=False,
        ),
    ],
    out: Annotated[Path, Option(metavar="STUDY", help="Where to write the study.", show_default=False)],
    writer_model: Annotated[str | None, Option(metavar="NAME", help="The model, if the server has several.")] = None,
    times: Annotated[int, Option(min=1, help="Write this many times as much material.")] = 1,
    text_field: Annotated[list[str] | None, Option(help="The field with the text. Repeat it to join several.")] = None,
    domain_field: Annotated[str | None, Option(help="The field with the domain.")] = None,
    encoding: Annotated[str | None, Option(help="For files that are not UTF-8, UTF-16 or Windows-1252.")] = None,
    skip_broken: Annotated[bool, Option("--skip-broken", help="Count broken records and files, and go on.")] = False,
) -> None:
    """Turn papers into material that a model learns their facts from, and an exam.

    Example: nexa study papers/ --writer HuggingFaceTB/SmolLM2-360M-Instruct --out studies/papers
    """
    from nexa_ds.api import study
    from nexa_ds.terminal import quiet_libraries

    quiet_libraries()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        study(
            inputs,
            out,
            writer=writer,
            writer_model=writer_model,
            times=times,
            text_field=text_field,
            domain_field=domain_field,
            encoding=encoding,
            skip_broken=skip_broken,
        )
    except KeyboardInterrupt:
        raise Interrupted("Interrupted. The same command goes on from here.") from None
