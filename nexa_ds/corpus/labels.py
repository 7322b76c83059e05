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
_SPLIT_WORD = re.compile(rf"(?i)(^|[-_. ])({'|'.join(_SPLITS)})(?=$|[-_. \d])")
_SHARD_NUMBER = re.compile(r"((^|[-_. ])(part|shard|chunk)?[-_]?\d+(-of-\d+(-[0-9a-f]+)?)?)+$")
_FEW_TEXTS = 8
_REMEDY = "To choose, write NAME=PATH, or pass --domain-from folder or file to `nexa prepare`."


def _label(text: str) -> str:
    return domain_name(unicodedata.normalize("NFC", text))


def _given_splits(paths: Sequence[Path]) -> list[tuple[str, Path]]:
    """Each file's split, and its path without the split's name.

    Splits count only among files that are named alike, with a training split and another. Without a validation
    split, the training files get "", so that a share of them is held out as usual.
    """
    found = list(map(_split_in, paths))
    keys = [(whole.parent, _own_name(whole), _plain(whole).suffix) for _, whole in found]
    groups = defaultdict[tuple[Path, str, str], set[str]](set)
    for key, (split, _) in zip(keys, found, strict=True):
        groups[key] |= {split} - {""}
    return [
        (split * (split != "train" or "validation" in groups[key]), whole)
        if split and "train" in groups[key] and len(groups[key]) > 1
        else ("", path)
        for path, key, (split, whole) in zip(paths, keys, found, strict=True)
    ]


def _split_in(path: Path) -> tuple[str, Path]:
    plain = _plain(path)
    if path.parent.name.lower() in _SPLITS:  # as `save_to_disk` writes them
        return _SPLITS[path.parent.name.lower()], path.parent.parent / f"0{plain.suffix}"
    if word := _SPLIT_WORD.search(plain.stem):
        rest = (plain.stem[: word.start()] + plain.stem[word.end() :]).lstrip("-_. ")
        return _SPLITS[word[2]], path.with_name((rest or "0") + plain.suffix)
    return "", path


def _own_name(path: Path) -> str:
    return _SHARD_NUMBER.sub("", _plain(path).stem)


def _domain_alone(source: "Source", path: Path, rule: str) -> str:
    """By --domain-from: the file's name, or the first folder within its input, or else the folder that holds it."""
    within = path.parent.relative_to(source.root).parts if source.root and source.root in path.parents else ()
    folder = within[0] if within else path.parent.resolve().name
    is_archive = source.format == "archive"
    if rule == "folder":
        return _label(_stem(path) if is_archive and not source.root else folder) or UNLABELLED
    name = _stem(path) if is_archive else _plain(path).stem if source.format in _PAPERS else _own_name(path)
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
