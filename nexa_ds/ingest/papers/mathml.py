"""MathML 3 as LaTeX. What has no form of its own here is written as a function of its children."""

import re
from typing import Any

from nexa_ds.ingest.papers.elements import all_text, doubted, flowing, names, picture, tag_of

_ROWS = names("math mrow mstyle mpadded merror mtd msrow mscarry")
_TOKENS = names("mi mn mo mtext ms ci cn csymbol cs")
_UNSEEN = names("mphantom maligngroup malignmark none annotation annotation-xml")
_FORMS = {
    "mfrac": r"\frac{%s}{%s}",
    "mroot": r"\sqrt[%s]{%s}",
    "mover": r"\overset{%s}{%s}",
}
_SCRIPTS = {"msub": "_", "munder": "_", "msup": "^", "msubsup": "_^", "munderover": "_^"}
_STACK = r"\genfrac{}{}{0pt}{}"  # a fraction without its line
_ACCENTS = {
    "mover": {"^ˆ\u0302": "hat", "¯‾―_-\u0304\u0305": "bar", "~˜∼\u0303": "tilde", "→\u20d7": "vec"}
    | {"˙.\u0307": "dot", "¨\u0308": "ddot", "ˇ": "check", "⏞︷": "overbrace"},
    "munder": {"¯‾―_\u0332": "underline", "⏟︸": "underbrace"},
}
_ENCLOSURES = {"radical": "sqrt", "top": "overline", "bottom": "underline"}
_ENCLOSURES |= dict.fromkeys(("box", "roundedbox", "circle"), "boxed")
_ENCLOSURES |= dict.fromkeys(("updiagonalstrike", "downdiagonalstrike", "horizontalstrike", "verticalstrike"), "cancel")
_FONTS = {"bold": "mathbf", "bold-italic": "boldsymbol", "double-struck": "mathbb", "script": "mathcal"}
_FONTS |= {"fraktur": "mathfrak"}
_SIGNS = {"−": "-", "∑": r"\sum ", "∏": r"\prod ", "∫": r"\int ", "\\": r"\backslash "}
_ESCAPES = str.maketrans(_SIGNS | {sign: "\\" + sign for sign in "{}%#$&_"})
_GAP = "\u2063"  # an invisible separator, which is written only between digits
_INVISIBLE = "[\u2061-\u2064\u200b]+"

# Content MathML, which gives a formula's meaning and not its look.
_INFIX = {"plus": "+", "minus": "-", "times": r"\times ", "divide": "/", "eq": "=", "neq": "≠", "approx": "≈"}
_INFIX |= {"lt": "<", "gt": ">", "leq": "≤", "geq": "≥", "equivalent": "≡", "in": "∈", "notin": "∉"}
_NUMBER_PARTS = {"e-notation": r"%s\times 10^{%s}", "rational": r"\frac{%s}{%s}", "complex-cartesian": "(%s+%si)"}
_CONTENT = frozenset(_INFIX) | names(
    "abs and arccos arccosh arccot arccoth arccsc arccsch arcsec arcsech arcsin arcsinh arctan arctanh arg bvar card "
    "cartesianproduct cbytes ceiling cerror codomain complexes compose condition conjugate cos cosh cot coth csc csch "
    "curl declare degree determinant diff divergence domain domainofapplication emptyset eulergamma exists exp "
    "exponentiale factorial factorof false floor fn forall gcd grad ident image imaginary imaginaryi implies infinity "
    "int integers intersect interval inverse lambda laplacian lcm limit list ln log logbase lowlimit matrix matrixrow "
    "max mean median min mode moment momentabout naturalnumbers not notanumber notprsubset notsubset or otherwise "
    "outerproduct partialdiff pi piece piecewise power primes product prsubset quotient rationals real reals rem root "
    "scalarproduct sdev sec sech selector set setdiff share sin sinh subset sum tan tanh tendsto transpose true union "
    "uplimit variance vector vectorproduct xor"
)


