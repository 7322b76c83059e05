"""The domain that a file's path gives it. Each input is labelled as if it were given alone."""

import getpass
import os
import pwd
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nexa_ds.config.nexa_section import UNLABELLED
from nexa_ds.ingest.readers.archives import archive_stem
from nexa_ds.ingest.source import (
    PAPERS,
    SHARD_NUMBER,
    SPLIT_NAMES,
    Source,
    domain_label,
    is_prose,
    own_name,
    uncompressed_name,
)

_SURELY_A_SHARD = re.compile(r"(^|[-_ ])((part|shard|chunk)[-_]?\d+|0\d+|\d+(?=-of-)|^0)(-of-\d+(-[0-9a-f]+)?)?$")
_SAYS_NOTHING = {"data", *SPLIT_NAMES}  # so that physics/train.jsonl and biology/train.jsonl stay apart
_REMEDY = "To choose, write NAME=PATH, or pass --domain-from folder or file to `nexa prepare`."
FEW = 8  # up to so many names may each be a subject's
_CATALOGUE_ID = re.compile(  # arXiv's two kinds, PubMed Central's, a DOI, and Zotero's key
    r"(?i:(arxiv[-_:]?)?(\d{4}\.\d{4,5}|[a-z_.-]*[09]\d[01]\d{4})(v\d+)?([-_ ].*)?|pmc\d+.*|10\.\d{4,}\D.+)"
    r"|(?=.*\d)[2-9A-NP-Z]{8}"
)
_CITATION = re.compile(  # a number, a Zotero key by chance without a digit, or an author and a year
    r"(?i:((paper|article|doc|item)[-_ ]?)?\d+)|[A-NP-Z]{8}|\D+(19|20)\d\d(\D.*)?"
)
_SUBJECT = re.compile(
    r"(?i)(\w+[-_ ]){0,2}(\w*(ology|ics|istry|sciences?|nomy|graphy|sophy|medicine)|engineering|history|law|maths?)"
)
_FILES_OF_A_PAPER = 3  # with its supplements


class Input(NamedTuple):
    """A file, a folder or a pattern as it was typed, and its files."""

    given: Path
    sources: Sequence[Source]


def with_domains(
    sources: Sequence[Source], wholes: Mapping[Path, Path], inputs: Sequence[Input], rule: str | None
) -> tuple[list[Source], list[str]]:
    """Label the sources that the user has not, by the --domain-from `rule` if there is one. Also returns notices.

    `wholes` has each source's path without the name of its split. `inputs` are those without a NAME=.
    """
    read = {one.path.resolve() for one in sources if one.split != "test"}
    inputs = [Input(given, [one for one in own if one.path.resolve() in read]) for given, own in inputs]
    wholes = {one.path: one.path for _, own in inputs for one in own} | dict(wholes)
    inputs = [one for one in inputs if one.sources]
    in_patterns = _in_shell_patterns([own[0] for _, own in inputs if not own[0].root])
    papers = paper_folders(_titles(inputs, in_patterns))
    accounts = _account_names()
    domains: dict[Path, str] = {}
    for one in inputs:
        if rule:
            names = [_by_rule(source, wholes[source.path], rule, one.given) for source in one.sources]
        else:
            names = _by_default(one, wholes, papers, in_patterns)
        for source, name in zip(one.sources, map(domain_label, names), strict=True):
            domains.setdefault(source.path, name if name and name not in accounts else UNLABELLED)
    labelled = []
    for source in sources:
        if not source.is_labelled and source.split != "test":
            inner = _inner_rule(source, rule, source.path in in_patterns)
            source = replace(source, domain=domains[source.path], is_labelled=bool(rule), inner_domains=inner)
        labelled.append(source)
    return _with_test_domains(labelled, wholes), [] if rule else _notices(inputs, domains, papers)


def _by_default(one: Input, wholes: Mapping[Path, Path], papers: set[Path], in_patterns: set[Path]) -> list[str]:
    """A file's subfolder if its input has several; else its folder if it is one of many texts; else its own name."""
    folders = [_above_paper(wholes[source.path].parent, papers) for source in one.sources]
    top = Path(os.path.commonpath(folders))
    names = []
    for source, folder in zip(one.sources, folders, strict=True):
        path = wholes[source.path]
        own = SHARD_NUMBER.sub("", archive_stem(path)) if source.format == "archive" else own_name(path)
        if len(folder.parts) > len(top.parts):
            names.append(folder.parts[len(top.parts)])
        elif folder != path.parent or source.path in in_patterns or (source.root and _is_a_text(source)):
            names.append(_folder_name(folder, one.given))
        elif not own or own in _SAYS_NOTHING:
            names.append(_folder_name(folder, one.given) or own)
        else:
            names.append(own)
    return names


def _by_rule(source: Source, path: Path, rule: str, given: Path) -> str:
    """The file's name, or the first folder within its input, or else the folder that holds it."""
    is_archive = source.format == "archive"
    if rule == "file":
        name = archive_stem(path) if is_archive else _SURELY_A_SHARD.sub("", uncompressed_name(path).stem)
    elif source.root and source.root in path.parent.parents:
        name = path.relative_to(source.root).parts[0]
    else:
        name = archive_stem(path) if is_archive and not source.root else ""
    return name or _folder_name(path.parent, given)


def _inner_rule(source: Source, rule: str | None, is_in_pattern: bool) -> str:
    """How an archive's members get domains of their own. Only one that was named is labelled as a folder is."""
    if rule == "file":
        return rule
    if source.root:
        return ""
    return rule or ("" if is_in_pattern else "subfolder")


