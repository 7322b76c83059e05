"""The `nexa` command. Each module here is one command, and keeps its heavy imports inside it."""

import gc
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from nexa_ds import __version__
from nexa_ds.cli.options import Command
from nexa_ds.errors import NexaError, from_os_error

COMMANDS = (
    "prepare",
    "inspect",
    "study",
    "pretrain",
    "export",
    "merge",
    "generate",
    "chat",
    "eval",
    "experts",
    "verify",
    "dashboard",
    "plan",
    "tune",
    "doctor",
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"nexa {__version__}")
        raise typer.Exit


def _global_flags(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def build_app() -> typer.Typer:
    """Collect the commands into one Typer application."""
    app = typer.Typer(
        help="Pretrain domain-specialised Mixture-of-Experts language models.\n\nExample: nexa pretrain",
        callback=_global_flags,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in COMMANDS:
        app.command(name, cls=Command)(import_module(f"nexa_ds.cli.{name}").command)
    app.add_typer(import_module("nexa_ds.cli.task").app, name="task")
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Nexa's errors end it with their message and exit status, without a traceback."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # full collections find nothing in the imports, and take seconds
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # batch jobs often run in an ASCII locale
    try:
        build_app()(arguments, prog_name="nexa")
    except (NexaError, OSError) as error:
        failure = from_os_error(error) if isinstance(error, OSError) else error
        import_module("nexa_ds.terminal").say(f"nexa: {failure}")
        sys.exit(failure.exit_status)
