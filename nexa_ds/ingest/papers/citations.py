"""The titles and abstracts in a database's or reference manager's export: RIS, BibTeX, Web of Science or MEDLINE."""

import html.entities
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import bibtexparser
import rispy
from bibtexparser.model import Block, ImplicitComment

from nexa_ds.errors import InputError
from nexa_ds.ingest.papers.bibtex_fields import field_text
from nexa_ds.ingest.papers.text import underlined
from nexa_ds.ingest.streams import Broken, Doubt, Record, Unusable

MAX_ENTRY_CHARS = 2**22  # thousands of authors, with their addresses
_HEAD_LINES = 30  # within which an export that is named as text has its first entry
_STARTS = {
    "RIS": re.compile(r"TY\s\s?[-–—]"),
    "MEDLINE": re.compile(r"PMID[-–—]\s*\d"),
    "Web of Science": re.compile(r"PT [A-Z]\s*$"),
    "BibTeX": re.compile(r"\s*@\w+\s*(\{|\([^\s,()=]+,)"),
}
_BETWEEN_ENTRIES = re.compile(
    r"|<?\d+[.>]|EF|Scopus|(Record #|FN |VR |%|Link to |(Provider|Content|Database|Tagformat|EXPORT DATE):).*"
)
_TITLES, _ABSTRACTS = ("TI", "T1", "BTI"), ("AB", "N2")
_NO_ABSTRACT = re.compile(r"(?i)\W*+(no abstract( is)?( available)?|abstract (not |un)available|n/?a)?\W*")
_EBSCO_NOTICE = re.compile(r"Copyright of .* is the property of ")
_TAG = re.compile(r"""(?i)<(/?)(?:jats:)?([a-z]+\d?)(?: +[\w:-]+=(?:"[^"<>]*"|'[^'<>]*'))* ?/?>""")
_TAG_TEXTS = {"sup": ("^{", "}"), "sub": ("_{", "}"), "inf": ("_{", "}")}  # for the opening and the closing tag
_TAG_TEXTS |= dict.fromkeys("p br div h1 h2 h3 h4 h5 h6 sec title ul ol li".split(), (" ", " "))
_TAG_TEXTS |= dict.fromkeys("i b em strong italic bold sc scp span".split(), ("", ""))
_TAG_TEXTS |= dict.fromkeys(("u", "underline"), ("\1", "\1"))

logging.getLogger("bibtexparser").setLevel(logging.ERROR)  # a broken entry is reported with its file and line


class _Citation(NamedTuple):
    title: str
    abstract: str
    doubts: tuple[Doubt, ...] = ()


class _Tally:
    """How many things were left out, and the first few, for a notice."""

    def __init__(self) -> None:
        self.count, self._examples = 0, list[str]()

    def add(self, example: str) -> None:
        self.count += 1
        self._examples = [*self._examples, example][:3]

    def __str__(self) -> str:
        return ", ".join(self._examples)


class _MedlineParser(rispy.RisParser):
    START_TAG = "PMID"

    def parse_line(self, line: str) -> tuple[str | None, str]:
        return (line[:4].strip(), line[5:].strip()) if re.match(r"[A-Z][A-Z\d ]{3}-", line) else (None, line.strip())


_PARSERS = {"RIS": rispy.RisParser, "MEDLINE": _MedlineParser, "Web of Science": rispy.WokParser}


def opening_lines(lines: Iterator[str]) -> list[str]:
    """Take lines up to the one that would begin an export's first entry. A text that only quotes an entry is none."""
    head = []
    for line in islice(lines, _HEAD_LINES):
        head.append(line)
        if len(line) > MAX_ENTRY_CHARS or not _BETWEEN_ENTRIES.fullmatch(line.strip()):
            break
    return head


def export_kind(line: str) -> str:
    """The format in which `line` begins an entry, or ""."""
    return next((kind for kind, start in _STARTS.items() if start.match(line)), "")


def read_citations(lines: Iterable[str], path: Path, notify: Callable[[str], None]) -> Iterator[Record | Broken]:
    """Yield a document for each entry that has an abstract."""
    total, lacking, strays = 0, _Tally(), _Tally()
    strings: dict[str, str] = {}
    for number, kind, entry in _entries(lines, path, strays):
        try:
            citations = _bibtex("".join(entry), strings, strays) if kind == "BibTeX" else [_tagged(entry, kind)]
        except ValueError as error:
            total += 1
            yield Broken(number, str(error))
            continue
        for title, abstract, doubts in citations:
            total += 1
            title, abstract = _plain(title), _plain(abstract)
            if _NO_ABSTRACT.fullmatch(abstract):
                lacking.add(f"{title[:80]!r} (line {number})")
            else:
                heading = f"# {title}\n\n" if title else ""
                yield Record(number, f"{heading}## Abstract\n\n{abstract}", doubts)
    if not total:
        raise Unusable("it holds no entry in RIS, BibTeX, MEDLINE or Web of Science's format. Export it as RIS")
    if strays.count:
        notify(f"{path}: left out {strays.count:,} line(s) that belong to no entry, such as {strays}.")
    if lacking.count == total:
        raise Unusable(f"none of its entries ({total:,}) has an abstract. To train on them, export them with abstracts")
    if lacking.count:
        notify(f"{path}: left out {lacking.count:,} of {total:,} entries for having no abstract, such as {lacking}.")


