"""A LaTeX document's prose, headings, captions and formulas."""

import re
import unicodedata
from collections import Counter
from functools import cache

from pylatexenc import latex2text, latexencode

from nexa_ds.ingest.papers.latex_files import VERB, VERBATIM
from nexa_ds.ingest.papers.latex_macros import Tokens
from nexa_ds.ingest.papers.markup import heading_line
from nexa_ds.ingest.papers.text import REFERENCES, fenced, kept_as_is, tidied


def _commands(names: str) -> frozenset[str]:
    return frozenset("\\" + name for name in names.split())


_LEVELS = {"\\part": 2, "\\chapter": 2, "\\section": 2, "\\subsection": 3, "\\subsubsection": 4}
_WITHOUT_TEXT = {  # by how many arguments they have
    1: _commands(
        "documentclass documentstyle usepackage RequirePackage author address affiliation affil institute email thanks "
        "date bibliography bibliographystyle addbibresource includegraphics includepdf vspace hspace index pagestyle "
        "thispagestyle nocite rowcolor cellcolor textcolor colorbox href cline cmidrule phantom hphantom vphantom "
        "hypersetup captionsetup lstset tikzset graphicspath titlerunning authorrunning orcidID pacs preprint todo "
        "markright pagenumbering linespread scalebox rotatebox raisebox parbox epsfig epsfbox psfig newcounter "
        "newlength stepcounter theoremstyle usetikzlibrary hyphenation shorttitle shortauthors correspondingauthor "
        "color marginpar ead noalign icmlauthor fancyhead fancyfoot lhead chead rhead lfoot cfoot rfoot"
    ),
    2: _commands(
        "setlength addtolength setcounter addtocounter markboth multicolumn multirow resizebox rule fontsize "
        "numberwithin newcolumntype addtocontents"
    ),
    3: _commands("addcontentsline definecolor"),
}
_DROPPED = {name: count for count, names in _WITHOUT_TEXT.items() for name in names}
_WITH_A_LENGTH = _commands("vskip hskip kern parindent parskip baselineskip itemsep tabcolsep epsfxsize epsfysize")
_LENGTH = re.compile(r"[ =]|-?[\d.]+(pt|cm|mm|in|em|ex|true\w\w)?|pt|cm|mm|in|em|ex")
_CITATION = re.compile(r"\\(?:[cC]ite|(?:paren|text|auto|foot|new|short|online)cite)[A-Za-z]*")
_CROSS_REFERENCES = _commands("ref eqref autoref cref Cref pageref vref")
_DISPLAYS = "equation align alignat eqnarray gather multline flalign displaymath dmath IEEEeqnarray".split()
_UNREAD = "thebibliography references tikzpicture picture pspicture filecontents CCSXML".split()
_LAYOUT_ARGUMENTS = {"tabular": 1, "longtable": 1, "tabularx": 2, "minipage": 1, "subfigure": 1, "multicols": 1}
_LAYOUT_ARGUMENTS |= {"wrapfigure": 2, "wraptable": 2, "subtable": 1, "adjustbox": 1, "spacing": 1, "list": 2, "CJK": 2}
_THEOREMS = "theorem lemma proposition corollary definition remark example conjecture proof".split()
_ACCENTS = dict(
    zip("'`^\"~=.uvHcrk", "\u0301\u0300\u0302\u0308\u0303\u0304\u0307\u0306\u030c\u030b\u0327\u030a\u0328", strict=True)
)
_SIGNS = {"~": " ", "&": " | ", "{": "", "}": "", "\\par": "\n\n", "\\newline": "\n", "\\-": "", "\\/": "", "\\,": " "}
_SIGNS |= {
    "\\LaTeX": "LaTeX",
    "\\TeX": "TeX",
    "\\\n": " ",
    "\\today": "",
    "\\maketitle": "",
    "\\i": "ı",
    "\\@": "",
    "\\and": ", ",
}
_SIGNS |= {"\\" + sign: sign for sign in "%&_#${}"}
_SIGNS |= {"\\textless": "<", "\\textgreater": ">", "\\textbar": "|", "\\textunderscore": "_"}
_FORMULAS = {
    "\\ang": 1,
    "\\SI": 2,
    "\\qty": 2,
    "\\SIrange": 3,
    "\\si": 1,
    "\\unit": 1,
    "\\num": 1,
    "\\ce": 1,
}  # siunitx, mhchem
_BY_COMMAND = {name: chr(code) for code, name in latexencode.get_builtin_uni2latex_dict().items()}
_DASHES_AND_QUOTES = {"---": "—", "--": "–", "``": "“", "''": "”", "`": "‘"}
_SCRIPTS = {"\\textsuperscript": "^", "\\textsubscript": "_"}
_PROTECTED = frozenset(_LEVELS) | frozenset(_DROPPED) | _CROSS_REFERENCES
_PROTECTED |= _commands("title caption footnote label item cite paragraph url maketitle abstract begin end par ( ) [ ]")


