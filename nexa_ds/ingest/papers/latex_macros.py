"""Expand the macros and conditions that a LaTeX document, or a package beside it, defines."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nexa_ds.ingest.papers.latex_files import PACKAGE_END, PACKAGE_START
from nexa_ds.ingest.papers.latex_tokens import STOP, Tokens, tokenized

LENGTH = r"[-+]? ?(?:[\d.]+ ?(?:true ?)?(?:pt|cm|mm|in|em|ex|pc|bp|mu|fill?)|[\d.]*\\[a-z]+(?:skip|width|height|sep))"
_SKIPPED = {
    "l": rf" ?=? ?{LENGTH}(?: ?(?:plus|minus) ?{LENGTH})*| ?= ?-?\d+",
    "(": r" ?\(\w*(?:\{[^{}]*\}\w*)*\)",
}
_DEFINERS = {f"\\{kind}command" for kind in ("new", "renew", "provide")} | {"\\DeclareRobustCommand"}
_NO_CONDITIONS = ("\\iff", "\\ifthenelse")  # they have no \fi


class Macro(NamedTuple):
    """`signature` has a letter for each thing that follows the name.

    "m" is an argument, "o" an optional one, and "d" digits; they are #1, #2 and so on in `body`.
    Passed over, if they are there: "*" a star and options, "l" a length, "(" a word in parentheses.
    """

    signature: str
    body: list[str]
    default: Sequence[str] = ()


class _Original(str):
    """A command as \\let has saved it, which no later definition changes."""


class Expander(Tokens):
    """`protected` commands keep their meaning however they are defined. A package redefines none that `is_known`."""

    def __init__(self, source: str, protected: frozenset[str], is_known: Callable[[str], bool]) -> None:
        super().__init__(tokenized(source))
        self._macros: dict[str, Macro] = {}
        self._protected, self._is_known = protected, is_known
        self.flags = {"\\iftrue": True, "\\iffalse": False, "\\ifmmode": False, "\\ifpdf": True}  # and those of \newif

    def next(self) -> str:
        """The next token after expansion, or "" at the end."""
        while (token := self.pop()).startswith("\\") and not isinstance(token, _Original):
            if token in self._macros:
                self.call(self._macros[token])
            elif token.startswith(PACKAGE_START):
                self._load(token.removeprefix(PACKAGE_START).removesuffix(PACKAGE_END))
            elif not (self._follow_condition(token) or self._define(token, self)):
                break
        return token

    def expanded(self, tokens: list[str]) -> list[str]:
        self.push([*tokens, STOP])
        found = []
        while (token := self.next()) not in ("", STOP):
            found.append(token)
        return found

    def call(self, macro: Macro) -> None:
        """Replace what follows a macro's name by its body."""
        arguments = []
        for letter in macro.signature:
            if letter == "m":
                arguments.append(self.argument())
            elif letter == "o":
                arguments.append(list(macro.default) if (given := self.option()) is None else given)
            elif letter == "d":
                arguments.append(tokenized(self.take_match(r" ?(\{\})?\d*").strip()))
            elif letter == "*":
                self.skip_options()
            else:
                self.take_match(_SKIPPED[letter])
        by_mark = {f"#{number}": tokens for number, tokens in enumerate(arguments, 1)}
        self.push([inner for token in macro.body for inner in by_mark.get(token, (token,))])

    def _load(self, package: str) -> None:
        """Take a package's definitions, but none within a group or a condition: those may not apply."""
        tokens, groups, conditions = Tokens(tokenized(package)), 0, 0
        while token := tokens.pop():
            if token == "\\newif":
                tokens.argument()
            elif groups > 0 or conditions > 0 or not self._define(token, tokens):
                groups += (token == "{") - (token == "}")
                if groups <= 0:
                    conditions += _nesting(token)

    def _follow_condition(self, name: str) -> bool:
        """Set a flag, or keep the branch that one chooses. A condition that cannot be judged is an unknown command."""
        if name == "\\newif":
            self.flags["".join(self.argument())] = False
        elif (setting := re.fullmatch(r"\\(\w+?)(true|false)", name)) and f"\\if{setting[1]}" in self.flags:
            self.flags[f"\\if{setting[1]}"] = setting[2] == "true"
        elif name in self.flags or (name == "\\if" and self.take_match(r" ?0(?=\s)")):
            branches: list[list[str]] = [[]]
            depth = 1
            while (token := self.pop()) and (depth := depth + _nesting(token)):
                if token == "\\else" and depth == 1:
                    branches.append([])
                else:
                    branches[-1].append(token)
            self.push([*branches, []][not self.flags.get(name)])
        else:
            return False
        return True

    def _define(self, definer: str, tokens: Tokens) -> bool:
        if (defined := self._definitions(definer, tokens)) is None:
            return False
        may_replace = tokens is self or definer == "\\newcommand"
        for name, macro in defined.items():
            if name in self._macros and definer == "\\providecommand":
                continue
            if name in self._protected or (self._is_known(name) and not may_replace):
                continue
            if all(self._is_plain(*one) for one in defined.items()):
                self._macros[name] = macro
            else:
                self._macros.pop(name, None)
        return True

    def _is_plain(self, name: str, macro: Macro) -> bool:
        """What is built from TeX's internals or conditions cannot be expanded by substitution."""
        return set(macro.signature) <= set("mo") and not any(
            (token == name and not isinstance(token, _Original))
            or re.fullmatch(r"\\(@\w[\w@]*|\w+@[\w@]*|csname|expandafter|ifthenelse)", token)
            or (_nesting(token) > 0 and token not in self.flags)
            for token in macro.body
        )

    def _definitions(self, definer: str, tokens: Tokens) -> dict[str, Macro] | None:
        if definer in _DEFINERS:
            return {_name(tokens): _with_parameters(tokens)}
        if definer in ("\\newenvironment", "\\renewenvironment"):
            kind = _name(tokens)
            return {f"\\begin{{{kind}}}": _with_parameters(tokens), f"\\end{{{kind}}}": Macro("", tokens.argument())}
        if definer == "\\DeclareMathOperator":
            return {_name(tokens): Macro("", ["\\operatorname", "{", *tokens.argument(), "}"])}
        if definer == "\\DeclareSIUnit":
            return {_name(tokens): Macro("", tokens.main_argument())}
        if definer in ("\\def", "\\gdef", "\\edef", "\\xdef"):
            name, pattern = _name(tokens), [one for one in tokens.until("{") if one.strip()]
            return {name: Macro("".join("m" if one[0] == "#" else "?" for one in pattern), tokens.until("}"))}
        if definer in ("\\NewDocumentCommand", "\\RenewDocumentCommand"):
            return {_name(tokens): Macro("".join(tokens.argument()).replace(" ", ""), tokens.argument())}
        if definer == "\\let":
            name, _, other = _name(tokens), tokens.take("="), "".join(tokens.argument())
            return {name: self._macros.get(other, Macro("", [_Original(other)] if other else []))}
        return None


def _name(tokens: Tokens) -> str:
    return "".join(tokens.main_argument()).strip()


def _with_parameters(tokens: Tokens) -> Macro:
    digit, default = "".join(tokens.option() or "").strip(), tokens.option()
    signature = "m" * int(digit) if re.fullmatch("[0-9]", digit) else ""
    return Macro(signature if default is None else "o" + signature[1:], tokens.argument(), default or ())


def _nesting(token: str) -> int:
    """1 for a token that opens a condition, and -1 for one that closes it."""
    return (token.startswith("\\if") and token not in _NO_CONDITIONS) - (token == "\\fi")
