"""Which files are the training, validation and test splits of one data set."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from nexa_ds.ingest.source import SPLIT_NAMES, Source, is_prose, own_name, uncompressed_name

_SPLIT_WORD = re.compile(rf"(?i)(^|[-_. ])({'|'.join(SPLIT_NAMES)})(_?set)?(?=$|[-_. \d])")


class SplitName(NamedTuple):
    """What a path says of its split. It counts only if the other splits lie beside it."""

    split: str
    whole: Path  # the path without the split's name
    place: tuple[Path, str]  # what the other splits' paths would have in common
    before: tuple[str, ...] = ()  # the words of a file's name before the split's
    after: tuple[str, ...] = ()


class GivenSplit(NamedTuple):
    """A file's split, or "", and the path that names its domain."""

    split: str
    whole: Path


def given_splits(sources: Sequence[Source]) -> list[GivenSplit]:
    """A validation or test file counts as one where a training file beside it is named alike.

    So does a test.jsonl that is found among other files of records.
    Without a validation split the training files get "", so that a share is held out as usual.
    """
    names = list(map(split_name, sources))
    # Only what is compared is kept, so that thousands of shards count as one file.
    places: dict[tuple[Path, str], set[SplitName]] = defaultdict(set)
    for name in names:
        if name.split:
            places[name.place].add(_compared(name))
    held_out: dict[SplitName, set[str]] = defaultdict(set)  # each training file's other splits
    partners: dict[SplitName, list[SplitName]] = defaultdict(list)  # each other file's training files
    for beside in places.values():
        is_complete = len({name.split for name in beside}) == 3
        for training, other in product((name for name in beside if name.split == "train"), beside):
            if other.split != "train" and _are_alike(training, other, is_complete):
                held_out[training].add(other.split)
                partners[other].append(training)
    examples = {_compared(name): name.whole for name in reversed(names)}
    with_records = {
        source.path.parent
        for source, name in zip(sources, names, strict=True)
        if not name.split and not is_prose(source.format)
    }
    given = []
    for source, name in zip(sources, names, strict=True):
        if others := held_out.get(_compared(name)):
            given.append(GivenSplit("train" if "validation" in others else "", name.whole))
        elif own := partners.get(_compared(name)):  # validation_matched.jsonl goes with the only training file
            has_one = len(own) == 1 and name.whole.parent == name.place[0]
            given.append(GivenSplit(name.split, examples[own[0]] if has_one else name.whole))
        elif source.root and _is_just_test(source) and source.path.parent in with_records:
            given.append(GivenSplit("test", name.whole))
        else:
            given.append(GivenSplit("", source.path))
    return given


def unmatched_test_notices(read: Sequence[Source]) -> list[tuple[Path, str]]:
    """Name each file that is read though it begins as a training file's test split would: test_hard by train_easy."""
    names = {source.path: split_name(source) for source in read if source.split != "validation"}
    training = {(name.place, name.before): path for path, name in names.items() if name.split == "train"}
    return [
        (path, f"{path} is trained on, as it is not named like {other.name}. To hold it out, name the two alike.")
        for path, name in names.items()
        if name.split == "test" and (other := training.get((name.place, name.before)))
    ]


def split_name(source: Source) -> SplitName:
    path, plain = source.path, uncompressed_name(source.path)
    depth = len(path.parts) - len(source.root.parts) if source.root else 1
    for folder in path.parents[:depth]:
        if split := SPLIT_NAMES.get(folder.name.lower().removeprefix("auxiliary_")):
            rest = f"0{plain.suffix}" if folder == path.parent else path.relative_to(folder)
            return SplitName(split, folder.parent / rest, (folder.parent, ""))
    word = _SPLIT_WORD.search(plain.stem)
    if not word or (is_prose(source.format) and _is_a_title(path, word[2])):
        return SplitName("", path, (path, ""))
    before, after = plain.stem[: word.start()], plain.stem[word.end() :]
    whole = path.with_name(((before + after).lstrip("-_. ") or "0") + plain.suffix)
    rest_of_title = f"{own_name(whole)}." if is_prose(source.format) else ""  # free names must agree in full
    return SplitName(SPLIT_NAMES[word[2]], whole, (path.parent, rest_of_title), _words(before), _words(after))


def is_called_test(source: Source) -> bool:
    """Whether a path begins or ends with the test split's name, as blood_test_notes.csv does not."""
    name = split_name(source)
    return name.split == "test" and not (name.before and name.after)


def _is_just_test(source: Source) -> bool:
    return not is_prose(source.format) and bool(
        re.fullmatch(r"test(-\d+-of-\d+.*)?", uncompressed_name(source.path).stem)
    )


def _is_a_title(path: Path, word: str) -> bool:
    """Training.md and "strength testing.txt" are about a subject. A data set's file is called training.txt."""
    is_plain = uncompressed_name(path).suffix == ".txt" and path.name.islower() and " " not in path.name
    return word in ("training", "testing") and not is_plain


def _words(text: str) -> tuple[str, ...]:
    """Sizes, versions and shards' numbers differ between splits, so they are not compared."""
    words = re.split(r"[-_. ]+", re.sub(r"-\d+-of-\d+(-[0-9a-f]+)?$", "", text))
    return tuple(word for word in words if word and not re.fullmatch(r"(v|part|shard|chunk)?\d+[km]?|part|shard", word))


def _are_alike(training: SplitName, other: SplitName, is_complete: bool) -> bool:
    """`is_complete` says that all three splits are there, which is no accident."""
    if (*training.before, *training.after) == (*other.before, *other.after):
        return True
    if training.before == other.before:  # train.csv and validation_matched.csv
        return is_complete or not training.after or not other.after
    return not (training.after or other.after) and not (training.before and other.before)  # qa_train.csv and test.csv


def _compared(name: SplitName) -> SplitName:
    return name._replace(whole=Path())
