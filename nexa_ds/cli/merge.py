from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option


def command(
    models: Annotated[
        list[str],
        Argument(metavar="[NAME=]MODEL...", help="Runs or exports of one parent. NAME renames a model's domain."),
    ],
    out: Annotated[Path, Option(metavar="FOLDER", help="The merged Hugging Face model.", show_default=False)],
    drop: Annotated[list[str] | None, Option(metavar="DOMAIN", help="Leave this domain out. Repeatable.")] = None,
    dtype: Annotated[Literal["float32", "bfloat16"], Option(case_sensitive=False)] = "float32",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace another export, or one that you have edited.")
    ] = False,
) -> None:
    """Merge the experts that were added to one parent, without data or training.

    Example: nexa merge optics=runs/papers genetics=from-a-colleague/model --out models/both
    """
    from nexa_ds.api import merge
    from nexa_ds.terminal import quiet_libraries

    quiet_libraries()
    merge(models, out, drop=drop, dtype=dtype, overwrite=overwrite)
