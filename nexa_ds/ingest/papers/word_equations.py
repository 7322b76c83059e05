"""Word's equations (Office Math) as LaTeX. Letters and signs stay Unicode, as they do from MathML."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from nexa_ds.ingest.papers.elements import tag_of
from nexa_ds.ingest.papers.word_tree import attribute, child, is_on

_FORMS = {
    "f": r"\frac{%(num)s}{%(den)s}",
    "sSub": "%(base)s_{%(sub)s}",
    "sSup": "%(base)s^{%(sup)s}",
    "sSubSup": "%(base)s_{%(sub)s}^{%(sup)s}",
    "sPre": "{}_{%(sub)s}^{%(sup)s}%(e)s",
    "limLow": r"\underset{%(lim)s}{%(e)s}",
    "limUpp": r"\overset{%(lim)s}{%(e)s}",
    "func": "%(fName)s %(e)s",
    "box": "%(e)s",
    "borderBox": r"\boxed{%(e)s}",
}
STRUCTURES = {*_FORMS, "rad", "nary", "d", "m", "eqArr", "acc", "bar", "groupChr", "phant"}
ARGUMENTS = {"e", "num", "den", "sub", "sup", "lim", "fName", "deg"}
_OPERATORS = {"∑": r"\sum", "∏": r"\prod", "∫": r"\int", "∬": r"\iint", "∭": r"\iiint", "∮": r"\oint"}
_ACCENTS = {"\u0302": "hat", "\u0303": "tilde", "\u0304": "bar", "\u0305": "bar", "\u0307": "dot", "\u0308": "ddot"}
_ACCENTS |= {"\u20d7": "vec", "\u030c": "check", "⏞": "overbrace", "⏟": "underbrace"}
_ALPHABETS = {"double-struck": "mathbb", "script": "mathcal", "fraktur": "mathfrak"}
_SIGNS = str.maketrans({sign: "\\" + sign for sign in "{}%#$_"} | {"−": "-", "\\": r"\backslash "})
_FUNCTION = re.compile(r"(arc)?(sin|cos|tan)|sinh|cosh|tanh|cot|sec|csc|exp|log|ln|lim|max|min|det")


def math_run(run: Any, text: str) -> str:
    """The LaTeX for the `text` of one of an equation's runs."""
    text = re.sub("[\u2061-\u2063\u200b]", "", text).translate(_SIGNS)
    if _FUNCTION.fullmatch(text) and attribute(child(run, "rPr/sty")) == "p":
        return f"\\{text} "
    if alphabet := _ALPHABETS.get(attribute(child(run, "rPr/scr"))):
        return re.sub(r"(?<![\\a-z])[A-Za-z]+", rf"\\{alphabet}{{\g<0>}}", text)
    return rf"\text{{{text}}}" if text and is_on(child(run, "rPr/nor")) else text


def structure(element: Any, render: Callable[[Any], str]) -> str:
    """The LaTeX for one of `STRUCTURES`. `render` gives that of each part."""
    tag = tag_of(element)
    settings = child(element, tag + "Pr")
    if tag == "m":
        rows = [" & ".join(map(render, row.iterfind("{*}e"))) for row in element.iterfind("{*}mr")]
        return _environment("matrix", rows)
    rendered = [(tag_of(one), render(one).strip()) for one in element if one is not settings]
    items = [text for _, text in rendered if text]
    if child(settings, "ctrlPr/del") is not None:  # a tracked deletion, which may have spared the content
        return " ".join(items)
    if tag == "eqArr":
        return _environment("aligned", items)
    if tag == "d":
        defaults = {"begChr": "(", "sepChr": "|", "endChr": ")"}
        left, middle, right = (attribute(child(settings, key), default=sign) for key, sign in defaults.items())
        return left.translate(_SIGNS) + middle.join(items) + right.translate(_SIGNS)
    parts = defaultdict(str, rendered)
    strays = "".join(text for name, text in rendered if name not in ARGUMENTS)
    return _with_arguments(tag, settings, parts) + strays


def _with_arguments(tag: str, settings: Any, parts: dict[str, str]) -> str:
    body, sign = parts["e"], attribute(child(settings, "chr"))
    is_above = tag == "acc" or attribute(child(settings, "pos")) == "top"
    if tag == "f" and attribute(child(settings, "type")) == "noBar":
        return rf"{{{parts['num']} \atop {parts['den']}}}"
    if tag == "rad":
        has_degree = parts["deg"] and not is_on(child(settings, "degHide"))
        return rf"\sqrt[{parts['deg']}]{{{body}}}" if has_degree else rf"\sqrt{{{body}}}"
    if tag == "nary":
        limits = "".join(f"{mark}{{{parts[name]}}}" for name, mark in (("sub", "_"), ("sup", "^")) if parts[name])
        return f"{_OPERATORS.get(sign or '∫', sign)}{limits} {body}"
    if tag == "bar":
        return rf"\overline{{{body}}}" if is_above else rf"\underline{{{body}}}"
    if tag in ("acc", "groupChr"):
        sign = sign or ("\u0302" if tag == "acc" else "⏟")
        if sign in _ACCENTS:
            return rf"\{_ACCENTS[sign]}{{{body}}}"
        return rf"\overset{{{sign}}}{{{body}}}" if is_above else rf"\underset{{{sign}}}{{{body}}}"
    if tag == "phant":
        show = child(settings, "show")
        return body if show is None or is_on(show) else rf"\phantom{{{body}}}"
    parts["base"] = body if re.fullmatch(r".|[\d.]+|\\[a-z]+|\([^()]*\)", body) else f"{{{body}}}"
    return _FORMS[tag] % parts


def _environment(name: str, rows: list[str]) -> str:
    return rf"\begin{{{name}}}" + r" \\ ".join(rows) + rf"\end{{{name}}}"