def latex_of(math: Any) -> str:
    """The LaTeX that a <math> carries, or else its translation."""
    if "\\" in math.get("alttext", ""):
        return bare_formula(re.sub(r"(?<!\\)%\n", "", math.get("alttext")))  # LaTeXML breaks its lines so
    latex = re.sub(rf"(?<=\d){_INVISIBLE}(?=\.?\d)", r"\\,", _latex(math))
    return re.sub(_INVISIBLE, "", latex).strip()


def bare_formula(latex: str) -> str:
    """Publishers wrap each formula in a whole document."""
    latex = latex.rpartition(r"\begin{document}")[2].partition(r"\end{document}")[0].strip()
    return flowing(re.sub(r"^(\$+|\\[\[(])|((?<!\\)\$+|\\[\])])$", "", latex)).strip()


def _latex(element: Any) -> str:
    return _joined(_terms(element))


def _joined(terms: list[str]) -> str:
    row: list[str] = []
    for term in terms:
        if term == ")" and row[-2:-1] == ["("] and row[-1].startswith(_STACK):
            row[-2:] = [r"\binom" + row[-1].removeprefix(_STACK)]
        else:
            row.append(term)
    return "".join(row)


def _children(element: Any) -> list[Any]:
    return [child for child in element if tag_of(child)]


def _terms(element: Any) -> list[str]:
    """What an element puts side by side."""
    tag, children = tag_of(element), _children(element)
    if tag in _ROWS or not tag:
        return _terms_within(element) if tag else []
    if tag == "semantics" and children:
        sources = [all_text(child) for child in children if child.get("encoding", "").lower().endswith("tex")]
        return [bare_formula(sources[0])] if sources else _terms(children[0])
    if tag == "maction" and children:
        choices = {str(number): child for number, child in enumerate(children, 1)}
        return _terms(choices.get(element.get("selection"), children[0]))
    if tag == "mfenced":
        separators, terms = "".join(element.get("separators", ",").split()), []
        for number, child in enumerate(children):
            if number:
                terms.append(separators[number - 1 : number] or separators[-1:] or _GAP)
            terms += _terms(child)
        return [element.get("open", "(").translate(_ESCAPES), *terms, element.get("close", ")").translate(_ESCAPES)]
    return [_token(element) if tag in _TOKENS else _term(element, tag, children)]


def _terms_within(element: Any) -> list[str]:
    terms = [flowing(element.text).strip()]
    for child in element:
        terms += [*_terms(child), flowing(child.tail).strip()]
    return [term for term in terms if term]


def _token(element: Any) -> str:
    tag, children = tag_of(element), _children(element)
    if [tag_of(child) for child in children] == ["sep"]:
        form = _NUMBER_PARTS.get(element.get("type"), r"\operatorname{polar}(%s, %s)")
        return form % (flowing(element.text).strip(), flowing(children[0].tail).strip())
    if children:
        return _joined(_terms_within(element))
    spaced = flowing(all_text(element))
    text = spaced.strip().translate(_ESCAPES)
    if tag in ("ms", "cs"):
        return f'\\text{{"{text}"}}'
    if not text:
        return r"\," if spaced else ""
    if tag == "mtext" and len(spaced) > 1 and not re.fullmatch(r"[-\d.,]+", text):
        return f"\\text{{{spaced.translate(_ESCAPES)}}}"
    if tag == "mtext":
        return spaced.translate(_ESCAPES)
    if element.get("mathvariant") in _FONTS and text.isalpha():
        return f"\\{_FONTS[element.get('mathvariant')]}{{{text}}}"
    if element.get("base", "10") != "10":
        return f"{text}_{{{flowing(element.get('base'))}}}"
    return f"\\mathrm{{{text}}}" if len(text) > 1 and text.isalpha() else text


