from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from nexa_ds.cli.options import Run


def command(
    run: Run,
    out: Annotated[Path, Option(metavar="PATH", help="The model's folder, or the GGUF file.", show_default=False)],
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16", "q8_0", "q4_0"] | None,
        Option(case_sensitive=False, help="The last three are for gguf.  [default: float32, or float16 for gguf]"),
    ] = None,
    format: Annotated[
        Literal["hf", "gguf"] | None,
        Option(
            case_sensitive=False, help="gguf is for llama.cpp and Ollama.  [default: hf, unless PATH ends in .gguf]"
        ),
    ] = None,
    inexact_tokenizer: Annotated[
        bool, Option("--inexact-tokenizer", help="For gguf, accept the spaces that llama.cpp adds to some texts.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace another run's export, or one that you have edited.")
    ] = False,
) -> None:
    """Write a run's model as a Hugging Face model or a GGUF file.

    Example: nexa export runs/mini --out models/mini --dtype bfloat16
    """
    from nexa_ds.api import export
    from nexa_ds.terminal import quiet_libraries

    quiet_libraries()
    export(run, out, dtype=dtype, format=format, inexact_tokenizer=inexact_tokenizer, overwrite=overwrite)
