"""JATS (PubMed Central's and publishers' XML) and PubMed's own, read as a stream of articles."""

import html.entities
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lxml import etree

from nexa_ds.errors import InputError
from nexa_ds.ingest.papers.markup import Markup, heading_line, tag_of
from nexa_ds.ingest.papers.text import REFERENCES, too_large
from nexa_ds.ingest.streams import MAX_RECORD_CHARS, Record, Unusable

_ARTICLES = ("{*}article", "PubmedArticle", "PubmedBookArticle")
_FLOATS = ("fig", "fig-group", "table-wrap", "fn", "boxed-text", "supplementary-material")
_BLOCK_BYTES = 2**16


class _Jats(Markup):
    skipped = frozenset(
        "ref-list object-id graphic inline-graphic media alt-text permissions attrib sec-meta contrib-group "
        "element-citation CopyrightInformation".split()
    )
    blocks = frozenset(
        "p sec app abstract list table table-wrap-foot def-item disp-quote disp-formula boxed-text statement".split()
    )

    def render(self, element: Any) -> str:
        tag = tag_of(element)
        if tag in ("sec", "app") and REFERENCES.fullmatch(self.line(element.find("{*}title"))):
            return ""
        if tag == "title":
            if tag_of(element.getparent()) not in ("sec", "app"):
                return f" {self.line(element)} " if self.line(element).lower() != "abstract" else ""
            return heading_line(
                1 + sum(tag_of(outer) in ("sec", "app", "abstract") for outer in element.iterancestors()),
                self.line(element),
            )
        if tag == "label":
            return "" if tag_of(element.getparent()) in ("sec", "app", "list-item") else f"{self.line(element)} "
        if tag in ("fig", "table-wrap", "supplementary-material"):
            label, caption = (self.line(element.find("{*}" + name)) for name in ("label", "caption"))
            rest = "".join(self.render(child) for child in element if tag_of(child) not in ("label", "caption"))
            return f"\n\n{label.rstrip('.:') + ': ' if label and caption else ''}{caption}\n\n{rest}\n\n"
        if tag == "p" and (floats := [child for child in element if tag_of(child) in _FLOATS]):
            after = "".join(map(self.render, floats))  # so that no sentence is cut in two
            for child in floats:
                child.clear(keep_tail=True)
                child.tag = "media"
            return super().render(element) + after
        if tag == "fn":
            return f"\n\n{self.line(element)}\n\n"
        if tag == "AbstractText":
            label = element.get("Label", "").capitalize()
            return f"\n\n{label}{': ' * bool(label)}{self.inside(element)}\n\n"
        return super().render(element) + (" " if tag == "term" else "")


def read_xml(stream: Any, path: Path, notify: Callable[[str], None]) -> Iterator[Record]:
    """Yield each article's text. No DTD or external entity is ever loaded."""
    parser = etree.XMLPullParser(tag=_ARTICLES, resolve_entities=False, load_dtd=False, no_network=True)
    pending, has_any, unknown = 0, False, set[str]()
    try:
        while True:
            block = stream.read(_BLOCK_BYTES)
            root = parser.feed(block) if block else parser.close()
            if (pending := pending + len(block)) > MAX_RECORD_CHARS:
                raise too_large(path, MAX_RECORD_CHARS, "bytes an article")
            for _, article in parser.read_events():
                if (
                    article.find("{*}front") is None
                    and article.find("{*}body") is None
                    and tag_of(article) == "article"
                ):
                    continue
                unknown |= _spell_entities(article)
                yield Record(article.sourceline, _text_of(article))
                pending, has_any = 0, True
                article.clear()
                while article.getparent() is not None and article.getprevious() is not None:
                    del article.getparent()[0]
            if not block:
                break
    except etree.XMLSyntaxError as error:
        raise InputError(f"{path} is not well-formed XML ({error.msg}). Repair it, or fetch it again.") from None
    if unknown:
        notify(f"{path}: left out the entities {', '.join(sorted(unknown)[:5])}, which stand for text from elsewhere.")
    if not has_any:
        raise Unusable(f"it is XML of another kind than JATS or PubMed, with the root <{tag_of(root)}>")


def _spell_entities(article: Any) -> set[str]:
    """Replace the entities that name a character, or plain text in the file's own DTD. Returns the other names."""
    unknown, own = set(), article.getroottree().docinfo.internalDTD
    entities = list(article.iter(etree.Entity))
    declared = {one.name: one.content or "&" for one in own.iterentities()} if entities and own else {}
    for entity in entities:
        text = declared.get(entity.name) or html.entities.html5.get(entity.name + ";", "&")
        if "&" in text or len(text) > 1000:
            text = ""
            unknown.add(entity.name)
        entity.tail = text + (entity.tail or "")
    etree.strip_elements(article, etree.Entity, with_tail=False)
    return unknown


def _text_of(article: Any) -> str:
    jats = _Jats()
    if tag_of(article) == "article":
        title = article.find("{*}front//{*}title-group/{*}article-title")
        abstracts = article.findall("{*}front//{*}abstract")
        places = ("body", "back/{*}sec", "back/{*}app-group", "back/{*}fn-group", "floats-group", "floats-wrap")
        rest = [part for place in places for part in article.findall("{*}" + place)]
    else:
        title, abstracts, rest = article.find(".//ArticleTitle"), article.findall(".//Abstract"), []
    opening = [heading_line(1, jats.line(title)), heading_line(2, ("Abstract" if abstracts else ""))]
    return jats.text(*opening, *map(jats.render, abstracts + rest))