def _term(element: Any, tag: str, children: list[Any]) -> str:
    if tag in _UNSEEN:
        return _GAP
    if tag == "mspace":
        return _space(element)
    if tag == "mglyph":
        return picture()
    if tag in ("msqrt", "menclose"):
        notation = "radical" if tag == "msqrt" else " ".join(element.get("notation", "longdiv").split())
        command = _ENCLOSURES.get(notation, f"enclose{{{flowing(notation)}}}")
        return f"\\{command}{{{_joined(_terms_within(element))}}}"
    terms = [_terms(child) for child in children]
    parts = [_joined(one) for one in terms]
    if len(parts) == 2:
        for signs, command in _ACCENTS.get(tag, {}).items():
            if parts[1].removeprefix("\\") in set(signs):
                return f"\\{command}{{{parts[0]}}}"
        if tag == "mfrac" and re.fullmatch(r"(0+\.?0*|\.0+)[a-z%]*", element.get("linethickness", "").strip()):
            return f"{_STACK}{{{parts[0]}}}{{{parts[1]}}}"
        if tag in _FORMS:
            return _FORMS[tag] % tuple(parts if tag == "mfrac" else parts[::-1])
    if tag in _SCRIPTS and len(parts) == 1 + len(_SCRIPTS[tag]):
        return _base(terms[0]) + _scripts(_SCRIPTS[tag], parts[1:])
    if tag == "mmultiscripts" and parts:
        middle = [*map(tag_of, children), "mprescripts"].index("mprescripts")
        before, after = _script_pairs(parts[middle + 1 :]), _script_pairs(parts[1:middle])
        return ("{}" if before else "") + before + _base(terms[0]) + after
    if tag in ("mtr", "mlabeledtr", "mscarries"):
        return " & ".join(parts[1:] if tag == "mlabeledtr" else parts)  # the label is the equation's number
    if tag in ("mtable", "mstack", "msgroup"):
        rows = r" \\ ".join(parts)
        return rows if len(parts) == 1 and " & " not in rows else rf"\begin{{matrix}}{rows}\end{{matrix}}"
    if tag == "msline":
        return r"\hline "
    if tag in ("apply", "bind", "reln") and parts:
        return _applied(children, parts)
    call = rf"\operatorname{{{tag}}}" + (f"({', '.join(parts)})" if parts else "")
    if own := flowing(" ".join(element.xpath("text()"))).strip():
        call += f"({own})"
    return call if tag in _CONTENT or tag == "mlongdiv" else doubted(f"unknown MathML <{tag}>", call)


def _space(element: Any) -> str:
    width = element.get("width", "0")
    if "newline" in element.get("linebreak", ""):
        return r" \\ "
    if re.match(r"-|negative|[0.]+[a-z]*$", width):
        return _GAP
    return r"\quad " if re.match(r"[1-9][\d.]*em", width) else r"\,"


def _base(terms: list[str]) -> str:
    """What a script stands on, in braces unless the script plainly belongs to all of it."""
    latex = _joined(terms)
    is_one = len(terms) == 1 and not re.search(r"[_^]\{|^-.", latex)
    is_fenced = bool(terms) and terms[-1] in (")", "]", r"\}", "|", "‖", "⟩")
    return latex if is_one or is_fenced or re.fullmatch(r"[\d.]+", latex) else f"{{{latex}}}"


def _scripts(signs: str, parts: list[str]) -> str:
    return "".join(f"{sign}{{{part}}}" for sign, part in zip(signs, parts, strict=False) if part.strip(_GAP))


def _script_pairs(parts: list[str]) -> str:
    pairs = (_scripts("_^", parts[start : start + 2]) for start in range(0, len(parts), 2))
    return "{}".join(filter(None, pairs))


def _applied(children: list[Any], parts: list[str]) -> str:
    """The first child, an operator, applied to the others."""
    operator = tag_of(children[0])
    operands = [
        f"({part})" if tag_of(child) == "apply" or part.startswith("-") else part
        for child, part in zip(children[1:], parts[1:], strict=True)
    ]
    if operator == "power" and len(operands) == 2:
        return f"{operands[0]}^{{{parts[2]}}}"
    if operator == "minus" and len(operands) == 1:
        return "-" + operands[0]
    if operator in _INFIX and len(operands) > 1:
        return _INFIX[operator].join(operands)
    return f"{parts[0]}({', '.join(parts[1:])})"
