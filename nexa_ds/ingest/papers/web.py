"""The article in an HTML page, without its navigation, scripts and reference list."""

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import webencodings
from lxml import etree

from nexa_ds.errors import InputError
from nexa_ds.ingest.papers.elements import SEAM, all_text, flowing, names, picture, tag_of
from nexa_ds.ingest.papers.markup import Markup, delimited, heading_line, script_height
from nexa_ds.ingest.papers.mathml import bare_formula
from nexa_ds.ingest.papers.text import too_large, whole_text
from nexa_ds.ingest.streams import MAX_RECORD_CHARS, Record

_FURNITURE = re.compile(
    r"(?i)(^|\s)(references?|ref-?list|(ltx_)?bibliography|doc-bibliography|navigation|navbox|navbar|menu|\S*dropdown"
    r"|catlinks|sidebar|toc|banner|breadcrumbs?|cookie\S*|contentinfo|mw-editsection|noprint|thumbnail-table"
    r"|headerlink|katex-html|MathJax_(Preview|Error)|ltx_authors)(\s|$)"
)
_OF_A_FORMULA = re.compile(r"(?i)math|formula|equation|\b(la)?tex\b")
_ALSO_OF_CONTENT = names("sidebar menu navigation banner toc")  # a section's subject, or what a page's frame has
_TABLE_ROLES = {"table": "table", "rowgroup": "tbody", "row": "tr"}
_TABLE_ROLES |= {"cell": "td", "columnheader": "th", "rowheader": "th"}
_HEAD_BYTES = 2**16  # in which a page's encoding is looked for


class _Html(Markup):
    skipped = names(
        "head script style noscript template nav footer button select textarea input iframe canvas dialog audio video "
        "link meta area rp"
    )
    blocks = names(
        "p div aside section article header main ul ol dl dt dd tr caption figure figcaption blockquote address "
        "center details summary fieldset form"
    )
    styles = names("b i u em strong small big tt font nobr wbr mark span source")
    phrases = names("abbr acronym bdi bdo cite code data dfn ins kbd label output picture q ruby rt samp time var")

    def __init__(self, most_prose: float) -> None:
        super().__init__()
        self._most_prose = most_prose

    def is_hidden(self, element: Any) -> bool:
        hiding = r"(?i)display *: *none" + ("|visibility *: *hidden" if tag_of(element) == "span" else "")
        is_hidden = element.get("hidden") is not None or re.search(hiding, element.get("style", ""))
        # Wikipedia hides its MathML behind an image, and journals hide a table until its thumbnail is clicked.
        return bool(is_hidden) and not element.xpath(".//math | descendant-or-self::table//th")

    def render(self, element: Any) -> str:
        tag = tag_of(element)
        if not tag:
            return ""
        classes, style = element.get("class", ""), element.get("style", "")
        if re.fullmatch("h[1-6]", tag):
            return heading_line(int(tag[1]), self.line(element))
        if tag == "script" and element.get("type", "").startswith("math/tex"):
            return delimited(bare_formula(element.text or ""), "display" in element.get("type"))
        if tag == "script" and element.get("type", "").startswith("math/mml"):
            return self.inside(etree.HTML(f"<body>{element.text or ''}", etree.HTMLParser(no_network=True))[0])
        if self.is_hidden(element) or _is_furniture(element, self._most_prose):
            return SEAM
        if tag == "button" and self.is_in_a_sentence(element):  # it opens a citation or a figure
            return SEAM + self.inside(element) + SEAM
        if tag == "footer" and element.xpath("ancestor::figure | ancestor::blockquote"):
            return f"\n\n{self.inside(element)}\n\n"
        if tag in ("d-math", "dt-math"):
            return delimited(bare_formula(all_text(element)), element.get("block") is not None)
        if tag == "mjx-container" or re.match(r"MathJax(_CHTML|_SVG)?(_Display)?\b", classes):
            return self._typeset(element)
        if tag in ("img", "svg", "object"):
            return self._image(element)
        if tag == "table" and _is_for_layout(element):
            return f"\n\n{self.inside(element)}\n\n"
        if tag in ("td", "th"):  # of a table for layout
            return f" {self.inside(element)} "
        if "line-through" in style:
            return self.struck(element)
        if tag in ("span", "a") and (height := script_height(f"{classes};{style}")):
            return self.script(element, is_raised=height > 0)
        if tag == "span" and classes:  # a style sheet may do anything with it
            return SEAM + self.styled(element) + SEAM
        return super().render(element)

    def _typeset(self, element: Any) -> str:
        """What MathJax has drawn. Its source follows it, or is within it for screen readers."""
        if element.xpath("(. | ..)/following-sibling::*[position() < 3][starts-with(@type, 'math/')]"):
            return ""
        math = element.find(".//math")
        return picture() if math is None else self.render(math)

    def _image(self, element: Any) -> str:
        parent, alt = element.getparent(), flowing(element.get("alt")).strip()
        if element.xpath("../*[contains(@class, 'mathml')]/math") or element.get("aria-hidden") == "true":
            return SEAM
        is_formula = _OF_A_FORMULA.search(f"{element.get('class', '')} {parent.get('class', '')}")
        if re.search(r"\\[a-zA-Z]", alt) or (is_formula and re.search(r"[=^_$]", alt)):
            return delimited(bare_formula(alt), is_displayed=False)
        if not is_formula and not self.is_in_a_sentence(element):
            return SEAM
        return alt if len(alt) == 1 and not alt.isdigit() else picture()


