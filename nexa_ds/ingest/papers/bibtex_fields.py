"""A BibTeX field as text. Exporters often leave %, &, _ and ~ unescaped, so it cannot be read as LaTeX is."""

import re
from functools import lru_cache

from pylatexenc import latex2text

from nexa_ds.ingest.streams import Doubt

_TOKEN = re.compile(
    r"(?P<formula>\$(?:\\.|[^$\\]){1,500}\$)"
    r"|(?P<accent>\\[\"'`^~=.](?:\{\\?[A-Za-z]\}|\\[ij]\b|[A-Za-z])|\\[cvuHkr](?:\{[A-Za-z]\}| [A-Za-z]))"
    r"|(?P<command>\\[A-Za-z]+) ?|\\(?P<escaped>.)|(?P<tie>(?<=\.)~|(?<=\S)~(?=[A-Za-z]))|---?|."
)
_STYLE = re.compile(r"\\(text(it|bf|rm|sc|sf|tt|sl|up|normal)?|math(rm|it|bf)|emph|em|it|bf|rm|sc|mbox|ensuremath)")
_COMMANDS = {r"\textsubscript": "_", r"\textsuperscript": "^", r"\textminus": "−", r"\textbackslash": "\\"}
_COMMANDS |= {r"\textless": "<", r"\textgreater": ">", r"\textasciitilde": "~", r"\textasciicircum": "^", r"\par": " "}
_ESCAPES = {",": " ", ";": " ", ":": " ", "\\": " ", "-": "", "/": ""} | {sign: sign for sign in "%&$#_{}~^ "}
_DASHES = {"--": "–", "---": "—"}
_SYMBOLS = latex2text.get_default_latex_context_db()
_CONVERTER = latex2text.LatexNodes2Text()


def field_text(value: str) -> tuple[str, list[Doubt]]:
    """The text of a value in braces or quotation marks. Formulas and unknown commands stay as written."""
    value = " ".join((value[1:-1] if value.startswith('"') else value).split())
    pieces, doubts, owners = [], [], []
    owner = ""  # the script or unknown command to which a brace here would belong. Other braces only group
    for token in _TOKEN.finditer(value):
        text = _translated(token)
        if text is None:
            text, owner = token[0], "command"
            doubts.append(Doubt(f"unknown command {text.strip()}", text.strip()))
        elif token[0] == "{":
            owners.append(owner)
            text, owner = "{" if owner else "", ""
        elif token[0] == "}":
            closed = owners.pop() if owners else ""
            text, owner = "}" if closed else "", "command" if closed == "command" else ""
        else:
            owner = "script" if text in ("^", "_") and not token["escaped"] else ""
        pieces.append(text)
    return "".join(pieces), doubts


def _translated(token: re.Match[str]) -> str | None:
    """None for an unknown command."""
    if token["accent"]:
        return _accented(token[0])
    if token["escaped"]:
        return _ESCAPES.get(token["escaped"], token[0])
    if not (name := token["command"]):
        return " " if token["tie"] else _DASHES.get(token[0], token[0])
    if _STYLE.fullmatch(name):
        return ""
    symbol = _COMMANDS.get(name) or getattr(_SYMBOLS.get_macro_spec(name[1:]), "simplify_repl", None)
    if not isinstance(symbol, str) or not symbol or "%" in symbol:  # which stands for an argument
        return None
    return symbol if symbol.isalpha() or name.startswith(r"\text") else symbol + token[0].removeprefix(name)


@lru_cache(maxsize=4096)
def _accented(letter: str) -> str:
    return _CONVERTER.latex_to_text(letter)
