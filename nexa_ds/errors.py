"""Failures that a user can act on. They print without a traceback."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

EXIT_INTERRUPTED = 75


class NexaError(Exception):
    """A failure whose message holds the cause and the remedy."""

    exit_status = 1


class InputError(NexaError):
    """A flag, config, file or directory that cannot be used as given."""

    exit_status = 2


class Interrupted(NexaError):
    """Stopped on request, with nothing lost."""

    exit_status = EXIT_INTERRUPTED


def from_os_error(error: OSError) -> NexaError:
    """Add a remedy to an OSError. A bad path counts as bad input."""
    bad_path = FileNotFoundError | FileExistsError | PermissionError | NotADirectoryError | IsADirectoryError
    kind = InputError if isinstance(error, bad_path) else NexaError
    return kind(f"{error}. Check the path, its permissions and the free space.")


def did_you_mean(typed: str, choices: Iterable[str]) -> str:
    """Suggest the closest choice to a mistyped one, or list them all."""
    options = sorted(choices)
    close = difflib.get_close_matches(typed, options, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(options)}."


def require(module: str, extra: str) -> ModuleType:
    """Import a module that only some users need, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{module} cannot be imported ({error}). Install it with `pip install {module}`, "
            f'or with `pip install ".[{extra}]"` in Nexa\'s checkout.'
        ) from error
