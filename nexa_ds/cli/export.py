from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from nexa_ds.cli.options import Run


def command(
    run: Run,
    out: Annotated[Path, Option(metavar="MODEL", help="Where to write the model.", show_default=False)],
    dtype: Annotated[Literal["float32", "bfloat16"], Option(help="The weights' format.")] = "float32",
) -> None:
    """Write a run's newest checkpoint as a Hugging Face model, and check it.

    Example: nexa export runs/mini --out models/mini --dtype bfloat16
    """
    from nexa_ds.api import export
    from nexa_ds.telemetry.terminal import quiet_libraries

    quiet_libraries()
    export(run, out, dtype=dtype)
