"""A LaTeX document's prose, headings, captions, tables and formulas."""

import re

from nexa_ds.ingest.papers.latex_commands import FIXED
from nexa_ds.ingest.papers.latex_files import has_preamble
from nexa_ds.ingest.papers.latex_macros import LENGTH
from nexa_ds.ingest.papers.latex_prose import DOCUMENT_END, Prose
from nexa_ds.ingest.papers.latex_references import CITATION, CROSS_REFERENCES, without_reference_lists
from nexa_ds.ingest.papers.latex_tables import CELL_ENDS, TABULARS, column_joints, span, table_rows
from nexa_ds.ingest.papers.latex_tokens import tokenized
from nexa_ds.ingest.papers.markup import heading_line
from nexa_ds.ingest.papers.table import Cell, table_text
from nexa_ds.ingest.streams import Record

_LEVELS = {"\\part": 2, "\\chapter": 2, "\\section": 2, "\\subsection": 3, "\\subsubsection": 4}
_DISPLAYS = "equation align alignat eqnarray gather multline flalign displaymath dmath IEEEeqnarray math".split()
_UNREAD = "thebibliography references tikzpicture picture pspicture filecontents CCSXML acronym".split()
_FLOAT = re.compile("(wrap|sideways|deluxe|plano|SC)?(figure|table|algorithm)")
_THEOREMS = "theorem lemma proposition corollary definition remark example conjecture proof".split()
_LINE_BREAK = rf"\*?(?:\s?\[ ?(?:{LENGTH}) ?\])?"
_PROTECTED = FIXED | {*_LEVELS, *CROSS_REFERENCES}
_PROTECTED |= set(tokenized(r"\title\caption\footnote\label\item\cite\paragraph\url\maketitle\abstract\begin\end\par"))
_PROTECTED |= set(tokenized(r"\href\textcolor\multicolumn\multirow\keywords\\"))
_PROTECTED |= {
    f"\\{edge}{{{name}}}"
    for edge in ("begin", "end")
    for name in ("abstract", "thebibliography", "figure", "table", "proof", "document", *_DISPLAYS, *TABULARS)
}


def read_latex(source: str) -> Record:
    """Convert a flattened document, or a fragment of one. Raises ValueError if it cannot be expanded."""
    source = re.sub("[\1-\3]", " ", source)  # the reader's own marks
    return _Document(source).read() if "\\" in source else Record(1, source.strip("\n"))


