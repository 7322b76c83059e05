"""The domain and the split that a file's path gives it."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nexa_ds.config.nexa_section import UNLABELLED, domain_name
from nexa_ds.corpus.archives import _stem
from nexa_ds.corpus.formats import _PAPERS, _plain

if TYPE_CHECKING:
    from nexa_ds.corpus.sources import Source

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
_SPLIT_WORD = re.compile(rf"(?i)(^|[-_. ])({'|'.join(_SPLITS)})(_?set)?(?=$|[-_. \d])")
_SHARD_NUMBER = re.compile(r"((^|[-_. ])(part|shard|chunk)?[-_]?\d+(-of-\d+(-[0-9a-f]+)?)?)+$")
_SURELY_A_SHARD = re.compile(r"(^|[-_ ])((part|shard|chunk)[-_]?\d+|0\d+|\d+(?=-of-)|^0)(-of-\d+(-[0-9a-f]+)?)?$")
_FEW_TEXTS = 8
_REMEDY = "To choose, write NAME=PATH, or pass --domain-from folder or file to `nexa prepare`."


def _label(text: str) -> str:
    return domain_name(unicodedata.normalize("NFC", text))


def _given_splits(sources: Sequence["Source"]) -> list[tuple[str, Path]]:
    """Each file's split, and its path without the split's name.

    Splits count only where a folder holds a training split and another. Texts and papers, whose names are free, must
    also be named alike. Without a validation split the training files get "", so that a share is held out as usual.
    """
    found = list(map(_split_in, sources))
    groups: dict[tuple[Path, str], dict[str, set[Path]]] = {}
    for split, whole, group in found:
        if split:
            groups.setdefault(group, {}).setdefault(split, set()).add(_unsharded(whole))
    given = []
    for source, (split, whole, group) in zip(sources, found, strict=True):
        if not split or "train" not in (splits := groups[group]) or len(splits) == 1:
            given.append(("", source.path))
        else:  # validation_matched.jsonl goes with the only training file
            whole = min(splits["train"]) if len(splits["train"]) == 1 and whole.parent == group[0] else whole
            given.append((split * (split != "train" or "validation" in splits), whole))
    return given


def _split_in(source: "Source") -> tuple[str, Path, tuple[Path, str]]:
    """The split that a path names, the path without that name, and what the other splits would have in common."""
    path, plain = source.path, _plain(source.path)
    depth = len(path.parts) - len(source.root.parts) if source.root else 1
    for folder in path.parents[:depth]:
        if split := _SPLITS.get(folder.name.lower().removeprefix("auxiliary_")):
            rest = f"0{plain.suffix}" if folder == path.parent else path.relative_to(folder)
            return split, folder.parent / rest, (folder.parent, "")
    if word := _SPLIT_WORD.search(plain.stem):
        rest = (plain.stem[: word.start()] + plain.stem[word.end() :]).lstrip("-_. ")
        whole, is_free = path.with_name((rest or "0") + plain.suffix), source.format in ("text", *_PAPERS)
        return _SPLITS[word[2]], whole, (path.parent, _unsharded(whole).name * is_free)
    return "", path, (path, "")


def _unsharded(path: Path) -> Path:
    return path.with_name(f"{_own_name(path) or 0}.data")


def _own_name(path: Path) -> str:
    return _SHARD_NUMBER.sub("", _plain(path).stem)


def _domain_alone(source: "Source", path: Path, rule: str) -> str:
    """By --domain-from: the file's name, or the first folder within its input, or else the folder that holds it."""
    within = path.parent.relative_to(source.root).parts if source.root and source.root in path.parents else ()
    folder = within[0] if within else path.parent.resolve().name
    is_archive = source.format == "archive"
    if rule == "folder":
        return _label(_stem(path) if is_archive and not source.root else folder) or UNLABELLED
    name = _stem(path) if is_archive else _SURELY_A_SHARD.sub("", _plain(path).stem)
    return _label(name or path.parent.resolve().name) or UNLABELLED


def _default_domains(sources: Sequence[tuple["Source", Path]], are_files: bool) -> tuple[list[str], list[str]]:
    """Name each file's domain: its folder if there are several or it is one of many texts, and else its own name.

    Also returns a notice if that takes a name from above an input, or merges an input's subfolders.
    """
    if not sources:
        return [], []
    folders = [path.absolute().parent for _, path in sources]
    root = Path(os.path.commonpath(folders))
    domains, notices, subfolders = [], {}, defaultdict(set)
    for (source, path), folder in zip(sources, folders, strict=True):
        is_a_text = source.format in ("text", *_PAPERS) or (source.format == "archive" and source.root is not None)
        if folder != root:
            name = folder.relative_to(root).parts[0]
            given = source.root.absolute() if source.root else folder
            if root / name in given.parents:
                notices["above"] = (
                    f"{source.root or source.path} gets the domain {_label(name)!r}, from a folder above it."
                )
            if given in folder.parents and given != root:
                subfolders[source.root].add(folder.relative_to(given).parts[0])
            elif given == folder and given != root:
                subfolders[source.root].add("")
        elif is_a_text and (not are_files or len(sources) > _FEW_TEXTS):
            name = ""
        else:
            name = _SHARD_NUMBER.sub("", _stem(path)) if source.format == "archive" else _own_name(path)
        domains.append(_label(name or folder.resolve().name) or UNLABELLED)
    if merged := next((given for given, own in subfolders.items() if len(own) > 1), None):
        notices["merged"] = f"The subfolders of {merged} become one domain, as other inputs are given beside it."
    return domains, [f"{notice} {_REMEDY}" for notice in notices.values()]