def _is_furniture(element: Any, most_prose: float) -> bool:
    tag = tag_of(element)
    if tag == "aside" and not element.xpath("ancestor::article"):
        return True
    labels = " ".join(element.get(name, "") for name in ("class", "id", "role"))
    found = _FURNITURE.search(labels)
    if found and found[2].lower() == "reference":  # Sphinx calls any link so, and a section may have that title
        return tag not in ("a", "span") and not element.xpath(".//h1 | .//h2 | .//h3 | .//h4 | .//h5 | .//h6")
    if found and found[2].lower() in _ALSO_OF_CONTENT:
        is_a_subject = tag == "section" and labels.count(found[2]) == 1 and element.get("id") == found[2]
        return tag != "a" and not is_a_subject and _prose_length(element) <= most_prose
    return bool(found) and (tag != "a" or "headerlink" in labels)


def _is_for_layout(table: Any) -> bool:
    """Whether a table only places a page's parts, an equation beside its number, or code beside its lines' numbers."""
    if table.xpath("(tr | */tr)/th"):
        return False
    if table.get("role") == "presentation" or re.search("equation|formula", table.get("class", "")):
        return True
    is_a_frame = table.xpath(".//table") and not table.xpath("(tr | */tr)/td[2]")
    return bool(is_a_frame or table.xpath(".//h1 | .//h2 | .//h3 | .//pre | .//td[string-length() > 3000]"))


def _declared_encoding(page: bytes) -> str | None:
    """The encoding that a page states, unless its bytes show that it was since saved in a form of Unicode."""
    is_utf8 = not page.isascii() and page.decode(errors="ignore").encode() == page
    if is_utf8 or page.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")) or b"\0" in page[:_HEAD_BYTES]:
        return None
    head = etree.fromstring(b"<html>" + page[:_HEAD_BYTES], etree.HTMLParser(encoding="latin1"))
    labels = head.xpath("//meta/@charset")
    labels += re.findall(r"(?i)charset\s*=\W*([\w-]+)", " ".join(head.xpath("//meta[@http-equiv]/@content")))
    labels += re.findall(r"^<\?xml[^>]*encoding=.([\w-]+)", page[:100].decode("latin1"))
    encoding = next(filter(None, map(webencodings.lookup, labels)), None)  # with a browser's meaning of each label
    if encoding is None or encoding.name.startswith(("utf-", "replacement", "x-user")):
        return None
    return str(encoding.codec_info.name)


def read_html(stream: Any, path: Path, encoding: str | None, notify: Callable[[str], None]) -> Record:
    """Return the text of the page's <article> or <main>, or else of its body."""
    content = stream.read(MAX_RECORD_CHARS + 1)
    if len(content) > MAX_RECORD_CHARS:
        raise too_large(path, MAX_RECORD_CHARS, "bytes")
    encoding = encoding or _declared_encoding(content)
    text = whole_text(io.BufferedReader(io.BytesIO(content)), path, encoding, notify)
    parser = etree.HTMLParser(encoding="utf-8", no_network=True, huge_tree=True)
    try:
        root = etree.fromstring(re.sub(r"(?i)</(body|html)\s*>", "", text).encode(), parser)  # else it ends there
    except UnicodeEncodeError:
        raise InputError(
            f"{path} is not valid {encoding or 'UTF-8'}. If it has another encoding, pass --encoding."
        ) from None
    if fatal := parser.error_log.filter_from_fatals():
        raise InputError(f"{path} is not readable HTML ({fatal[0].message.strip()}). Save it again.")
    if root is None:
        return Record(1, "")
    for part in root.xpath("//*[@role='table'][not(.//table)]/descendant-or-self::*[self::div or self::span][@role]"):
        part.tag = _TABLE_ROLES.get(part.get("role"), part.tag)
        part.attrib.update({span: part.get(f"aria-{span}", "1") for span in ("rowspan", "colspan")})
    marked = root.xpath("//article[not(ancestor::article)]") + root.xpath("//main | //*[@role='main']")
    most = 0.6 * _prose_length(root)  # a comment or a teaser is an article too
    parts = [part for part in marked if _prose_length(part) > most][:1] or root.xpath("body")
    page = _Html(most)
    title = flowing(root.xpath("string(//meta[@name='citation_title']/@content)")).strip()
    title = title or page.line(next(iter(root.xpath("//h1") or root.xpath("head/title")), None))
    has_title = any(part.xpath(".//h1") for part in parts)
    return page.record(1, heading_line(1, "" if has_title else title), *map(page.inside, parts))


def _prose_length(element: Any) -> int:
    outside = "ancestor::script or ancestor::style or ancestor::nav or ancestor::a or ancestor::head"
    return sum(len(text.strip()) for text in element.xpath(f".//text()[not({outside})]"))