class _Document(Prose):
    def __init__(self, source: str) -> None:
        super().__init__(source, _PROTECTED)
        self._has_preamble = has_preamble(source)
        self._theorems = {name: name.capitalize() for name in _THEOREMS}
        self._title = self._abstract = ""
        self._float = "Figure"  # what a \caption is of
        self._cells: list[Cell] = []  # those being read: more than one if a table stands in a table
        self._captions: list[str] = []  # those within a table's rows
        self._items: list[int] = []  # how many each open list has had
        self._deluxe_columns: list[str] = []
        self._deluxe_head: list[str] = []

    def read(self) -> Record:
        if self._has_preamble:
            self.text("\\begin{document}")
            self.notes.clear()
        body = without_reference_lists(self.text(DOCUMENT_END) + self.flushed())
        return self.record(heading_line(1, self._title) + self._abstract + body)

    def structure(self, name: str) -> str | None:
        tokens = self.tokens
        if edge := re.fullmatch(r"\\(begin|end)\{(enumerate|itemize|description|compactenum|compactitem)\*?\}", name):
            self._items = [*self._items, 0] if edge[1] == "begin" else self._items[:-1]
        if environment := re.fullmatch(r"\\begin\{(.*)\}", name):
            return self._environment(environment[1])
        if (environment := re.fullmatch(r"\\end\{(.*?)\*?\}", name)) and environment[1] in self._theorems:
            return "\n\n"
        if name in _LEVELS:
            if not tokens.take("*"):
                self.numbering.count_section(_LEVELS[name])
            title = self.argument()
            return self.flushed() + heading_line(_LEVELS[name], title)
        if name in ("\\paragraph", "\\subparagraph"):
            return f"{self.flushed()}{self.argument().rstrip('.:')}. "
        if CITATION.fullmatch(name):
            return self.numbering.cite(self.key())
        if name == "\\item":
            if self._items:
                self._items[-1] += 1
                self.numbering.count_item(self._items[-1])
            return f"\n- {self.line(tokens.option())} "
        if name == "\\\\":
            tokens.take_match(_LINE_BREAK)
            return "\n"
        if name in ("\\url", "\\path"):
            return self.key()
        if name == "\\startdata":
            tokens.push([*self._deluxe_head, "\\\\", " "])
            return self._table(self._deluxe_columns, "\\enddata")
        if name in ("\\caption", "\\tablecaption", "\\captionof"):
            if name == "\\captionof":
                self._float = self.argument().capitalize()
            title = "" if tokens.take("*") else f"{self.numbering.count(self._float)}: "
            caption = f"\n\n{title}{self.argument()}\n\n"
            if not self._cells:
                return caption
            self._captions.append(caption)
        elif name in ("\\title", "\\icmltitle"):
            self._title = self.argument()
        elif name == "\\abstract":
            parts = [self.argument()]
            while tokens.take("{"):  # Astronomy & Astrophysics has five
                parts.append(self.line(tokens.until("}")))
            self._abstract = heading_line(2, "Abstract") + " ".join(parts) + "\n\n"
        elif name in ("\\footnote", "\\footnotetext"):
            self.notes.append(self.argument())
        elif name == "\\newtheorem":
            kind = self.key()
            self._theorems[kind], _ = self.argument(), tokens.option()
        elif name == "\\tablehead":
            self._deluxe_head = tokens.argument()
        elif name in ("\\multicolumn", "\\multirow") and self._cells:
            count, _ = span(self.argument()), tokens.option()
            tokens.argument(), tokens.option()
            cell = self._cells[-1]
            self._cells[-1] = (
                cell._replace(rows=count) if name == "\\multirow" else cell._replace(columns=max(1, count))
            )
        else:
            return None
        return ""

    def _environment(self, full_name: str) -> str | None:
        tokens, name, end = self.tokens, full_name.rstrip("*"), f"\\end{{{full_name}}}"
        if name in _DISPLAYS:
            if name == full_name and name not in ("displaymath", "math"):
                self.numbering.count("Equation")
            return self.math(end, "" if name in ("equation", "displaymath", "math") else full_name)
        if full_name in TABULARS:
            *_, columns = [tokens.main_argument() for _ in range(TABULARS[full_name] + 1)]
            if "long" in name or name == "xltabular":
                self._float = "Table"
            return self._table(columns, end)
        if name in self._theorems:
            title = self._theorems[name] if name == "proof" else self.numbering.count(self._theorems[name])
            return f"\n\n{title}{f' ({self.line(option)})' if (option := tokens.option()) else ''}. "
        if name in _UNREAD:
            tokens.until(end)
        elif name == "abstract":
            self._abstract += heading_line(2, "Abstract") + self.text(end) + "\n\n"
        elif kind := _FLOAT.fullmatch(name):
            self._float = kind[2].capitalize()
            tokens.skip_options()
            if kind[1] == "wrap":
                tokens.main_argument(), tokens.main_argument()
            elif kind[1] in ("deluxe", "plano"):
                self._deluxe_columns, self._deluxe_head = tokens.argument(), []
                tokens.skip_options()
            self.notes.append(self.text(end))
        else:
            return None
        return ""

    def _table(self, columns: list[str], end: str) -> str:
        joints = column_joints(self.tokens.expanded(columns), self.line)
        cells: list[tuple[Cell, str]] = []
        while not cells or cells[-1][1] in CELL_ENDS:
            self._cells.append(Cell(""))
            text, ended_by = self.text_until(end, CELL_ENDS)
            cells.append((self._cells.pop()._replace(text=text.strip()), ended_by))
            if ended_by in ("\\\\", "\\tabularnewline"):
                self.tokens.take_match(_LINE_BREAK)
        rows = table_rows(cells, joints)
        if self._cells and len(joints) == 1:  # the lines of one cell
            return " ".join(cell.text for row in rows for cell in row)
        captions, self._captions = self._captions, []
        text = table_text(rows)
        if any(sum(cell.columns for cell in row) > len(joints) for row in rows):
            self.doubt("a table with more cells than columns", text.strip())
        return "".join(captions[:1]) + text  # the others head its later pages
