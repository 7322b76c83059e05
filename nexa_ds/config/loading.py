"""Load and validate a config from a built-in name or a file, with `--set` overrides."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from nexa_ds.config.deepspeed_sections import REFUSED
from nexa_ds.config.limits import MAX_BYTES, MAX_DEPTH, parse_json, parse_yaml
from nexa_ds.config.run import RunConfig, flatten
from nexa_ds.errors import InputError, did_you_mean

_PACKAGE = Path(__file__).parent.parent
_SHIPPED = _PACKAGE / "ds_configs" if (_PACKAGE / "ds_configs").is_dir() else _PACKAGE.parent / "ds_configs"
_NEWEST = 2  # the version of the recipes in tiny.json and the like
_PROBLEMS_SHOWN = 20
_BY_DOMAIN = ("nexa.data.mixture.", "nexa.data.repeat.", "nexa.routing.experts.")


def load_config(
    source: str, overrides: Sequence[str] = (), base: dict[str, Any] | None = None, recipe_version: int | None = None
) -> RunConfig:
    """Load a built-in config or a file, follow its `extends` chain, and apply KEY=VALUE overrides.

    `base` overrides the built-in config at the root of the chain, and is overridden by the user's files. With
    `recipe_version`, a name such as `tiny` means that version of it, as a run that began with it needs.
    """
    settings = _read(source, Path(), (), base or {}, recipe_version)
    config = parse_config(settings, overrides, source)
    check_same_version(settings, {"nexa": {"recipe_version": config.nexa.recipe_version}})
    return config


def parse_config(settings: dict[str, Any], overrides: Sequence[str] = (), source: str = "config") -> RunConfig:
    """Apply KEY=VALUE overrides to `settings` and validate the result. `source` names it in errors."""
    for override in overrides:
        settings = merge(settings, _parse_override(override))
    try:
        return RunConfig.model_validate(settings)
    except ValidationError as error:
        place = f"{source} with --set" if overrides else source
        problems: dict[str, str] = {}
        for problem in error.errors()[:_PROBLEMS_SHOWN]:
            key, message = _explain(dict(problem))
            problems[key] = f"{problems[key]} Or: {problem['msg']}." if key in problems else message
        raise InputError("\n".join(f"{place}: {message}" for message in problems.values())) from None


def written_settings(source: str, overrides: Sequence[str], recipe_version: int | None) -> dict[str, Any]:
    """The settings by dotted key, as they are written: without defaults, and not yet validated."""
    return flatten(reduce(merge, map(_parse_override, overrides), _read(source, Path(), (), {}, recipe_version)))


def own_keys(source: str, overrides: Sequence[str]) -> set[str]:
    """The dotted keys that the user has set, by --set or in a file that is not a shipped one."""
    own = _read(source, Path(), (), {}, None, skips_shipped=True)
    return set(flatten(reduce(merge, map(_parse_override, overrides), own)))


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Deep-merge `changes` over `base` into a new dictionary."""
    merged = dict(base)
    for key, value in changes.items():
        old = merged.get(key)
        merged[key] = merge(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return merged


def recipe_version_in(path: Path) -> int | None:
    """The recipe's version in a run's config.json. A damaged file is reported where it matters."""
    with suppress(OSError, ValueError, KeyError, AttributeError, TypeError, RecursionError):
        return json.loads(path.read_bytes())["nexa"].get("recipe_version", 1)
    return None


def _read(
    source: str,
    folder: Path,
    seen: tuple[Path, ...],
    base: dict[str, Any],
    version: int | None,
    skips_shipped: bool = False,
) -> dict[str, Any]:
    shipped = {path.stem: path for path in _SHIPPED.glob("*.json")}
    shipped |= {f"{name}-v{_NEWEST}": path for name, path in shipped.items() if "-" not in name}
    path = shipped.get(source) or folder / Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"Config {source} is neither a file nor a built-in name. {did_you_mean(source, shipped)}")
    if len(seen) > MAX_DEPTH:
        raise InputError(f"{seen[0]} extends over the limit of {MAX_DEPTH} configs in a row. Merge some.")
    if path.resolve() in seen:
        raise InputError(f"{path} extends itself. Make `extends` name another config.")
    if skips_shipped and _is_shipped(path):
        return {}
    settings, earlier = _parse_file(path), path.with_stem(f"{path.stem}-v{version}")
    if path.stem in shipped and not source.endswith(f"-v{_NEWEST}") and _is_shipped(earlier) and _is_shipped(path):
        settings = _parse_file(earlier)
    if source in shipped:
        return merge(settings, base)
    parent = settings.pop("extends", None)
    if parent is None:
        return merge(base, settings)
    inherited = _read(str(parent), path.parent, (*seen, path.resolve()), base, version, skips_shipped)
    if not skips_shipped:
        check_same_version(inherited, settings)
    return merge(inherited, settings)


