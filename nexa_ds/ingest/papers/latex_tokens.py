"""LaTeX as a stack of tokens, from which commands take their arguments.

pylatexenc's parser expands no macro, and does not finish on some arXiv papers. Here all work counts against one budget.
"""

import re

from nexa_ds.ingest.papers.latex_files import PACKAGE, VERB, VERBATIM

_TOKEN = re.compile(
    rf"(?s){PACKAGE}|{VERBATIM}|{VERB}|(?P<edge>\\(?:begin|end) ?\{{[^{{}}\s\\#]{{1,40}}\}})"
    r"|\\[A-Za-z@]+|\\.|#\d|\$\$|\s+|[^\\{}\[\]$#&~*=\s]+|."
)
STOP = "\2"  # ends tokens that are converted on their own
_WORK_A_TOKEN = 30
_LOOK_AHEAD = 24  # tokens
_ENDLESS = "its macros expand without end, or its braces do not close"


def tokenized(source: str) -> list[str]:
    return [found[0].replace(" ", "") if found["edge"] else found[0] for found in _TOKEN.finditer(source)]


class Tokens:
    """The tokens that are still to be read. Nothing here expands a macro."""

    def __init__(self, tokens: list[str]) -> None:
        self._stack = tokens[::-1]
        self._budget = min(_WORK_A_TOKEN * len(tokens), 3 * len(tokens) + 2_000_000) + 100_000

    def pop(self) -> str:
        """The next token, or "" at the end."""
        return self._stack.pop() if self._stack else ""

    def peek(self) -> str:
        return self._stack[-1] if self._stack else ""

    def push(self, tokens: list[str]) -> None:
        self._budget -= len(tokens) + 1
        if self._budget < 0:
            raise ValueError(_ENDLESS)
        self._stack += reversed(tokens)

    def take(self, wanted: str) -> bool:
        """Remove the next token if it is `wanted`, with any space before it."""
        depth = 1 + (len(self._stack) > 1 and self._is_at_space())
        is_next = len(self._stack) >= depth and self._stack[-depth] == wanted
        if is_next:
            del self._stack[-depth:]
        return is_next

    def take_match(self, pattern: str) -> str:
        """Remove and return the few characters that come next, if they match."""
        found = re.match(pattern, "".join(self._stack[: -_LOOK_AHEAD - 1 : -1]))
        left = found.end() if found else 0
        while left > 0:
            token = self._stack.pop()
            if token[left:]:
                self._stack.append(token[left:])
            left -= len(token)
        return found[0] if found else ""

    def skip_space(self) -> None:
        if self._is_at_space():
            self._stack.pop()

    def skip_options(self) -> None:
        self.take("*")
        while self.option() is not None:
            pass

    def argument(self) -> list[str]:
        """A group's tokens without its braces, or else one command or character."""
        if self.take("{"):
            return self.until("}")
        self.skip_space()
        if self.peek() in ("", "}", "$", STOP):
            return []
        token = self._stack.pop()
        if len(token) > 1 and token[0] not in "\\#":
            self._stack.append(token[1:])
            return [token[0]]
        return [token]

    def main_argument(self) -> list[str]:
        """The next argument, after any star and options."""
        self.skip_options()
        return self.argument()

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

    def _is_at_space(self) -> bool:
        return self.peek().isspace() and self.peek().count("\n") < 2
