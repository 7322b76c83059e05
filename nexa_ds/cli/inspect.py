import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nexa_ds.cli.options import Json


def command(
    corpus: Annotated[Path, Argument(metavar="CORPUS", help="The --out of `nexa prepare`.", show_default=False)],
    samples: Annotated[int, Option(min=0, metavar="N", help="Documents to show of each domain.")] = 1,
    as_json: Json = False,
) -> None:
    """Show what a corpus holds, and what became of each input file.

    Example: nexa inspect corpora/papers --samples 3
    """
    from nexa_ds.ingest.inspection import inspect_corpus, print_inspection

    report = inspect_corpus(corpus, samples)
    if as_json:
        print(json.dumps(report))
    else:
        print_inspection(report, corpus)
