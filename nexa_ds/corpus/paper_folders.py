"""Tell a folder that holds one paper, as arXiv and Zotero make them, from the folder of a subject."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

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
