from typer import Exit

from nexa_ds.cli.options import Run
from nexa_ds.errors import InputError


def command(run: Run) -> None:
    """Check every checkpoint of a run against its checksums. Exits 1 if any is damaged or has diverged.

    Example: nexa verify runs/mini
    """
    from nexa_ds.checkpoint.store import _has_diverged, candidates, find_damage

    if not (directories := candidates(run)):
        raise InputError(f"{run} holds no checkpoint. Give the --out of `nexa pretrain`.")
    damaged = 0
    for directory in reversed(directories):
        problems = find_damage(directory)
        state = "DAMAGED: " + "; ".join(problems) if problems else "DIVERGED" if _has_diverged(directory) else "ok"
        damaged += state != "ok"
        print(f"{directory.name}  {state}")
    for directory in sorted(run.glob("checkpoints/damaged-*")):
        print(f"{directory.name}  set aside earlier")
    if damaged:
        print("A resume uses the newest sound one." if damaged < len(directories) else "None is sound. Restore a copy.")
        raise Exit(1)
