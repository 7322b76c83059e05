"""TEI, as GROBID makes it of a PDF."""

import re
from typing import Any

from nexa_ds.ingest.papers.elements import SEAM, doubted, names, picture, tag_of
from nexa_ds.ingest.papers.markup import Markup, captioned, delimited, heading_line
from nexa_ds.ingest.papers.mathml import bare_formula
from nexa_ds.ingest.streams import Record

_LEFT_OUT = names("references acknowledgement acknowledgment")  # as types of <div>


class _Tei(Markup):
    skipped = names("listBibl listOrg biblStruct fw pb")
    blocks = names("p div list l lg ab quote")
    styles = names("hi emph")
    phrases = names("rs seg term name persName orgName placeName date num measure title foreign q ptr label bibl")

    def render(self, element: Any) -> str:
        tag = tag_of(element)
        if tag == "div" and element.get("type") in _LEFT_OUT:
            return ""
        if tag == "head":  # GROBID's sections lie side by side, and only their numbers show their depth
            depth = len(re.findall(r"\w+", element.get("n", ""))) or 1
            return heading_line(1 + depth, self.line(element))
        if tag == "figure":
            return self._figure(element)
        if tag == "formula":
            return self._formula(element)
        if tag == "graphic":
            return picture() if self.is_in_a_sentence(element) else SEAM
        if tag == "note":
            return f"\n\n{element.get('n', '')} {self.line(element)}\n\n"
        if tag == "s":  # a sentence
            return self.inside(element) + " "
        return super().render(element)

    def _figure(self, element: Any) -> str:
        head, caption = (self.line(element.find("{*}" + name)) for name in ("head", "figDesc"))
        rest = "".join(self.render(child) for child in element if tag_of(child) not in ("head", "label", "figDesc"))
        is_repeated = re.sub(r"\W", "", caption).startswith(re.sub(r"\W", "", head))
        return captioned("" if is_repeated else head, caption, rest)

    def _formula(self, element: Any) -> str:
        """GROBID gives the signs as they stand in the PDF, which are no LaTeX."""
        for label in element.findall("{*}label"):
            label.tag = "fw"
        text, is_displayed = self.line(element), not self.is_in_a_sentence(element)
        if element.get("notation", "").lower().endswith("tex"):
            return delimited(bare_formula(text), is_displayed)
        if text and element.find(".//{*}math") is None:
            text = doubted("formula as loose signs", text)
        return f"\n\n{text}\n\n" if is_displayed else SEAM + text + SEAM


def tei_record(document: Any) -> Record:
    tei = _Tei()
    title = tei.line(document.find("{*}teiHeader//{*}titleStmt/{*}title"))
    abstract = "".join(map(tei.inside, document.findall("{*}teiHeader//{*}abstract")))
    opening = [heading_line(1, title), heading_line(2, "Abstract" if abstract.strip() else ""), abstract]
    return tei.record(document.sourceline, *opening, *map(tei.inside, document.findall("{*}text/*")))
