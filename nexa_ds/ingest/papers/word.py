"""A Word document (.docx) as one text, without its reference list."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docx.opc.packuri import PACKAGE_URI, PackURI
from docx.oxml import parse_xml
from lxml import etree

from nexa_ds.errors import InputError
from nexa_ds.ingest.papers.elements import finished, tag_of
from nexa_ds.ingest.papers.text import REFERENCES, tidied, too_large
from nexa_ds.ingest.papers.word_body import WordBody
from nexa_ds.ingest.papers.word_styles import Styles
from nexa_ds.ingest.papers.word_tree import attribute, child
from nexa_ds.ingest.source import uncompressed_name
from nexa_ds.ingest.streams import UNKNOWN, Record, Unusable

MAX_XML_BYTES = 2**26
_OLD_CONTAINER = b"\xd0\xcf\x11\xe0"  # of a .doc, and of any encrypted document
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, etree.XMLSyntaxError)
_NOT_A_REFERENCE = re.compile(r"(?i)[#|]|\[\^|(fig(ure)?s?|tables?|scheme|appendix|supplement\w*|supporting)\b")
_AUTHOR = re.compile(
    r"(\W?\d+\W+|- )?(([^\W\d][\w'’-]* ){0,3}[^\W\d][\w'’-]*(,? [A-Z]{1,3}[.,: ]|, [A-Z]|\. | \()|\w\.)"
)
_LONGEST_TITLE = 50
_DATED = re.compile(r"\b(1[6-9]|20)\d\d[a-z]?\b|https?://|\bdoi\b|[Ii]n press|n\.d\.")


def read_word(file: Path, path: Path) -> Record:
    """Read `file`, which is `path` or a decompressed copy of it."""
    _check_container(file, path)
    try:
        with zipfile.ZipFile(file) as packed:
            parts = _parts(packed, path)
        notes = [note for kind in ("footnotes", "endnotes") for note in parts.get(kind, ())]
        styles = Styles(parts.get("styles"), parts.get("numbering"))
        if (body := child(parts["officeDocument"], "body")) is None:
            raise Unusable("it is an Office file of another kind than Word's. Give it its own suffix")
        blocks = WordBody(styles, {(tag_of(note), attribute(note, "id")): note for note in notes}).blocks(body)
    except (*_DAMAGE, ValueError, OverflowError) as error:
        raise InputError(
            f"{path} cannot be read as a Word document ({error!s:.200}). Save it again, or leave it out."
        ) from None
    text, doubts = finished(tidied("\n\n".join(_without_references(blocks)), []))
    if not text.strip(UNKNOWN + "\n "):
        raise Unusable("it holds no text. If its pages are pictures, run OCR on them")
    return Record(1, text, doubts)


def _check_container(file: Path, path: Path) -> None:
    with open(file, "rb") as stream:
        head = stream.read(4)
    if uncompressed_name(path).suffix == ".doc" and not head.startswith(b"PK"):
        raise Unusable("it has Word's old format. Open it in Word or LibreOffice, and save it as .docx")
    if head in (_OLD_CONTAINER, b"{\\rt"):
        raise Unusable("it has a password, or is a .doc or .rtf by content. Save it as .docx, without a password")


def _parts(packed: zipfile.ZipFile, path: Path) -> dict[str, Any]:
    """The XML of the text, styles, lists and notes, by the kind of their link.

    `docx.Document` would load every image, and refuse the strict variant and any file with a dead link.
    """
    room, parts = MAX_XML_BYTES, {}

    def parsed(name: PackURI) -> Any:
        nonlocal room
        member = packed.getinfo(name.membername)
        if (room := room - member.file_size) < 0:
            raise too_large(path, MAX_XML_BYTES, "bytes of XML")
        with packed.open(member) as stream:
            root = parse_xml(stream.read(member.file_size))  # no more than it states, whatever it holds
        if root.getroottree().docinfo.doctype:
            raise ValueError("it has a DTD, which the format forbids")
        return root

    owners = [PACKAGE_URI]
    for owner in owners:
        for link in parsed(owner.rels_uri) if owner.rels_uri.membername in packed.namelist() else ():
            kind = link.get("Type", "").rpartition("/")[2]
            if kind in ("officeDocument", "styles", "numbering", "footnotes", "endnotes") and kind not in parts:
                owners.append(PackURI.from_rel_ref(owner.baseURI, link.get("Target", "")))
                parts[kind] = parsed(owners[-1])
    return parts


def _without_references(blocks: list[str]) -> Iterator[str]:
    """Leave out what reads as an entry of a typed list, up to the next title, legend or table, in whatever style."""
    is_in_list = False
    for block in blocks:
        if REFERENCES.fullmatch(block.lstrip("# ")):
            is_in_list = True
            continue
        is_dated = is_in_list and _DATED.search(block)
        if _NOT_A_REFERENCE.match(block) or (len(block) < _LONGEST_TITLE and not is_dated):
            is_in_list = False
        if not (is_in_list and is_dated and _AUTHOR.match(block)):
            yield block
