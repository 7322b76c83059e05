"""Keep Nexa's process-wide settings inside a call from Python, so that the caller's program does not see them."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from nexa_ds.errors import from_os_error

# What Nexa has set in the environment. Like the process group that it describes, it lasts as long as the process.
_variables: dict[str, str] = {}


@contextmanager
def _library_call(remember: bool = False) -> Iterator[None]:
    """Quieten the libraries, and raise Nexa's errors. With `remember`, Nexa's environment variables apply inside."""
    environment, disabled, excepthook = dict(os.environ), logging.root.manager.disable, sys.excepthook
    if remember:
        os.environ.update(_variables)
    try:
        with warnings.catch_warnings():
            if not os.environ.get("NEXA_VERBOSE"):
                logging.disable(max(disabled, logging.WARNING))
                warnings.simplefilter("ignore")
            yield
    except OSError as error:
        raise from_os_error(error) from error
    finally:
        logging.disable(disabled)
        sys.excepthook = excepthook  # torch.distributed replaces it
        changed = {name: value for name, value in os.environ.items() if environment.get(name) != value}
        if remember:
            _variables.update(changed)
        for name in changed:
            if name in environment:
                os.environ[name] = environment[name]
            else:
                del os.environ[name]
