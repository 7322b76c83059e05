"""JATS (PubMed Central's and publishers' XML) and PubMed's own. A file of those, or of TEI, is a stream of articles."""

import html.entities
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lxml import etree

from nexa_ds.errors import InputError
from nexa_ds.ingest.papers.elements import SEAM, all_text, doubted, names, picture, tag_of, text_before
from nexa_ds.ingest.papers.markup import Markup, captioned, heading_line
from nexa_ds.ingest.papers.mathml import bare_formula
from nexa_ds.ingest.papers.tei import tei_record
from nexa_ds.ingest.papers.text import too_large
from nexa_ds.ingest.streams import MAX_RECORD_CHARS, Doubt, Record, Unusable

_ARTICLES = ("{*}article", "PubmedArticle", "PubmedBookArticle", "{*}TEI")
_FLOATS = ("fig", "fig-group", "table-wrap", "table-wrap-group", "fn", "boxed-text", "supplementary-material")
_FORMULAS = ("inline-formula", "disp-formula", "chem-struct")
_VERSIONS = ("tex-math", "math", "table", "array", "code", "preformat", "textual-form", "inline-graphic", "graphic")
_BLOCK_BYTES = 2**16


class _Jats(Markup):
    skipped = names(
        "ref-list object-id media alt-text long-desc permissions attrib sec-meta contrib-group element-citation "
        "index-term CopyrightInformation"
    )
    blocks = names(
        "p sec app abstract list table-wrap-foot def-item disp-quote boxed-text statement verse-line speech "
        "def-list disp-formula-group fn-group"
    )
    styles = names("italic bold underline overline sc monospace roman sans-serif styled-content fixed-case i b u")
    phrases = names(
        "named-content ext-link uri email abbrev target inline-supplementary-material related-article related-object "
        "mixed-citation citation funding-source award-id institution institution-wrap textual-form inline-formula "
        "chem-struct alternatives milestone-start milestone-end x DispFormula"
    )

    def render(self, element: Any) -> str:
        tag = tag_of(element)
        if tag == "alternatives" or tag in _FORMULAS:
            _keep_one_version(element)
        if tag in ("title", "label"):
            return self._title(element) if tag == "title" else self._label(element)
        if tag in ("fig", "table-wrap", "supplementary-material"):
            label, caption = (self.line(element.find("{*}" + name)) for name in ("label", "caption"))
            rest = "".join(self.render(child) for child in element if tag_of(child) not in ("label", "caption"))
            return captioned(label, caption, rest)
        if tag == "p" and (floats := [child for child in element if tag_of(child) in _FLOATS]):
            after = "".join(map(self.render, floats))  # so that no sentence is cut in two
            for child in floats:
                child.clear(keep_tail=True)
                child.tag = "media"
            return f"\n\n{self.inside(element)}\n\n{after}"
        if tag == "list-item" and re.search(r"\w", label := self.line(element.find("{*}label"))):
            return f"\n{label} " + self.inside(element).strip(f" \n{SEAM}") + SEAM  # the text may refer to the label
        if tag == "fn":
            return f"\n\n{self.line(element)}\n\n"
        if tag == "disp-formula":
            return f"\n{self.inside(element).strip(f' {SEAM}').strip()}\n"
        if tag == "tex-math":
            return self.formula(element, bare_formula(all_text(element)))
        if tag in ("graphic", "inline-graphic", "private-char"):
            return self._graphic(element)
        if tag == "code":
            is_inline = "\n" not in all_text(element) and self.is_in_a_sentence(element)
            return f"`{self.line(element)}`" if is_inline else self.code(element)
        if tag == "xref" and not len(element) and not element.text and re.search(r"\S\s+$", text_before(element)):
            return doubted("reference without its number")
        if tag == "AbstractText":
            label = element.get("Label", "")
            label = label.capitalize() if label.isupper() else label
            opening = "" if label in ("", "Unlabelled", "Unlabeled", "Unassigned") else f"{label}: "
            return f"\n\n{opening}{self.inside(element)}\n\n"
        return super().render(element)

    def _title(self, element: Any) -> str:
        title = self.line(element)
        if tag_of(element.getparent()) not in ("sec", "app"):
            return f" {title} " if title.lower() != "abstract" else ""
        depth = sum(tag_of(outer) in ("sec", "app", "abstract") for outer in element.iterancestors())
        return heading_line(1 + depth, title)

    def _label(self, element: Any) -> str:
        is_a_count = tag_of(element.getparent()) in ("sec", "app", "list-item", "disp-formula")
        return SEAM if is_a_count else f" {self.line(element)} "

    def _graphic(self, element: Any) -> str:
        owner = tag_of(next(outer for outer in element.iterancestors() if tag_of(outer) != "alternatives"))
        if owner == "table-wrap" and not element.xpath("..//*[local-name() = 'table']"):
            return doubted("table that is only a picture")
        if owner in ("fig", "table-wrap"):
            return SEAM
        if tag_of(element) != "graphic" or owner in _FORMULAS or self.is_in_a_sentence(element):
            return picture()
        return SEAM