def check_same_version(settings: dict[str, Any], changes: dict[str, Any]) -> None:
    with suppress(KeyError, TypeError, AttributeError):  # not set, or malformed, which the schema reports
        if changes["nexa"]["recipe_version"] != settings.get("nexa", {}).get("recipe_version", 1):
            raise InputError("nexa.recipe_version cannot be set. Name the version in the config, such as tiny-v1.")


def _is_shipped(path: Path) -> bool:
    """Whether `path` is a shipped config, or a clone's unedited copy of one."""
    own = _SHIPPED / path.name
    return path.is_file() and own.is_file() and _parse_file(path) == _parse_file(own)


def _parse_file(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    try:
        tree = parse_json(content) if path.suffix == ".json" else parse_yaml(content)
    except ValueError as error:
        raise InputError(f"{path} does not parse: {error}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold keys and values, such as `extends: mini`.")
    if len(tree) > 2000:
        raise InputError(f"{path} is over the limit of 2,000 keys at its top level. Check that it is a config.")
    settings: dict[str, Any] = {}
    for key, value in tree.items():
        settings = merge(settings, _nest(key, value))
    return settings


def override_key(override: str) -> str:
    """The KEY of KEY=VALUE."""
    return override.partition("=")[0].strip()


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"--set {override}: write KEY=VALUE, such as --set nexa.optimizer.lr=3e-4")
    try:
        return _nest(key.strip(), parse_yaml(text))
    except ValueError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"--set {override:.200}: the value is not valid YAML ({cause}). Check its brackets and quotes."
        ) from None


def _nest(dotted: str, value: Any) -> dict[str, Any]:
    # Domain names may hold dots, as arXiv's do.
    depth = 3 if dotted.startswith(_BY_DOMAIN) else -1
    if len(keys := dotted.split(".", depth)) > MAX_DEPTH:
        raise InputError(f"The key {dotted:.60} is nested over the limit of {MAX_DEPTH} levels. Check its dots.")
    for key in reversed(keys):
        value = {key: value}
    return value


def _explain(problem: dict[str, Any]) -> tuple[str, str]:
    """Turn a pydantic error into its dotted key and a message for the user."""
    section: Any = RunConfig
    path: list[str] = []
    for part in map(str, problem["loc"]):
        path.append(part)
        if part.isdigit():  # an item of a list
            continue
        if part not in section.model_fields:
            break
        kind = section.model_fields[part].annotation
        inner = [one for one in (kind, *get_args(kind)) if isinstance(one, type) and issubclass(one, BaseModel)]
        if not inner:
            break
        section = inner[0]
    key = ".".join(path)
    if f"{key}." in _BY_DOMAIN and problem["type"] != "value_error":
        key = ".".join(map(str, problem["loc"][:4]))
    if problem["type"] == "extra_forbidden":
        if key in REFUSED:
            return key, f"{key} cannot be set. {REFUSED[key]}"
        inside = len(path) == 1 and key in type(RunConfig().nexa).model_fields
        remedy = f"Did you mean nexa.{key}?" if inside else did_you_mean(path[-1], section.model_fields)
        return key, f"{key} is not a setting. {remedy}"
    if problem["type"] == "value_error":
        return key, f"{key}{': ' if key else ''}{problem['ctx']['error']}."
    if problem["type"] == "less_than_equal" and problem["ctx"]["le"] > 1e9:
        return key, f"{key} is {problem['input']!r:.80}, over the limit of {problem['ctx']['le']:g}. Lower it."
    if problem["type"] == "missing":
        return key, f"{key} is missing. Add it."
    if problem["type"] == "model_type":
        return (
            key,
            f"{key} is {problem['input']!r:.80}, but it is a section. Set its keys: {', '.join(section.model_fields)}.",
        )
    return key, f"{key} is {problem['input']!r:.200}. {problem['msg']}."
