"""Formulas in XML and HTML, as LaTeX."""

import re
from typing import Any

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


def _tag(element: Any) -> str:
    """An element's name without its namespace or prefix, or "" for a comment."""
    return re.sub(r".*[}:]", "", element.tag) if isinstance(element.tag, str) else ""


def _formula(element: Any) -> str:
    """The LaTeX that an element carries, or else its MathML translated. "" if it has neither."""
    for inner in element.iter():
        if _tag(inner) == "tex-math" or (_tag(inner) == "annotation" and "tex" in inner.get("encoding", "").lower()):
            return _bare("".join(inner.itertext()))
    math = next((inner for inner in element.iter() if _tag(inner) == "math"), None)
    if math is None:
        return ""
    return _bare(math.get("alttext", "") if "\\" in math.get("alttext", "") else _translated(math))


def _bare(latex: str) -> str:
    """Publishers wrap each formula in a whole document."""
    latex = latex.rpartition(r"\begin{document}")[2].partition(r"\end{document}")[0].strip()
    return " ".join(re.sub(r"^(\$+|\\[\[(])|(\$+|\\[\])])$", "", latex).split())


def _translated(element: Any) -> str:
    tag = _tag(element)
    if tag in ("mi", "mn", "mo", "mtext", "ms"):
        text = "".join(element.itertext()).strip().strip(_INVISIBLE)
        if len(text) > 1 and tag in ("mi", "mtext"):
            return f"\\{'mathrm' if tag == 'mi' else 'text'}{{{text}}}"
        return _SIGNS.get(text, text)
    if tag in ("", "annotation", "annotation-xml", "mphantom"):
        return ""
    parts = [_translated(child) for child in element if _tag(child)]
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
