"""LaTeX as a stream of tokens, in which the document's own macros are expanded.

pylatexenc's parser expands none, and does not finish on some arXiv papers. Here all work counts against one budget.
"""

import re

from nexa_ds.ingest.papers.latex_files import VERB, VERBATIM

_TOKEN = re.compile(
    rf"(?s){VERBATIM}|{VERB}|\\(?:begin|end) ?\{{[^{{}}\s\\#]{{1,40}}\}}|\\[A-Za-z@]+|\\.|#\d|\$\$"
    r"|\s+|[^\\{}\[\]$#&~*=\s]+|."
)
_DEFINERS = {f"\\{kind}command" for kind in ("new", "renew", "provide")} | {"\\DeclareRobustCommand"}
_KEPT_ENVIRONMENTS = ("abstract", "thebibliography", "figure", "table", "proof")
_WORK_A_TOKEN = 30
_ENDLESS = "its macros expand without end, or its braces do not close"


class Tokens:
    """A stack of tokens. `protected` names the commands that keep their usual meaning, however they are defined."""

    def __init__(self, source: str, protected: frozenset[str]) -> None:
        self._stack = [found[0] for found in _TOKEN.finditer(source)][::-1]
        self._budget = min(_WORK_A_TOKEN * len(self._stack), 3 * len(self._stack) + 2_000_000) + 100_000
        self._macros: dict[str, tuple[int, list[str] | None, list[str]]] = {}  # arguments, the first's default, body
        self._protected = protected
        self._flags = {"\\iftrue": True, "\\iffalse": False}  # and those of \newif

    def next(self) -> str:
        """The next token after expansion, or "" at the end."""
        while self._stack:
            token = self._stack.pop()
            if token[0] != "\\" or not (self._expand(token) or self._define(token)):
                return token
        return ""

    def push(self, tokens: list[str]) -> None:
        self._budget -= len(tokens) + 1
        if self._budget < 0:
            raise ValueError(_ENDLESS)
        self._stack += reversed(tokens)

    def take(self, wanted: str) -> bool:
        """Remove the next token if it is `wanted`, with any space before it."""
        depth = 1 + (len(self._stack) > 1 and self._stack[-1].isspace() and self._stack[-1].count("\n") < 2)
        is_next = len(self._stack) >= depth and self._stack[-depth] == wanted
        if is_next:
            del self._stack[-depth:]
        return is_next

    def skip_space(self) -> None:
        if self._stack and self._stack[-1].isspace() and self._stack[-1].count("\n") < 2:
            self._stack.pop()

    def skip(self, pattern: re.Pattern[str]) -> None:
        while self._stack and pattern.fullmatch(self._stack[-1]):
            self._stack.pop()

    def argument(self) -> list[str]:
        """A group's tokens without its braces, or else one command or character. Nothing is expanded."""
        if self.take("{"):
            return self.until("}")
        self.skip_space()
        if not self._stack or self._stack[-1] in ("}", "$"):
            return []
        token = self._stack.pop()
        if len(token) > 1 and token[0] not in "\\#":
            self._stack.append(token[1:])
            return [token[0]]
        return [token]

    def option(self) -> list[str] | None:
        """What stands in square brackets, if they come next."""
        return self.until("]") if self.take("[") else None

    def until(self, closing: str) -> list[str]:
        """Remove tokens up to `closing` outside braces. If it never comes, they stay."""
        depth = 0
        for index in range(len(self._stack) - 1, -1, -1):
            token = self._stack[index]
            if token == closing and depth <= 0:
                found = self._stack[:index:-1]
                del self._stack[index:]
                return found
            depth += (token == "{") - (token == "}")
        self._budget -= len(self._stack)
        self.push([])
        return []

    def _expand(self, name: str) -> bool:
        if self._follow_condition(name):
            return True
        if name not in self._macros:
            return False
        count, default, body = self._macros[name]
        arguments = [] if default is None else [default if (given := self.option()) is None else given]
        arguments += [self.argument() for _ in range(count - len(arguments))]
        by_mark = {f"#{number}": tokens for number, tokens in enumerate(arguments, 1)}
        self.push([inner for token in body for inner in by_mark.get(token, (token,))])
        return True

    def _follow_condition(self, name: str) -> bool:
        """Set a flag, or keep the branch that one chooses. Of a condition that Nexa cannot judge, both are kept."""
        if name == "\\newif":
            self._flags["".join(self.argument())] = False
        elif (setting := re.fullmatch(r"\\(\w+?)(true|false)", name)) and f"\\if{setting[1]}" in self._flags:
            self._flags[f"\\if{setting[1]}"] = setting[2] == "true"
        elif name in self._flags:
            branches: list[list[str]] = [[]]
            depth = 1
            while self._stack:
                token = self._stack.pop()
                depth += (token.startswith("\\if") and token not in ("\\iff", "\\ifthenelse")) - (token == "\\fi")
                if not depth:
                    break
                if token == "\\else" and depth == 1:
                    branches.append([])
                else:
                    branches[-1].append(token)
            self.push([*branches, []][not self._flags[name]])
        else:
            return False
        return True

    def _define(self, token: str) -> bool:
        default = None
        if token in _DEFINERS or token == "\\DeclareMathOperator":
            self.take("*")
            name, digits = "".join(self.argument()).strip(), "".join(self.option() or "0").strip()
            count, default, body = _count(digits), self.option(), self.argument()
            body = body if token in _DEFINERS else ["\\operatorname", "{", *body, "}"]
        elif token in ("\\def", "\\gdef", "\\edef", "\\xdef"):
            name, pattern = "".join(self.argument()), [one for one in self.until("{") if one.strip()]
            count, body = len(pattern), self.until("}")
            name *= all(one[0] == "#" for one in pattern)
        elif token in ("\\newenvironment", "\\renewenvironment"):
            kind, digits = "".join(self.argument()), "".join(self.option() or "0")
            name, count, default, body = f"\\begin{{{kind}}}", _count(digits), self.option(), self.argument()
            closing = self.argument()
            if not any(one.startswith(("\\begin", "\\[", "$")) for one in body) or kind in _KEPT_ENVIRONMENTS:
                return True
            self._macros[f"\\end{{{kind}}}"] = 0, None, closing
        elif token in ("\\NewDocumentCommand", "\\RenewDocumentCommand"):
            name, kinds, body = "".join(self.argument()), "".join(self.argument()).replace(" ", ""), self.argument()
            count, name = len(kinds), name * (set(kinds) <= {"m"})
        elif token == "\\let":
            name, _, other = "".join(self.argument()), self.take("="), self.argument()
            count, default, body = self._macros.get("".join(other), (0, None, other))
            name *= "".join(other) in self._macros or name != "".join(other)
        else:
            return False
        # What is built from TeX's internals or conditions cannot be expanded by substitution.
        is_plain = not any(
            one == name or "@" in one[1:2] or one.startswith(("\\if", "\\csname")) and one != "\\iff" for one in body
        )
        if name.startswith("\\") and name not in self._protected and is_plain:
            self._macros[name] = count, default, body
        return True


def _count(digits: str) -> int:
    return int(digits) if re.fullmatch("[0-9]", digits) else 0
