"""Running LaTeX text: its signs, formulas and inline commands, and what becomes of a command that is not known."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter

from nexa_ds.ingest.papers.latex_commands import IN_TEXT, everywhere, loads, symbol
from nexa_ds.ingest.papers.latex_files import VERB, VERBATIM
from nexa_ds.ingest.papers.latex_glossary import Glossary, is_term
from nexa_ds.ingest.papers.latex_macros import Expander, Macro
from nexa_ds.ingest.papers.latex_references import CITATION, CROSS_REFERENCES, Numbering
from nexa_ds.ingest.papers.latex_tokens import STOP, tokenized
from nexa_ds.ingest.papers.latex_units import QUANTITIES, fraction, ion, quantity
from nexa_ds.ingest.papers.text import fenced, kept_as_is, tidied, underlined
from nexa_ds.ingest.streams import Doubt, Record

_APART = "\3"  # becomes a space between two letters or digits
DOCUMENT_END = "\\end{document}"
_ACCENTS = dict(
    zip("'`^\"~=.uvHcrk", "\u0301\u0300\u0302\u0308\u0303\u0304\u0307\u0306\u030c\u030b\u0327\u030a\u0328", strict=True)
)
_SIGNS = {"~": " ", "&": " | ", "{": "", "}": "", "\\par": "\n\n", "\\newline": "\n", "\\\n": " ", "\\xspace": ""}
_DASHES_AND_QUOTES = {"---": "—", "--": "–", "``": "“", "''": "”", "`": "‘"}
_MATH = {"$": "$", "$$": "$$", "\\(": "\\)", "\\[": "\\]"}


class Prose(ABC):
    """A command or environment that it does not know is kept with its arguments, and is a doubt."""

    def __init__(self, source: str, protected: frozenset[str]) -> None:
        self._everywhere, self._glossary, self.numbering = everywhere(source), Glossary(source), Numbering()
        self._quantities = QUANTITIES.keys() - ({"\\qty"} if loads(source, "physics") else set())
        self.tokens = Expander(source, protected | {*_MATH, *_MATH.values()}, self._is_known)
        self._verbatim: list[str] = []
        self.notes: list[str] = []  # footnotes and floats, which wait for the end of the paragraph
        self._doubts: Counter[Doubt] = Counter()

    @abstractmethod
    def structure(self, name: str) -> str | None:
        """The text of a command that builds the document, such as a heading or a table. None for any other."""

    def record(self, text: str) -> Record:
        text = re.sub(rf"(?<=\w){_APART}+(?=\w)", " ", text).replace(_APART, "")
        text = tidied(self.numbering.resolved(text), self._verbatim)
        # What stood in the preamble, or in anything else that is left out, is no doubt.
        doubts = [one for one, count in self._doubts.items() for _ in range(min(count, text.count(one.written)))]
        return Record(1, unicodedata.normalize("NFC", text), doubts)

    def _is_known(self, name: str) -> bool:
        tables = (IN_TEXT, self._everywhere, QUANTITIES)
        return any(name in table for table in tables) or bool(symbol(name) or CITATION.fullmatch(name))

    def text(self, end: str) -> str:
        return self.text_until(end)[0]

    def text_until(self, end: str, outside_groups: tuple[str, ...] = ()) -> tuple[str, str]:
        """The text up to `end` or one of `outside_groups`, and the token that ended it."""
        parts, depth, previous = [], 0, ""
        while (token := self.tokens.next()) and token != end and (depth > 0 or token not in outside_groups):
            if token in (STOP, DOCUMENT_END):
                self.tokens.push([token])
                break
            if token == "{" and previous.endswith(("^", "_")) and previous[0] != "\\":
                parts.append(f"{{{self.line(self.tokens.until('}'))}}}")
            elif token.isspace():
                parts.append(" " if token.count("\n") < 2 else self.flushed() if end == DOCUMENT_END else "\n\n")
            elif token in _SIGNS:
                depth = max(0, depth + (token == "{") - (token == "}"))
                parts.append(_SIGNS[token])
            elif token in _MATH:
                parts.append(self.math(_MATH[token]))
            elif token == "\\raisebox" and previous[-1:].isdigit():  # it may be an exponent
                parts.append(self._unknown(token))
            elif token[0] == "\\":
                parts.append(self._command(token))
            else:
                parts.append(re.sub("---?|``?|''", lambda found: _DASHES_AND_QUOTES[found[0]], token))
            previous = token
        return "".join(parts), token

    def flushed(self) -> str:
        notes, self.notes = self.notes, []
        return "\n\n".join(["", *notes, ""]) if notes else "\n\n"

    def _converted(self, tokens: list[str] | None) -> str:
        self.tokens.push([*(tokens or ()), STOP])
        return self.text(STOP)

    def line(self, tokens: list[str] | None) -> str:
        return " ".join(self._converted(tokens).split())

    def argument(self) -> str:
        return self.line(self.tokens.main_argument())

    def key(self) -> str:
        return "".join(self.tokens.main_argument())

    def _command(self, name: str) -> str:
        tokens = self.tokens
        if code := re.fullmatch(f"(?s){VERBATIM}|{VERB}", name):
            block = re.sub(r"^(\[.*\])?(\{.*\})?\n", "", code["code"] or "")
            kept = kept_as_is(fenced(block) if code["name"] else f"`{code['inline']}`", self._verbatim)
            return f"\n\n{kept}\n\n" if code["name"] else kept
        if (text := self._also_in_math(name)) is not None or (text := self.structure(name)) is not None:
            return text
        if macro := IN_TEXT.get(name.replace("*}", "}")):
            self._substitute(name, macro)
            return ""
        if environment := re.fullmatch(r"\\(begin|end)\{(.*?)\*?\}", name):
            return self._unknown(name, f"unknown environment {environment[2]}") if environment[1] == "begin" else name
        if name == "\\string":
            return "".join(tokens.argument()) + _APART
        if name in self._quantities:
            return _APART + quantity(name, tokens, self.line)
        if name in ("\\nicefrac", "\\sfrac", "\\frac"):
            return _APART + fraction(self.argument(), self.argument()) + _APART
        if name in ("\\underline", "\\uline"):
            return underlined(self._converted(tokens.argument()))
        if name == "\\ion":
            return ion(self.argument(), self.argument())
        if name[1:] in _ACCENTS:
            letters = self.line(tokens.argument()).replace("ı", "i")
            return letters[:1] + _ACCENTS[name[1:]] + letters[1:] if letters else name[1:]
        if character := symbol(name):
            if name[1:].isalpha():
                tokens.skip_space()
            return character
        return self._unknown(name)

    def _substitute(self, name: str, macro: Macro) -> None:
        if name[1:].isalpha():
            self.tokens.skip_space()
        self.tokens.call(macro)

    def _also_in_math(self, name: str) -> str | None:
        """Follow a command that is no part of a formula, even within one."""
        if name in self._everywhere:
            if name.startswith("\\DIFdelbegin"):
                self.tokens.until(name.replace("begin", "end"))
            self._substitute(name, self._everywhere[name])
        elif name == "\\label":
            self.numbering.label(self.key())
        elif name in CROSS_REFERENCES:
            return self.numbering.mark(name, self.key())
        elif is_term(name):
            if not (term := self._glossary.term(name, key := self.key())):
                return self.doubt("a term that the document does not define", f"{name}{{{key}}}")
            self.tokens.push(tokenized(term))
        else:
            return None
        return ""

    def _unknown(self, name: str, cause: str = "") -> str:
        tokens = self.tokens
        text = name + tokens.take_match(r"\*|\d*")
        while closing := {"{": "}", "[": "]"}.get(tokens.peek()):
            opening, inside = tokens.pop(), tokens.until(closing)
            text += opening + self._converted(inside) + closing
        return self.doubt(cause or f"unknown command {name}", text) + _APART

    def doubt(self, cause: str, text: str) -> str:
        self._doubts[Doubt(cause, re.split(r"[^ -~]|  ", text[:40])[0].strip())] += 1  # what no later step changes
        return text

    def math(self, end: str, environment: str = "") -> str:
        """A formula, with the document's own macros expanded. One that is never closed ends with its paragraph."""
        tokens, parts, depth = self.tokens, list[str](), 0
        was_math, tokens.flags["\\ifmmode"] = tokens.flags["\\ifmmode"], True
        while (token := tokens.next()) and not (token == end and depth <= 0):
            if token == "$$" and end == "$" and depth <= 0:  # two formulas that touch
                tokens.push(["$"])
                break
            if token in (STOP, DOCUMENT_END) or (token.isspace() and token.count("\n") > 1 and end == "$"):
                tokens.push([token])
                break
            depth += (token == "{") - (token == "}")
            if token in self._quantities:
                printed = quantity(token, tokens, self.line).replace("$", "")
                parts.append("\\mathrm{" + re.sub("([ %])", r"\\\1", printed) + "}")
            elif token[0] == "\\" and (text := self._also_in_math(token)) is not None:
                parts += [text] if text else []
            elif token not in ("\\nonumber", "\\notag", "\\ensuremath", "\\xspace", "\\protect"):
                is_glued = parts and token[0].isalpha() and re.fullmatch(r"\\[A-Za-z]+", parts[-1])
                parts.append(" " + token if is_glued else token)
        tokens.flags["\\ifmmode"] = was_math
        latex = " ".join("".join(parts).split())
        if environment:
            return f"\n\\begin{{{environment}}} {latex} \\end{{{environment}}}\n"
        return latex and (f"${latex}$" if end in ("$", "\\)", "\\end{math}") else f"\n$${latex}$$\n")
