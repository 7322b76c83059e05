from pathlib import Path
from typing import Annotated

from typer import Exit, Option


def command(
    hostfile: Annotated[Path | None, Option(help="Check every host in it, over ssh.")] = None,
    out: Annotated[Path, Option(metavar="RUN", help="The run directory that all nodes must share.")] = Path("runs"),
) -> None:
    """Check this machine or a cluster before a long job. Exits 1 if a check fails.

    Example: nexa doctor --hostfile hostfiles/cluster
    """
    from nexa_ds.doctor.checks import FAILURE, examine

    failed = False
    for status, topic, text in examine(hostfile, out):
        print(f"{status:<5} {topic:<26} {text}", flush=True)
        failed |= status == FAILURE
    raise Exit(int(failed))
