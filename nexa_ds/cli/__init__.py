"""The `nexa` command. Each module here is one command, and keeps its heavy imports inside it."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from nexa_ds.errors import NexaError, from_os_error

COMMANDS = ("prepare", "pretrain", "export", "generate", "eval", "verify", "dashboard", "plan", "tune", "doctor")


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Pretrain domain-specialised Mixture-of-Experts language models.\n\nExample: nexa pretrain",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in COMMANDS:
        app.command(name)(import_module(f"nexa_ds.cli.{name}").command)
    app.add_typer(import_module("nexa_ds.cli.task").app, name="task")
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # batch jobs often run in an ASCII locale
    try:
        build_app()(arguments, prog_name="nexa")
    except (NexaError, OSError) as error:
        failure = from_os_error(error) if isinstance(error, OSError) else error
        print(f"nexa: {failure}", file=sys.stderr)
        sys.exit(failure.exit_status)
