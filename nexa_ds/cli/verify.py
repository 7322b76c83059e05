from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option


def command(
    run: Annotated[Path, Argument(metavar="RUN_CORPUS_OR_EXPORT", help="Its folder.", show_default=False)],
    add_checksums: Annotated[
        bool, Option("--add-checksums", help="Give a corpus that has none its checksums, in place.")
    ] = False,
) -> None:
    """Check a run, a corpus or an export against its checksums. Exits 1 on damage or divergence.

    Example: nexa verify runs/mini
    """
    from nexa_ds.terminal import quiet_libraries
    from nexa_ds.verification import verify_path

    quiet_libraries()
    if not verify_path(run.expanduser(), add_checksums):
        raise Exit(1)