def _keep_one_version(element: Any) -> None:
    """A formula or table may come as LaTeX, MathML, text and a picture at once. Keep the best."""
    present = {tag_of(child) for child in element if len(child) or child.text or "graphic" in tag_of(child)}
    best = next((tag for tag in _VERSIONS if tag in present), None)
    versions = [child for child in element if tag_of(child) in _VERSIONS]
    first = next((child for child in versions if tag_of(child) == best), None)
    for child in versions:
        is_repeat = tag_of(element) == "alternatives" and best != "table" and child is not first
        if tag_of(child) != best or is_repeat:
            child.tag = "media"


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
                entities = _spell_entities(article)
                record = tei_record(article) if tag_of(article) == "TEI" else _record(article)
                doubts = [
                    Doubt(f"unknown entity {one}", one) for one in entities for _ in range(record.value.count(one))
                ]
                yield record._replace(doubts=[*record.doubts, *doubts])
                unknown.update(entities)
                pending, has_any = 0, True
                article.clear()
                while article.getparent() is not None and article.getprevious() is not None:
                    del article.getparent()[0]
            if not block:
                break
    except etree.XMLSyntaxError as error:
        raise InputError(f"{path} is not well-formed XML ({error.msg}). Repair it, or fetch it again.") from None
    if unknown:
        notify(f"{path}: kept the entities {' '.join(sorted(unknown)[:5])} as written. Their text is elsewhere.")
    if not has_any:
        raise Unusable(f"it is XML of another kind than JATS, PubMed or TEI, with the root <{tag_of(root)}>")


def _spell_entities(article: Any) -> list[str]:
    """Replace the entities that name a character, or plain text in the file's own DTD. Return those that stay."""
    unknown, own = set(), article.getroottree().docinfo.internalDTD
    entities = list(article.iter(etree.Entity))
    declared = {one.name: one.content for one in own.iterentities()} if entities and own else {}
    for entity in entities:
        text = declared.get(entity.name) or html.entities.html5.get(entity.name + ";")
        if not text or re.search(r"&\S+;|<\w", text) or len(text) > 1000:
            text = entity.text
            unknown.add(text)
        entity.tail = text + (entity.tail or "")
    etree.strip_elements(article, etree.Entity, with_tail=False)
    return sorted(unknown)


def _record(article: Any) -> Record:
    jats = _Jats()
    if tag_of(article) == "article":
        titles = article.findall("{*}front//{*}title-group/{*}article-title")
        abstracts = article.findall("{*}front//{*}abstract")
        places: tuple[str, ...] = (
            "body",
            "back/{*}sec",
            "back/{*}app-group",
            "back/{*}fn-group",
            "floats-group",
            "floats-wrap",
        )
        rest = [part for place in places for part in article.findall("{*}" + place)]
    else:
        places = ("ArticleTitle", "VernacularTitle", "BookTitle")  # a chapter has the first and the last
        titles = [title for place in places for title in article.iter(place)]
        abstracts, rest = article.findall(".//Abstract"), []
    title = next(filter(None, map(jats.line, titles)), "")
    opening = [heading_line(1, title), heading_line(2, "Abstract" if abstracts else "")]
    return jats.record(article.sourceline, *opening, *map(jats.render, abstracts + rest))
