"""Print, as JSON, the commands, flags, config keys and documented Python names of the `nexa_ds` on the path."""

import inspect
import json

from typer.main import get_command

import nexa_ds
from nexa_ds.cli import build_app
from nexa_ds.config.run import RunConfig, flatten


def parameters(thing):
    """Each parameter's name, kind and whether it is required. Other things have none."""
    if not (inspect.isfunction(thing) or inspect.ismethod(thing) or inspect.isclass(thing)):
        return []
    try:
        listed = [one for one in inspect.signature(thing).parameters.values() if not one.name.startswith("_")]
    except ValueError:
        return []
    return [[one.name, one.kind.name, one.default is one.empty and "VAR" not in one.kind.name] for one in listed]


def python_names():
    """What the package itself exports, and the methods of those classes."""
    found = {}
    for name in nexa_ds.__all__:
        thing = getattr(nexa_ds, name)
        found[f"nexa_ds.{name}"] = parameters(thing)
        for member in vars(thing) if inspect.isclass(thing) else ():
            if not member.startswith("_"):
                found[f"nexa_ds.{name}.{member}"] = parameters(getattr(thing, member, None))
    return found


def flags(command, words):
    found = {f"{words} {flag}": [] for one in command.params for flag in one.opts if flag.startswith("-")}
    for name, inner in getattr(command, "commands", {}).items():
        found |= {f"{words} {name}": []} | flags(inner, f"{words} {name}")
    return found


keys = {f"key {key}": [] for key in flatten(RunConfig().model_dump())}
print(json.dumps(python_names() | flags(get_command(build_app()), "nexa") | keys))
