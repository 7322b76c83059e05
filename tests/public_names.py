"""Print, as JSON, all that a program may rely on in the `nexa_ds` that is on the path.

With --imports it also lists the names that modules import, since a released name may have moved.
"""

import ast
import inspect
import json
import pkgutil
import sys
from importlib import import_module

from typer.main import get_command

import nexa_ds
from nexa_ds.cli import build_app
from nexa_ds.config.run import RunConfig, flatten


def parameters(thing):
    """Each parameter's name, kind and whether it is required. Other things have none."""
    if not (inspect.isfunction(thing) or inspect.ismethod(thing) or inspect.isclass(thing)):
        return []
    try:
        listed = inspect.signature(thing).parameters.values()
    except ValueError:
        return []
    return [[one.name, one.kind.name, one.default is one.empty and "VAR" not in one.kind.name] for one in listed]


def assigned(module):
    targets = (
        node.targets if isinstance(node, ast.Assign) else [] for node in ast.parse(inspect.getsource(module)).body
    )
    return {node.id for group in targets for one in group for node in ast.walk(one) if isinstance(node, ast.Name)}


def python_names():
    found = {f"nexa_ds.{name}": parameters(getattr(nexa_ds, name)) for name in nexa_ds.__all__}
    for entry in pkgutil.walk_packages(nexa_ds.__path__, "nexa_ds."):
        if entry.name.endswith("__main__"):
            continue
        module = import_module(entry.name)
        own = set(vars(module)) if "--imports" in sys.argv else assigned(module)
        for name, thing in vars(module).items():
            if not name.startswith("_") and (name in own or getattr(thing, "__module__", "") == entry.name):
                found[f"{entry.name}.{name}"] = parameters(thing)
                for member in vars(thing) if inspect.isclass(thing) else ():
                    if not member.startswith("_"):
                        found[f"{entry.name}.{name}.{member}"] = parameters(getattr(thing, member, None))
    return found


def flags(command, words):
    found = {f"{words} {flag}": [] for one in command.params for flag in one.opts if flag.startswith("-")}
    for name, inner in getattr(command, "commands", {}).items():
        found |= {f"{words} {name}": []} | flags(inner, f"{words} {name}")
    return found


keys = {f"key {key}": [] for key in flatten(RunConfig().model_dump())}
print(json.dumps(python_names() | flags(get_command(build_app()), "nexa") | keys))
