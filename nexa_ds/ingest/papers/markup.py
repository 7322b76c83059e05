"""The text of a JATS or HTML tree. The two share their tables, scripts and formulas, and differ in tag names."""

import re
from typing import Any

from nexa_ds.ingest.papers.text import fenced, kept_as_is, tidied

_FORMS = {
    "mfrac": r"\frac{%s}{%s}",
    "msub": "%s_{%s}",
    "munder": "%s_{%s}",
    "msup": "%s^{%s}",
    "mover": "%s^{%s}",
    "msubsup": "%s_{%s}^{%s}",
    "munderover": "%s_{%s}^{%s}",
}
_ACCENTS = {"^": "hat", "ˆ": "hat", "¯": "bar", "‾": "bar", "~": "tilde", "˜": "tilde", "→": "vec", "˙": "dot"}
_SIGNS = {"{": r"\{", "}": r"\}", "%": r"\%", "−": "-", "∑": r"\sum ", "∏": r"\prod ", "∫": r"\int "}
_INVISIBLE = "\u2061\u2062\u2063\u200b"


class Markup:
    """Renders elements. A subclass names the tags that are `skipped` or `blocks`, and handles its own."""

    skipped: frozenset[str] = frozenset()
    blocks: frozenset[str] = frozenset()

    def __init__(self) -> None:
        self.verbatim: list[str] = []

    def text(self, *pieces: str) -> str:
        """Finish rendered pieces as one document."""
        return tidied("\n\n".join(pieces), self.verbatim)

    def inside(self, element: Any) -> str:
        parts = [_flowing(element.text)]
        for child in element:
            parts += [self.render(child), _flowing(child.tail)]
        return "".join(parts)

    def line(self, element: Any) -> str:
        return "" if element is None else " ".join(self.inside(element).split())

    def render(self, element: Any) -> str:
        tag = tag_of(element)
        if not tag or tag in self.skipped:
            return ""
        if tag in ("sub", "sup"):
            return f"{'_' if tag == 'sub' else '^'}{{{inner}}}" if (inner := self.line(element)) else ""
        if tag in ("math", "tex-math", "inline-formula", "disp-formula") and (latex := _formula(element)):
            return delimited(latex, tag == "disp-formula" or element.get("display") == "block")
        if tag in ("pre", "preformat"):
            return f"\n\n{kept_as_is(fenced(''.join(element.itertext())), self.verbatim)}\n\n"
        if tag == "tr":
            return " | ".join(self.line(cell) for cell in element if tag_of(cell) in ("td", "th")).strip(" |") + "\n"
        if tag in ("li", "list-item"):
            return f"- {self.inside(element).strip()}\n"
        if tag in ("br", "break"):
            return "\n"
        return f"\n\n{self.inside(element)}\n\n" if tag in self.blocks else self.inside(element)


def _flowing(text: str | None) -> str:
    return re.sub(r"\s+", " ", text) if text else ""


def delimited(latex: str, is_displayed: bool) -> str:
    if re.match(r"\\begin\{(equation|eqnarray|align|gather|multline)\*?\}", latex):
        return f"\n{latex}\n"
    return f"\n$${latex}$$\n" if is_displayed else f"${latex}$"


def heading_line(level: int, title: str) -> str:
    return f"\n\n{'#' * min(level, 6)} {title}\n\n" if title else ""


def tag_of(element: Any) -> str:
    """An element's name without its namespace or prefix, or "" for a comment."""
    return re.sub(r".*[}:]", "", element.tag) if isinstance(element.tag, str) else ""


def _formula(element: Any) -> str:
    """The LaTeX that an element carries, or else its MathML translated. "" if it has neither."""
    for inner in element.iter():
        if tag_of(inner) == "tex-math" or (
            tag_of(inner) == "annotation" and "tex" in inner.get("encoding", "").lower()
        ):
            return bare_formula("".join(inner.itertext()))
    math = next((inner for inner in element.iter() if tag_of(inner) == "math"), None)
    if math is None:
        return ""
    return bare_formula(math.get("alttext", "") if "\\" in math.get("alttext", "") else _translated(math))


def bare_formula(latex: str) -> str:
    """Publishers wrap each formula in a whole document."""
    latex = latex.rpartition(r"\begin{document}")[2].partition(r"\end{document}")[0].strip()
    return " ".join(re.sub(r"^(\$+|\\[\[(])|(\$+|\\[\])])$", "", latex).split())


def _translated(element: Any) -> str:
    tag = tag_of(element)
    if tag in ("mi", "mn", "mo", "mtext", "ms"):
        text = "".join(element.itertext()).strip().strip(_INVISIBLE)
        if len(text) > 1 and tag in ("mi", "mtext"):
            return f"\\{'mathrm' if tag == 'mi' else 'text'}{{{text}}}"
        return _SIGNS.get(text, text)
    if tag in ("", "annotation", "annotation-xml", "mphantom"):
        return ""
    parts = [_translated(child) for child in element if tag_of(child)]
    if tag == "mover" and len(parts) == 2 and parts[1] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1]]}{{{parts[0]}}}"
    if tag in _FORMS and len(parts) == _FORMS[tag].count("%s"):
        return _FORMS[tag] % tuple(parts)
    if tag == "mroot" and len(parts) == 2:
        return f"\\sqrt[{parts[1]}]{{{parts[0]}}}"
    if tag == "mfenced":
        opening, closing = (_SIGNS.get(sign, sign) for sign in (element.get("open", "("), element.get("close", ")")))
        return opening + element.get("separators", ",")[:1].join(parts) + closing
    if tag == "mtable" and len(parts) > 1:
        return r"\begin{matrix}" + r" \\ ".join(parts) + r"\end{matrix}"
    return f"\\sqrt{{{''.join(parts)}}}" if tag == "msqrt" else (" & " if tag == "mtr" else "").join(parts)
