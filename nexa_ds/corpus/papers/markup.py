"""The text of a JATS or HTML tree. The two share their tables, scripts and formulas, and differ in tag names."""

import re
from typing import Any

from nexa_ds.corpus.papers.mathml import _formula, _tag
from nexa_ds.corpus.papers.text import _fenced, _kept_as_is, _tidied


class _Markup:
    """Renders elements. A subclass names the tags that are `skipped` or `blocks`, and handles its own."""

    skipped: frozenset[str] = frozenset()
    blocks: frozenset[str] = frozenset()

    def __init__(self) -> None:
        self.verbatim: list[str] = []

    def text(self, *pieces: str) -> str:
        """Finish rendered pieces as one document."""
        return _tidied("\n\n".join(pieces), self.verbatim)

    def inside(self, element: Any) -> str:
        parts = [_flowing(element.text)]
        for child in element:
            parts += [self.render(child), _flowing(child.tail)]
        return "".join(parts)

    def line(self, element: Any) -> str:
        return "" if element is None else " ".join(self.inside(element).split())

    def render(self, element: Any) -> str:
        tag = _tag(element)
        if not tag or tag in self.skipped:
            return ""
        if tag in ("sub", "sup"):
            return f"{'_' if tag == 'sub' else '^'}{{{inner}}}" if (inner := self.line(element)) else ""
        if tag in ("math", "tex-math", "inline-formula", "disp-formula") and (latex := _formula(element)):
            return _delimited(latex, tag == "disp-formula" or element.get("display") == "block")
        if tag in ("pre", "preformat"):
            return f"\n\n{_kept_as_is(_fenced(''.join(element.itertext())), self.verbatim)}\n\n"
        if tag == "tr":
            return " | ".join(self.line(cell) for cell in element if _tag(cell) in ("td", "th")).strip(" |") + "\n"
        if tag in ("li", "list-item"):
            return f"- {self.inside(element).strip()}\n"
        if tag in ("br", "break"):
            return "\n"
        return f"\n\n{self.inside(element)}\n\n" if tag in self.blocks else self.inside(element)


def _flowing(text: str | None) -> str:
    return re.sub(r"\s+", " ", text) if text else ""


def _delimited(latex: str, is_displayed: bool) -> str:
    if re.match(r"\\begin\{(equation|eqnarray|align|gather|multline)\*?\}", latex):
        return f"\n{latex}\n"
    return f"\n$${latex}$$\n" if is_displayed else f"${latex}$"


def _heading(level: int, title: str) -> str:
    return f"\n\n{'#' * min(level, 6)} {title}\n\n" if title else ""
