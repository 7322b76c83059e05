from typer import Exit

from nexa_ds.cli.options import Run
from nexa_ds.errors import InputError


def command(run: Run) -> None:
    """Check every checkpoint of a run against its checksums. Exits 1 if any is damaged.

    Example: nexa verify runs/mini
    """
    from nexa_ds.checkpoint.store import candidates, find_damage

    if not (directories := candidates(run)):
        raise InputError(f"{run} holds no checkpoint. Give the --out of `nexa pretrain`.")
    damaged = 0
    for directory in reversed(directories):
        problems = find_damage(directory)
        damaged += bool(problems)
        print(f"{directory.name}  {'DAMAGED: ' + '; '.join(problems) if problems else 'ok'}")
    for directory in sorted(run.glob("checkpoints/damaged-*")):
        print(f"{directory.name}  set aside earlier")
    if damaged:
        print(
            "A resume uses the newest intact one." if damaged < len(directories) else "None is usable. Restore a copy."
        )
        raise Exit(1)
