"""What a LaTeX document numbers and refers to, and a reference list that was typed by hand."""

import re
from collections import Counter

from nexa_ds.ingest.papers.text import REFERENCES

CITATION = re.compile(r"\\(?:[cC]ite|(?:paren|text|auto|foot|new|short|online|super)cite)[A-Za-z]*")
CROSS_REFERENCES = frozenset(r"\ref \eqref \autoref \cref \Cref \pageref \vref \subref".split())
_AUTHOR = r"[A-Z]\.[ A-Z.-]*\w\w|(?:[a-z]{2,3} )*[A-Z][\w'’-]+(?:,? [A-Z]{1,3}[.,:]|,? [A-Z]{1,3} \(| et al|, [A-Z]\w+)"
_ENTRY = re.compile(rf"(?:- )?(?:\[\w+\] ?|\(?\d+[.)] )?(?:{_AUTHOR}).*\b(?:1[6-9]|20)\d\d")
_FLOAT = re.compile(r"(?:Figure|Table|Algorithm) \d+:|\|")


class Numbering:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._current = "Section", "1"  # what a \label names
        self._labels: dict[str, tuple[str, str]] = {}
        self._cited: dict[str, int] = {}

    def count(self, kind: str) -> str:
        """Number the next figure, theorem or the like, and return its name."""
        self._counts[kind] += 1
        self._current = kind, str(self._counts[kind])
        return " ".join(self._current)

    def count_section(self, level: int) -> None:
        self._counts[str(level)] += 1
        for deeper in range(level + 1, 5):
            self._counts[str(deeper)] = 0
        self._current = "Section", ".".join(str(self._counts[str(outer)]) for outer in range(2, level + 1))

    def count_item(self, number: int) -> None:
        self._current = "Item", str(number)

    def label(self, key: str) -> None:
        self._labels[" ".join(key.split())] = self._current

    def cite(self, keys: str) -> str:
        return str([self._cited.setdefault(key.strip(), len(self._cited) + 1) for key in keys.split(",")])

    def mark(self, command: str, keys: str) -> str:
        """Hold a reference's place, since its label may come later."""
        style = "(" if command == "\\eqref" else ("n" if command.lower() in ("\\autoref", "\\cref") else "")
        return f"\1{style}\1{' '.join(keys.split())}\1"

    def resolved(self, text: str) -> str:
        return re.sub("\1(.?)\1([^\1]*)\1", self._reference, text)

    def _reference(self, mark: re.Match[str]) -> str:
        keys = [mark[2]] if mark[2] in self._labels else mark[2].split(",")
        targets = (self._labels.get(key.strip(), ("", "?")) for key in keys)
        pattern = {"(": "({1})", "n": "{0} {1}"}.get(mark[1], "{1}")
        return ", ".join(pattern.format(*target).strip() for target in targets)


def without_reference_lists(text: str) -> str:
    """Drop a heading such as "References", with its entries, if most of what stands under it is entries."""
    parts = re.split(r"(?m)^(#+ .*)$", text)
    for index in range(1, len(parts), 2):
        marks, _, title = parts[index].partition(" ")
        if not REFERENCES.fullmatch(title):
            continue
        lines = [line.strip() for line in parts[index + 1].split("\n")]
        prose = [line for line in lines if line and not _FLOAT.match(line)]
        entries = set(filter(_ENTRY.match, prose))
        has_subsections = index + 2 < len(parts) and parts[index + 2].startswith(marks + "#")
        if 2 * len(entries) >= len(prose) and (entries or not has_subsections):
            parts[index : index + 2] = "", "\n".join(line for line in lines if line not in entries)
    return "".join(parts)
