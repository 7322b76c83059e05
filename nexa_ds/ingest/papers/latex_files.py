"""The files of a LaTeX document: what it inputs, with comments removed, and which figures it names."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nexa_ds.errors import InputError
from nexa_ds.ingest.papers.text import too_large, whole_text
from nexa_ds.ingest.streams import MAX_RECORD_CHARS, open_bytes

_MAX_INPUTS = 10_000
_MAX_DEPTH = 20
VERBATIM = r"\\begin\{(?P<name>[vV]erbatim\*?|lstlisting|minted|alltt|comment)\}(?P<code>.*?)(?:\\end\{(?P=name)\}|\Z)"
VERB = r"\\(?:verb\*?|lstinline(?!\{|\[))(?P<mark>[^\sA-Za-z])(?P<inline>[^\n]{0,999}?)(?P=mark)"
PACKAGE_START, PACKAGE_END = "\\begin{nexa package}", "\\end{nexa package}"  # around a .sty, whose text is not read
PACKAGE = f"{re.escape(PACKAGE_START)}.*?{re.escape(PACKAGE_END)}"
_SCAN = re.compile(
    rf"(?s){VERBATIM}|{VERB}|\\(?:url|href)\{{[^{{}}\n]*\}}|(?P<comment>%[^\n]*(?:\n[ \t]*(?![ \t\n]))?)"
    r"|\\(?:(?:input|include|subfile|InputIfFileExists|loadglsentries)\s*|(?:sub)?import\*?\{(?P<folder>[^{}\n]*)\})"
    r"\{(?P<file>[^{}\n#]+)\}|\\(?:usepackage|RequirePackage)\s*(?:\[[^\]%]{0,999}\])?\{(?P<packages>[^{}%]+)\}"
    r"|\\input[ \t]+(?P<bare>[\w./-]+)|(?P<end>\\endinput\b)|\\[%\\]"
)
_FIGURE = re.compile(r"\\include(?:graphics|pdf)\*?\s*(?:\[[^\]]{0,999}\])?\s*\{+([^{}]+)\}")
_PART_CLASS = re.compile(r"\\documentclass(?:\[[^\]]*\])?\{(?:subfiles|standalone)\}")


@dataclass
class LatexProject:
    """A main file and what it inputs from within `root`, the folder that the user gave."""

    main: Path
    root: Path
    encoding: str | None = None
    notify: Callable[[str], None] = lambda message: None
    inputs: list[Path] = field(default_factory=list)
    _size: int = 0

    def source(self) -> str:
        """The whole document's LaTeX."""
        return self._flattened(self.main, ())

    def _flattened(self, path: Path, outer: tuple[Path, ...]) -> str:
        with open_bytes(path) as (stream, _):
            text = whole_text(stream, path, self.encoding, self.notify)
        self._size += len(text)
        if self._size > MAX_RECORD_CHARS:
            raise too_large(self.main, MAX_RECORD_CHARS, "characters")
        parts, done = [], 0
        for found in _SCAN.finditer(text):
            parts.append(text[done : found.start()])
            done = found.end()
            if found["end"]:
                return "".join(parts)
            if name := found["file"] or found["bare"]:
                parts.append(self._input(os.path.join(found["folder"] or "", name.strip(' "')), (*outer, path)))
            elif found["packages"]:
                parts += [
                    found[0],
                    *(self._package(one.strip(), (*outer, path)) for one in found["packages"].split(",")),
                ]
            elif not found["comment"] and found["name"] != "comment":
                parts.append(found[0])
        return "".join(parts) + text[done:]

    def _places(self, name: str, outer: tuple[Path, ...]) -> list[Path]:
        """Where a file may be, within the input."""
        folders = (self.main.parent, outer[-1].parent)
        places = [Path(os.path.realpath(folder / (name + end))) for folder in folders for end in (".tex", "")]
        return [place for place in places if place.is_relative_to(self.root.resolve())]

    def _package(self, name: str, outer: tuple[Path, ...]) -> str:
        path = next(filter(os.path.isfile, self._places(name + ".sty", outer)), None)
        if not path or path in self.inputs or len(outer) > _MAX_DEPTH:
            return ""
        self.inputs.append(path)
        text = self._flattened(path, outer)
        return PACKAGE_START + text.replace(PACKAGE_START, "").replace(PACKAGE_END, "") + PACKAGE_END

    def _input(self, name: str, outer: tuple[Path, ...]) -> str:
        if name.endswith(".sty"):
            return self._package(name.removesuffix(".sty"), outer)
        inside = self._places(name, outer)
        if not (path := next(filter(os.path.isfile, inside), None)):
            if not any(one.suffix == ".sty" for one in outer):  # a package inputs files of TeX's own
                fault = "missing" if inside else "outside the input, so not read"
                self.notify(f"{self.main} inputs {name}, which is {fault}.")
            return ""
        if path in map(Path.resolve, outer) or len(outer) > _MAX_DEPTH or len(self.inputs) > _MAX_INPUTS:
            raise InputError(
                f"{self.main} inputs {name} in a circle, over {_MAX_DEPTH} levels deep, or past {_MAX_INPUTS:,} files. "
                "Repair it."
            )
        self.inputs.append(path)
        if path.suffix in (".bbl", ".pgf", ".tikz", ".pdf_tex"):
            return ""
        text = self._flattened(path, outer)
        before, begun, body = text.partition("\\begin{document}")
        return (
            body.partition("\\end{document}")[0]
            if begun and "\\end{document}" in body and "\\documentclass" in before
            else text
        )


def has_preamble(source: str) -> bool:
    return "\\begin{document}" in re.sub(f"(?s){PACKAGE}", "", source)


def is_main(source: str) -> bool:
    return has_preamble(source) and not _PART_CLASS.search(source)


def figure_stems(source: str) -> set[str]:
    return {Path(name.strip()).name.removesuffix(".pdf") for name in _FIGURE.findall(source)}
