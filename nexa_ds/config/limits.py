"""Parse a config's text within limits, so that no file or `--set` can exhaust the stack, the memory or the clock."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

import yaml

MAX_BYTES, MAX_DEPTH = 2**22, 32
_MAX_JSON_VALUES, _MAX_YAML_VALUES, _MAX_SCALAR_CHARS = 200_000, 20_000, 2048
_TOO_DEEP = f"it is nested over the limit of {MAX_DEPTH} levels"


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    named = [(str(key), value) for key, value in pairs]
    if repeated := [key for key, count in Counter(key for key, _ in named).items() if count > 1]:
        raise ValueError(f"{repeated[0]} appears twice in one section. Merge the two")
    return dict(named)


class _Loader(yaml.SafeLoader):
    """A subclass, so that rejecting duplicate keys does not affect other users of PyYAML."""


_Loader.add_constructor("tag:yaml.org,2002:map", lambda loader, node: _unique(loader.construct_pairs(node, True)))


def parse_json(content: bytes) -> Any:
    """Raises ValueError with the cause."""
    _check_bytes(content, MAX_BYTES)
    try:
        level, count = [tree := json.loads(content, object_pairs_hook=_unique)], 0
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    for _ in range(MAX_DEPTH + 1):
        nests = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := [inner for nest in nests for inner in nest]):
            return tree
        if (count := count + len(level)) > _MAX_JSON_VALUES:
            raise ValueError(f"it holds over the limit of {_MAX_JSON_VALUES:,} values")
    raise ValueError(_TOO_DEEP)


def parse_yaml(content: bytes | str) -> Any:
    """Raises ValueError with the cause. Aliases count as what they stand for."""
    _check_bytes(content, MAX_BYTES // 16)
    count = 0
    anchors: dict[Any, tuple[int, int]] = {}  # the values and levels that each stands for
    unfinished: list[list[Any]] = []  # of each open list or mapping: its anchor, the count before it, its levels
    try:
        for event in yaml.parse(content, _Loader):
            if isinstance(event, yaml.CollectionStartEvent):
                unfinished.append([event.anchor, count, 0])
                count, depth = count + 1, 0
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before, depth = unfinished.pop()
                anchors[anchor] = count - before, (depth := depth + 1)
            elif isinstance(event, yaml.AliasEvent):
                if any(event.anchor == outer[0] for outer in unfinished):
                    raise ValueError(f"the alias *{event.anchor} stands inside itself")
                size, depth = anchors.get(event.anchor, (1, 0))
                count += size
            else:
                count, depth = count + 1, 0
                if len(getattr(event, "value", "")) > _MAX_SCALAR_CHARS:
                    raise ValueError(f"a value is over the limit of {_MAX_SCALAR_CHARS:,} characters")
            if unfinished:
                unfinished[-1][2] = max(unfinished[-1][2], depth)
            if len(unfinished) + depth > MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            if count > _MAX_YAML_VALUES:
                raise ValueError(f"with its aliases written out, it is over the limit of {_MAX_YAML_VALUES:,} values")
        return yaml.load(content, _Loader)
    except (yaml.YAMLError, KeyError, AttributeError, IndexError, OverflowError) as error:  # as for `!!bool 2`
        raise ValueError(str(error)) from None


def _check_bytes(content: bytes | str, most: int) -> None:
    if len(content) > most:
        raise ValueError(f"it is over the limit of {most:,} bytes")
