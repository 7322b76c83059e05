"""The article in an HTML page, without its navigation, scripts and reference list."""

import re
from pathlib import Path
from typing import Any

from lxml import etree

from nexa_ds.errors import InputError
from nexa_ds.ingest.papers.markup import Markup, bare_formula, delimited, heading_line, tag_of
from nexa_ds.ingest.papers.text import REFERENCES

_FURNITURE = re.compile(
    r"(?i)(^|\s)(references?|ref-?list|(ltx_)?bibliography|doc-bibliography|navigation|navbox|navbar|menu|\S*dropdown|catlinks|sidebar|toc|banner"
    r"|breadcrumbs?|cookie\S*|contentinfo|mw-editsection|noprint|headerlink|katex-html|MathJax_Preview|ltx_authors)(\s|$)"
)


class _Html(Markup):
    skipped = frozenset(
        "head script style noscript template nav footer button select textarea iframe svg canvas dialog".split()
    )
    blocks = frozenset(
        "p div aside section article header ul ol dl dt dd table caption figure figcaption blockquote".split()
    )

    def __init__(self) -> None:
        super().__init__()
        self._references_level = 0  # of the heading, while inside a reference list

    def inside(self, element: Any) -> str:
        if self._references_level:
            element.text = None
        return super().inside(element)

    def render(self, element: Any) -> str:
        text = self._render(element)
        if self._references_level:
            element.tail = None
        return text

    def _render(self, element: Any) -> str:
        tag = tag_of(element)
        if not tag:
            return ""
        if re.fullmatch("h[1-6]", tag):
            level = int(tag[1])
            if self._references_level < level and self._references_level:
                return ""
            self._references_level = 0
            title = self.line(element)
            self._references_level = level if REFERENCES.fullmatch(title) else 0
            return "" if self._references_level else heading_line(level, title)
        if self._references_level:
            return self.inside(element)
        if tag == "script" and element.get("type", "").startswith("math/tex"):
            return delimited(bare_formula(element.text or ""), "display" in element.get("type"))
        names = " ".join(element.get(name, "") for name in ("class", "id", "role"))
        is_hidden = element.get("hidden") is not None or re.search(r"display: ?none", element.get("style", ""))
        if is_hidden and not element.xpath(".//math"):  # Wikipedia hides its MathML behind an image
            return ""
        if _FURNITURE.search(names) and (tag != "a" or "headerlink" in names):  # Sphinx calls any link a reference
            return ""
        if tag == "aside" and not element.xpath("ancestor::article"):
            return ""
        if tag in ("d-math", "dt-math"):
            return delimited(bare_formula("".join(element.itertext())), element.get("block") is not None)
        if tag == "tr" and any(tag_of(inner) in ("h1", "h2", "h3") for inner in element.iter()):  # a table for layout
            return self.inside(element)
        return super().render(element)


def read_html(text: str, path: Path) -> str:
    """Return the text of the page's <article> or <main>, or else of its body."""
    parser = etree.HTMLParser(encoding="utf-8", no_network=True, huge_tree=True)
    try:
        root = etree.fromstring(re.sub(r"(?i)</(body|html)\s*>", "", text).encode(), parser)  # else it ends there
    except UnicodeEncodeError:
        raise InputError(f"{path} is not valid UTF-8. If it has another encoding, pass --encoding.") from None
    if fatal := parser.error_log.filter_from_fatals():
        raise InputError(f"{path} is not readable HTML ({fatal[0].message.strip()}). Save it again.")
    if root is None:
        return ""
    marked = root.xpath("//article[not(ancestor::article)]") + root.xpath("//main | //*[@role='main']")
    most = 0.6 * _prose_length(root)  # a comment or a teaser is an article too
    parts = [part for part in marked if _prose_length(part) > most][:1] or root.xpath("body")
    page = _Html()
    title = page.line(next(iter(root.xpath("//h1") or root.xpath("head/title")), None))
    has_title = any(part.xpath(".//h1") for part in parts)
    return page.text(heading_line(1, title * (not has_title)), *map(page.inside, parts))


def _prose_length(element: Any) -> int:
    outside = "ancestor::script or ancestor::style or ancestor::nav or ancestor::a or ancestor::head"
    return sum(len(text.strip()) for text in element.xpath(f".//text()[not({outside})]"))