def _entries(lines: Iterable[str], path: Path, strays: _Tally) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each entry's first line number, format and lines.

    The libraries get one entry at a time, since they would hold the whole file, and rispy drops one that is cut off.
    """
    kind, start, size = "", 0, 0
    entry: list[str] = []
    for number, line in enumerate(lines, 1):
        if entry and kind == "RIS" and (joined := re.fullmatch(r"(?s)ER  -[ \ufeff]*+(\S.*)", line)):
            yield start, kind, [*entry, "ER"]  # the last of a file that had no line end, and was joined to another
            entry, line = [], joined[1]
        if begun := export_kind(line):
            if entry:
                yield start, kind, entry
            kind, start, size, entry = begun, number, 0, []
        elif not entry:
            _count_stray(line, strays)
            continue
        entry.append(line)
        if (size := size + len(line)) > MAX_ENTRY_CHARS:
            raise InputError(
                f"{path}:{start}: an entry exceeds the limit of {MAX_ENTRY_CHARS:,} characters. Remove it."
            )
        if kind != "BibTeX" and _is_the_end(line):
            yield start, kind, entry
            entry = []
    if entry:
        yield start, kind, entry


def _count_stray(line: str, strays: _Tally) -> None:
    if not _BETWEEN_ENTRIES.fullmatch(line.strip()):
        strays.add(repr(line.strip()[:60]))


def _is_the_end(line: str) -> bool:
    return line.rstrip("-–— \xa0\n") == "ER"


def _tagged(entry: list[str], kind: str) -> _Citation:
    if kind != "MEDLINE" and not _is_the_end(entry[-1]):
        raise ValueError("the entry has no ER line, as if it were cut off")
    entry = entry if kind == "MEDLINE" else entry[:-1]  # an ER without its dash would be taken for text
    tags = [_PARSERS[kind].START_TAG, *_TITLES, *_ABSTRACTS]
    parser = _PARSERS[kind](mapping={tag: tag for tag in tags}, list_tags=tags[1:], skip_unknown_tags=True)
    fields = parser.parse_lines(iter([*_as_specified(entry, kind), "ER  - "]))[0]
    texts = {tag: " ".join(one for one in fields.get(tag, ()) if not _EBSCO_NOTICE.match(one)) for tag in tags[1:]}
    title, abstract = (next((texts[tag] for tag in names if texts[tag].strip()), "") for names in (_TITLES, _ABSTRACTS))
    return _Citation(title, abstract)


def _as_specified(entry: list[str], kind: str) -> list[str]:
    """Undo what a web page or a word processor does to the spaces and the dash after a tag."""
    if kind == "Web of Science":
        return [line.replace("\xa0", " ") for line in entry]
    tag = r"^([A-Z][A-Z\d]\s)[-–—]\s" if entry[0].startswith("TY -") else r"^([A-Z][A-Z\d\s]{3})[-–—]\s?"
    return [re.sub(tag, lambda found: f"{found[1].strip():4}- ", line) for line in entry]


def _bibtex(text: str, strings: dict[str, str], strays: _Tally) -> list[_Citation]:
    """The entries in `text`. Its abbreviations go to `strings`, for those that follow."""
    library = bibtexparser.parse_string(text, parse_stack=[])
    strings.update({one.key.lower(): one.value for one in library.strings})
    for comment in library.comments:
        for line in comment.comment.splitlines() if isinstance(comment, ImplicitComment) else ():
            _count_stray(line, strays)
    entries, citations = list[Block](library.entries), []
    for block in library.failed_blocks:
        if block.ignore_error_block is not None:  # a key or a field occurs twice
            entries.append(block.ignore_error_block)
        elif re.search(r"(?i)abstract\s*=", text):
            raise ValueError("the entry is not BibTeX: a brace, a quotation mark or a comma is missing")
        else:
            citations.append(_Citation("", ""))
    for entry in entries:
        fields = {one.key.lower(): strings.get(one.value.lower(), one.value) for one in getattr(entry, "fields", ())}
        (title, first), (abstract, second) = (field_text(fields.get(name, "")) for name in ("title", "abstract"))
        citations.append(_Citation(title, abstract, (*first, *second)))
    return citations


def _plain(text: str) -> str:
    """Exports carry the publisher's HTML. Only known tags that are closed count as such, since a mean <u> is none."""
    text = re.sub(r"&(?:amp;)*(#\d{1,7};|#[xX]\w{1,6};|\w+;)|&amp;", _character, text.replace("\1", " "))
    tags = {(tag[1], tag[2].lower()) for tag in _TAG.finditer(text)}
    known = {name for name in _TAG_TEXTS if name == "br" or {("", name), ("/", name)} <= tags}
    text = _TAG.sub(lambda tag: _TAG_TEXTS[tag[2].lower()][len(tag[1])] if tag[2].lower() in known else tag[0], text)
    text = re.sub("\1([^\1]*)\1?", lambda marked: underlined(marked[1]), text)
    return " ".join(text.split())


def _character(entity: re.Match[str]) -> str:
    """An entity may have been escaped twice on its way."""
    name = entity[1] or "amp;"
    return html.unescape(f"&{name}") if name[0] == "#" else html.entities.html5.get(name, f"&{name}")