def read_latex(source: str) -> str:
    """Convert a flattened document, or a fragment of one. Raises ValueError if it cannot be expanded."""
    return _Converter(source).document() if "\\" in source else source.strip("\n")


class _Converter:
    """Commands that it does not know vanish, and leave their arguments as text."""

    def __init__(self, source: str) -> None:
        self._tokens, self._title = Tokens(source, _PROTECTED), ""
        self._verbatim: list[str] = []
        self._notes: list[str] = []  # footnotes and floats, which wait for the end of the paragraph
        self._abstract = ""
        self._counts: Counter[str] = Counter()
        self._current, self._float = ("Section", "1"), "Figure"  # what a \label names, and what a \caption is of
        self._labels: dict[str, tuple[str, str]] = {}
        self._cited: dict[str, int] = {}
        self._theorems = {name: name.capitalize() for name in _THEOREMS}
        self._has_preamble = "\\begin{document}" in source

    def document(self) -> str:
        if self._has_preamble:
            self._text("\\begin{document}")
        body = self._text("\\end{document}") + self._flushed()
        text = tidied(heading_line(1, self._title) + self._abstract + body, self._verbatim)
        return unicodedata.normalize("NFC", re.sub("\1(.?)\1([^\1]*)\1", self._reference, text))

    def _text(self, end: str) -> str:
        parts = []
        while (token := self._tokens.next()) and token != end:
            if token.isspace():
                parts.append(" " if token.count("\n") < 2 else self._flushed() if "document" in end else "\n\n")
            elif token in _SIGNS:
                parts.append(_SIGNS[token])
            elif token in ("$", "$$", "\\(", "\\["):
                parts.append(self._math({"\\(": "\\)", "\\[": "\\]"}.get(token, token)))
            elif token[0] == "\\":
                parts.append(self._command(token))
            else:
                parts.append(re.sub("---?|``?|''", lambda found: _DASHES_AND_QUOTES[found[0]], token))
            if token == "\\end{document}":
                self._tokens.push([token])
                break
        return "".join(parts)

    def _flushed(self) -> str:
        notes, self._notes = self._notes, []
        return "\n\n".join(["", *notes, ""]) if notes else "\n\n"

    def _line(self, tokens: list[str] | None) -> str:
        self._tokens.push([*(tokens or ()), "\2"])
        return " ".join(self._text("\2").split())

    def _argument(self) -> list[str]:
        """A command's next argument, after any star and options."""
        self._tokens.take("*")
        while self._tokens.option() is not None:
            pass
        return self._tokens.argument()

    def _command(self, name: str) -> str:
        tokens = self._tokens
        if code := re.fullmatch(f"(?s){VERBATIM}|{VERB}", name):
            block = re.sub(r"^(\[.*\])?(\{.*\})?\n", "", code["code"] or "")
            kept = kept_as_is(fenced(block) if code["name"] else f"`{code['inline']}`", self._verbatim)
            return f"\n\n{kept}\n\n" if code["name"] else kept
        if environment := re.fullmatch(r"\\(begin|end) ?\{(.*)\}", name):
            return self._environment(environment[2]) if environment[1] == "begin" else self._end(environment[2])
        if name in _DROPPED:
            if name == "\\cmidrule" and tokens.option() is None:
                tokens.skip(re.compile(r"\(\w+\)"))
            for _ in range(_DROPPED[name]):
                self._argument()
        elif name in _LEVELS:
            return self._section(_LEVELS[name])
        elif name in ("\\title", "\\icmltitle"):
            self._title = self._line(self._argument())
        elif name == "\\abstract":
            self._abstract = heading_line(2, "Abstract") + self._line(self._argument()) + "\n\n"
        elif name in ("\\paragraph", "\\subparagraph"):
            return f"{self._flushed()}{self._line(self._argument()).rstrip('.:')}. "
        elif name in ("\\footnote", "\\footnotetext"):
            self._notes.append(self._line(self._argument()))
        elif name in ("\\caption", "\\tablecaption", "\\captionof"):
            self._float = self._line(tokens.argument()).capitalize() if name == "\\captionof" else self._float
            return f"\n\n{' '.join(self._count(self._float))}: {self._line(self._argument())}\n\n"
        elif name == "\\label":
            self._labels["".join(self._argument())] = self._current
        elif name in _CROSS_REFERENCES:
            return self._mark(name)
        elif _CITATION.fullmatch(name):
            keys = "".join(self._argument()).split(",")
            return str([self._cited.setdefault(key.strip(), len(self._cited) + 1) for key in keys])
        elif name == "\\newtheorem":
            kind, title = "".join(self._argument()), self._line(self._argument())
            self._theorems[kind], _ = title, tokens.option()
        elif name == "\\item":
            return f"\n- {self._line(tokens.option())} "
        elif name == "\\keywords":
            return "\n\nKeywords: "
        elif name == "\\\\":
            tokens.take("*"), tokens.option()
            return "\n"
        elif name == "\\url":
            return "".join(self._argument())
        elif name == "\\ensuremath":
            tokens.push(["$", *tokens.argument(), "$"])
        elif name in _FORMULAS:
            groups = [token for _ in range(_FORMULAS[name]) for token in ("{", *self._argument(), "}")]
            tokens.push(["$", name, *groups, "$"])
        elif name == "\\texorpdfstring":
            first, _ = tokens.argument(), tokens.argument()
            tokens.push(first)
        elif name in _SCRIPTS:
            return f"{_SCRIPTS[name]}{{{self._line(tokens.argument())}}}"
        elif name[1:] in _ACCENTS:
            letters = self._line(tokens.argument()).replace("ı", "i")
            return letters[:1] + _ACCENTS[name[1:]] + letters[1:] if letters else name[1:]
        elif name in _WITH_A_LENGTH:
            tokens.skip(_LENGTH)
        else:
            if not (symbol := _symbol(name)) and tokens.take("="):  # a register is set
                tokens.skip(_LENGTH)
            elif symbol.isalpha():
                tokens.skip_space()
            return symbol
        return ""

    def _section(self, level: int) -> str:
        is_numbered, title = not self._tokens.take("*"), self._line(self._argument())
        if is_numbered:
            self._counts[str(level)] += 1
            for deeper in range(level + 1, 5):
                self._counts[str(deeper)] = 0
            self._current = "Section", ".".join(str(self._counts[str(outer)]) for outer in range(2, level + 1))
        if REFERENCES.fullmatch(title):
            while (token := self._tokens.next()) and token not in (
                *_LEVELS,
                "\\end{document}",
                "\\begin{figure}",
                "\\begin{table}",
            ):
                pass
            self._tokens.push([token] if token else [])
            return ""
        return self._flushed() + heading_line(level, title)

    def _environment(self, full_name: str) -> str:
        name, end = full_name.rstrip("*"), f"\\end{{{full_name}}}"
        if name in _DISPLAYS or name == "math":
            if name == full_name:
                self._count("Equation")
            return self._math(end, "" if name in ("equation", "displaymath", "math") else full_name)
        if name in _UNREAD:
            self._tokens.until(end)
            return ""
        option = self._tokens.option()
        for _ in range(_LAYOUT_ARGUMENTS.get(name, 0) + (full_name == "tabular*")):
            self._argument()
        if name == "abstract":
            self._abstract += heading_line(2, "Abstract") + self._text(end) + "\n\n"
        elif re.fullmatch("(wrap|sideways|deluxe)?(figure|table)|algorithm", name):
            self._float = re.sub("^(wrap|sideways|deluxe)", "", name).capitalize()
            self._notes.append(self._text(end))
        elif name in self._theorems:
            title = self._theorems[name] if name == "proof" else " ".join(self._count(self._theorems[name]))
            return f"\n\n{title}{f' ({self._line(option)})' if option else ''}. "
        return "\n" if name in ("itemize", "enumerate", "tabular") else ""

    def _end(self, name: str) -> str:
        return (
            "\n\n"
            if name in self._theorems or name in ("itemize", "enumerate", "description", "tabular", "quote")
            else ""
        )

    def _math(self, end: str, environment: str = "") -> str:
        """A formula, with the document's own macros expanded. One that is never closed ends with its paragraph."""
        parts: list[str] = []
        depth = 0
        while (token := self._tokens.next()) and not (token == end and depth <= 0):
            if token == "$$" and end == "$" and depth <= 0:  # two formulas that touch
                self._tokens.push(["$"])
                break
            if token in ("\2", "\\end{document}") or (token.isspace() and token.count("\n") > 1 and end == "$"):
                self._tokens.push([token])
                break
            depth += (token == "{") - (token == "}")
            if token == "\\label":
                self._labels["".join(self._tokens.argument())] = self._current
            elif token in _CROSS_REFERENCES:
                parts.append(self._mark(token))
            elif token not in ("\\nonumber", "\\notag", "\\ensuremath", "\\xspace", "\\protect"):
                is_glued = parts and token[0].isalpha() and re.fullmatch(r"\\[A-Za-z]+", parts[-1])
                parts.append(" " + token if is_glued else token)
        latex = " ".join("".join(parts).split())
        if environment:
            return f"\n\\begin{{{environment}}} {latex} \\end{{{environment}}}\n"
        return latex and (f"${latex}$" if end in ("$", "\\)", "\\end{math}") else f"\n$${latex}$$\n")

    def _count(self, kind: str) -> tuple[str, str]:
        self._counts[kind] += 1
        self._current = kind, str(self._counts[kind])
        return self._current

    def _mark(self, name: str) -> str:
        """Hold a reference's place, since its label may come later."""
        style = "(" if name == "\\eqref" else ("n" if name.lower() in ("\\autoref", "\\cref") else "")
        return f"\1{style}\1{' '.join(''.join(self._argument()).split())}\1"

    def _reference(self, mark: re.Match[str]) -> str:
        kind, number = self._labels.get(mark[2].partition(",")[0], ("", "?"))
        return {"(": f"({number})", "n": f"{kind} {number}".strip()}.get(mark[1], number)


@cache
def _symbol(name: str) -> str:
    """The character that a command such as \\ss or \\% stands for, or ""."""
    replacement = getattr(_symbols().get_macro_spec(name[1:]), "simplify_repl", "")
    is_plain = isinstance(replacement, str) and len(replacement) < 4 and "%s" not in replacement
    return replacement if is_plain and replacement else _BY_COMMAND.get(name, "")


_symbols = cache(latex2text.get_default_latex_context_db)
