"""Short names for runs and domains that still tell them apart."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

_CONTEXT = 4  # characters kept on each side of where names differ


def run_names(paths: Sequence[Path]) -> list[str]:
    """Each folder's name. Namesakes are preceded by the nearest folder above that differs between them."""
    names = []
    for path in paths:
        name, rivals = path.name, [other for other in paths if other.name == path.name and other != path]
        for depth in range(2, len(path.parts)):
            remaining = [other for other in rivals if other.parts[-depth:][0] == path.parts[-depth]]
            if len(remaining) < len(rivals):
                name, rivals = f"{path.parts[-depth]}/{name}", remaining
        names.append(name)
    return names


def numbered(names: Sequence[str]) -> list[str]:
    """Add a number to the names that occur more than once."""
    counts = Counter(names)
    return [f"{name} ({place})" if counts[name] > 1 else name for place, name in enumerate(names, 1)]


def shortened(names: Iterable[str], width: int) -> dict[str, str]:
    """Cut names to about `width` characters. Names that would then look alike keep the part in which they differ."""
    alike = defaultdict(list)
    for name in dict.fromkeys(names):
        alike[name if len(name) <= width else f"{name[: width // 2]}…{name[1 - width // 2 :]}"].append(name)
    labels: dict[str, str] = {}
    for label, group in alike.items():
        labels |= {group[0]: label} if len(group) == 1 else _by_difference(group, width)
    return dict(zip(labels, numbered(list(labels.values())), strict=True))


def _by_difference(names: list[str], width: int) -> dict[str, str]:
    """The names' common start, and then the stretch between what they all begin and end with."""
    first = max(0, len(os.path.commonprefix(names)) - _CONTEXT)
    from_end = max(0, len(os.path.commonprefix([name[::-1] for name in names])) - _CONTEXT)
    middles = {name: name[first : max(first + 2 * _CONTEXT, len(name) - from_end)] for name in names}
    if first or from_end:
        labels = shortened(middles.values(), max(2 * _CONTEXT + 4, width * 3 // 4))
        return {name: f"{name[: min(first, width // 4)]}…{labels[middles[name]]}…" for name in names}
    return {name: name for name in names}