def _folder_name(folder: Path, given: Path) -> str:
    """The name of a folder that the user typed, or gave as `.` or `..`. Those above it are nobody's business."""
    if folder == given:
        return Path(os.path.abspath(folder)).name
    return "" if folder.name == ".." else folder.name


def _account_names() -> set[str]:
    names = {Path(os.path.expanduser("~")).name}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
        names.add(pwd.getpwuid(os.getuid()).pw_name)
    return set(map(domain_label, names))


def _is_a_text(source: Source) -> bool:
    return is_prose(source.format) or source.format == "archive"


def _in_shell_patterns(named: Sequence[Source]) -> set[Path]:
    """The named texts and papers that take their folder's name, as papers/*.pdf and papers/*/*.pdf give them.

    A shell expands a pattern before Nexa sees it. Its marks are many texts in a folder, or papers in sibling folders.
    """
    texts = [one for one in named if is_prose(one.format) or (_is_a_text(one) and is_citation(archive_stem(one.path)))]
    in_folder = Counter(one.path.parent for one in texts)
    found = {one.path for one in texts if in_folder[one.path.parent] > FEW or is_catalogue_id(one.path.parent.name)}
    cousins: dict[tuple[Path, int, str], list[Path]] = defaultdict(list)
    for one in texts:
        cousins[one.path.parent.parent, len(one.path.parts), one.format].append(one.path)
    for (_, _, kind), paths in cousins.items():
        if len({path.parent for path in paths}) > 1 and (kind in PAPERS or len(paths) > FEW):
            found.update(paths)
    return found | {one.path for one in texts if one.format == "archive" and is_catalogue_id(archive_stem(one.path))}


def _titles(inputs: Sequence[Input], in_patterns: set[Path]) -> dict[Path, set[str]]:
    """The texts and papers within each folder that was given or found. A paper in two formats counts once."""
    titles: dict[Path, set[str]] = defaultdict(set)
    for source in (source for one in inputs for source in one.sources):
        if _is_a_text(source) and (source.root or source.path in in_patterns):
            depth = len(source.path.parts) - len((source.root or source.path.parent).parts)
            title = str(source.path.parent / uncompressed_name(source.path).stem)
            for folder in source.path.parents[:depth]:
                titles[folder].add(title)
    return titles


def _above_paper(folder: Path, papers: set[Path]) -> Path:
    """The folder that holds a paper's own folder, or else the folder itself."""
    return next((one.parent for one in reversed((folder, *folder.parents)) if one in papers), folder)


def _with_test_domains(sources: list[Source], wholes: Mapping[Path, Path]) -> list[Source]:
    """Label each test file as the training file whose path, without the split's name, is the closest."""

    def places(source: Source) -> list[Path]:
        whole = wholes[source.path]
        return [whole.parent / (own_name(whole) or "0"), *whole.parents]

    if not any(source.split == "test" for source in sources):
        return sources
    training: dict[Path, Source] = {}
    for source in sorted(sources, key=lambda one: wholes[one.path] == one.path):  # first those named as a split
        if source.split not in ("validation", "test"):
            for place in places(source):
                training.setdefault(place, source)
    labelled = []
    for source in sources:
        if source.split == "test":
            like = next(training[place] for place in places(source) if place in training)
            source = replace(source, domain=like.domain, is_labelled=like.is_labelled, inner_domains=like.inner_domains)
        labelled.append(source)
    return labelled


def _notices(inputs: Sequence[Input], domains: Mapping[Path, str], papers: set[Path]) -> list[str]:
    """Say where folders that might be subjects share a domain."""
    notices = []
    if guessed := sorted(folder for folder in papers if not is_citation(folder.name)):
        notices.append(f"Folders such as {guessed[0]} hold one paper each, so they are no domains of their own.")
    first: dict[str, Path] = {}
    for source in (source for one in inputs for source in one.sources if not _is_a_text(source)):
        domain = domains[source.path]
        other = first.setdefault(domain, source.path)
        if other.parent != source.path.parent and domain == domain_label(own_name(source.path)):
            notices.append(f"{other} and {source.path} are one domain, {domain!r}, as their names are the same.")
            break
    return [f"{notice} {_REMEDY}" for notice in notices]


def is_catalogue_id(name: str) -> bool:
    return bool(_CATALOGUE_ID.fullmatch(name))


def is_citation(name: str) -> bool:
    return is_catalogue_id(name) or bool(_CITATION.fullmatch(name) and not _SUBJECT.fullmatch(name))


def paper_folders(titles: Mapping[Path, set[str]]) -> set[Path]:
    """Choose among folders, given the names of the texts and papers in each, without their suffixes.

    A catalogue's id tells by itself. Three folders side by side tell if they are named like citations, and more than
    a few do whatever their names, unless those are fields of study.
    """
    found = {folder for folder, own in titles.items() if is_catalogue_id(folder.name) and len(own) <= FEW}
    siblings: dict[Path, list[Path]] = defaultdict(list)
    for folder, own in titles.items():
        if len(own) <= FEW and not _SUBJECT.fullmatch(folder.name):
            siblings[folder.parent].append(folder)
    for small in siblings.values():
        cited = {one for one in small if is_citation(one.name) and len(titles[one]) <= _FILES_OF_A_PAPER}
        single = {one for one in small if len(titles[one]) == 1}
        if len(cited | single) > FEW:
            found.update(small)
        elif len(cited) >= 3:
            found.update(cited)
    return found
