"""What a paper's source says, read without Nexa's readers, and how much of that a text has kept.

Numbers. Each one in a paragraph of the JATS abstract or body counts, inline formulas included. A number takes in its
signs (such as -, <, = and ±), decimals, exponent, range and percent sign. Spacing and the kind of dash do not matter.
It is looked for between the same letters, and is
- right;
- marked, if U+FFFD stands in or for it;
- wrong, if it differs, has vanished from between its neighbours, or has a stray number beside it;
- missing, if its passage is not there.
Not counted: citation marks and cross-references, which the typesetter rewrites; digits that end a name (CO2, IL-6);
displayed formulas, and those without MathML; and what is not running text (tables, captions, footnotes, and further
abstracts such as highlights).

Cells. Each filled place below the first row of a table counts. It is kept if its letters and digits stand in the same
column, under the same first row. In HTML, a table without <th> or <thead> is taken for layout.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from lxml import etree

VERDICTS = ("right", "marked", "wrong", "missing")

_UNKNOWN = "\ufffd"
_UNCOUNTED = "\ue000"  # stands in the source for what may be printed in any way
_ASIDE = ("table-wrap", "table", "fig", "fig-group", "supplementary-material", "fn", "ref-list", "disp-formula")
_SCRIPTS = {"msup": "^", "msub": "_", "msubsup": "_^"}
_SAME = str.maketrans(
    dict.fromkeys("‐‑‒–—―−⁃\u00ad", "-")
    | dict.fromkeys("⋅∙", "·")
    | dict.fromkeys("∼˜", "~")
    | dict.fromkeys("⁄∕", "/")
    | dict.fromkeys("{$\\\u200b\u2060\u2061\u2062\u2063\ufeff", "")
    | {"⩽": "≤", "≦": "≤", "⩾": "≥", "≧": "≥", "∶": ":"}
)
_COMMANDS = {"pm": "±", "times": "×", "le": "≤", "leq": "≤", "ge": "≥", "geq": "≥", "sim": "~", "approx": "≈"}
_SIGN = f"[-+±×<>=≤≥~≈^_{_UNKNOWN}]"
_NUMBER = re.compile(
    rf"""(?:{_SIGN}\ ?)*
    (?:(?<=[ (=<>-])\.)? \d+                                    # also P = .05
    (?:(?: [.·] | [, ](?=\d{{3}}\b) | \ ?[-/:^]\ ?(?:[-+]\ ?)? ) \d+)*  # decimals, thousands, range, exponent
    (?:\ ?%)?""",
    re.VERBOSE,
)
# How many letters before and after a number find its place. The first group that finds any place decides.
_REACHES = (((60, 60),), ((20, 20),), ((40, 0), (0, 40), (10, 10)), ((20, 0), (0, 20)))


class Finding(NamedTuple):
    verdict: str
    written: str
    source: str
    got: str = ""


class _Text:
    """A text as its Latin letters, and the gaps between them. Gap `n` stands before letter `n`."""

    def __init__(self, text: str) -> None:
        self._pieces = re.split("([A-Za-z])", _plain(text))
        self.letters = "".join(self._pieces[1::2]).lower()
        self.gaps = self._pieces[::2]

    def around(self, place: int) -> str:
        return "".join(self._pieces[max(0, 2 * place - 50) : 2 * place + 40]).replace(_UNCOUNTED, "@")

    def places(self, before: str, after: str) -> list[int]:
        if len(before + after) < 15:
            return []
        return [found.start() + len(before) for found in re.finditer(before + after, self.letters)]


def _plain(text: str) -> str:
    """Spell the same thing in one way. A script opens with ^ or _, and closes with }."""
    text = re.sub(r"\\([A-Za-z]+|[,;!:])", lambda command: _COMMANDS.get(command[1], ""), text)
    text = re.sub("[⁺⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text).replace("^{o}", "°")
    text = unicodedata.normalize("NFKD", text.translate(_SAME)).translate(_SAME)
    text = re.sub(r"[\u0300-\u036f]", "", text)  # accents
    text = re.sub(r"\^[^}^]+(\}\^[^}^]+)+", lambda scripts: scripts[0].replace("}^", ""), text)
    text = re.sub(r"(_[^}^]+\})\s+\^", r"\1^", text)  # JATS may break its line between the two scripts of an ion
    return " ".join(text.replace("}^", "^").split())


def _tag(element: Any) -> str:
    return re.split("[}:]", element.tag)[-1] if isinstance(element.tag, str) else ""


def _written(element: Any) -> str:
    tag = _tag(element)
    if tag in ("", "annotation", "annotation-xml", "script", "style"):
        return ""
    if tag in ("tex-math", "inline-graphic"):
        return "" if element.getparent().find("{*}math") is not None else _UNCOUNTED
    if tag in _SCRIPTS and len(element):
        base, *scripts = map(_written, element)
        return base + "".join(f"{mark}{{{script}}}" for mark, script in zip(_SCRIPTS[tag], scripts, strict=False))
    if tag == "mfenced":
        return element.get("open", "(") + ",".join(map(_written, element)) + element.get("close", ")")
    if tag in ("mfrac", "mtable", "mtr"):
        return "}".join(map(_written, element))
    text = (element.text or "") + "".join(_written(child) + (child.tail or "") for child in element)
    if tag in ("sup", "sub") and text.strip():
        return f"{'^' if tag == 'sup' else '_'}{{{text.strip()}}}"
    return f" {text} " if tag in ("p", "label", "break", "br") else text


def paragraphs(jats: bytes) -> list[str]:
    """Return the running text of a JATS article."""
    root = etree.fromstring(jats, etree.XMLParser(resolve_entities=False, no_network=True))
    for element in list(root.iter(*_ASIDE)):
        element.clear(keep_tail=True)
        element.text = _UNCOUNTED
    for mark in root.xpath("//xref | //sup[xref]"):
        text = re.sub(r"\d+", _UNCOUNTED, "".join(mark.itertext()))
        mark.clear(keep_tail=True)
        mark.text = text
    found = root.xpath("(front//abstract[not(@abstract-type) or position() = 1] | body)//p[not(ancestor::p)]")
    return [re.sub(rf"{_UNCOUNTED}([-–−,]\d+)+", _UNCOUNTED, _written(paragraph)) for paragraph in found]


def score_numbers(source: list[str], text: str) -> Iterator[Finding]:
    """Yield the verdict on each number in the paragraphs `source`."""
    got = _Text(text)
    for paragraph in source:
        truth = _Text(f"{_UNCOUNTED} {paragraph} {_UNCOUNTED}")  # a heading's number may stand at either end
        for place, gap in enumerate(truth.gaps):
            if not (numbers := _numbers(gap)):
                continue
            verdicts, context = _best_reading(truth, place, got)
            ends_a_name = re.match(r"-?\d+(?![.\d])|-?\d+\.(?!\d)|_", gap)
            for number, verdict in list(zip(numbers, verdicts, strict=True))[1 if ends_a_name else 0 :]:
                yield Finding(verdict, number, truth.around(place), context)


def _numbers(gap: str) -> list[str]:
    return [number.replace(" ", "") for number in _NUMBER.findall(gap)]


def _best_reading(truth: _Text, place: int, got: _Text) -> tuple[list[str], str]:
    """Return the verdicts on one gap's numbers, and the text there. Of a repeated passage, the best copy counts."""
    for reaches in _REACHES:
        readings = []
        for left, right in reaches:
            before, after = truth.letters[max(0, place - left) : place], truth.letters[place : place + right]
            for found in got.places(before, after):
                verdicts = _compare(truth.gaps[place], got.gaps[found], is_enclosed=bool(before and after))
                readings.append((verdicts, got.around(found)))
        if readings:
            return min(readings, key=lambda reading: sum(map(VERDICTS.index, reading[0])))
    return ["missing"] * len(_numbers(truth.gaps[place])), ""


def _compare(truth: str, got: str, is_enclosed: bool) -> list[str]:
    wanted, found = _numbers(truth), _numbers(got)
    if re.search(rf"[\d%}}] ?\^?\[?{_UNCOUNTED}", truth):  # a raised citation mark is no exponent
        found = [one if one in wanted else re.sub(r"(?<=\d)\^[\d,-]+$", "", one) for one in found]
    failure = "wrong" if found or is_enclosed else "missing"
    if _UNKNOWN in got:
        failure = "marked"
    verdicts = [failure] * len(wanted)
    has_strays = is_enclosed and len(found) > len(wanted) and _UNCOUNTED not in truth
    for start, _, size in SequenceMatcher(None, wanted, found, autojunk=False).get_matching_blocks():
        verdicts[start : start + size] = ["right"] * size
    if has_strays and failure not in verdicts:
        verdicts[0] = failure
    return verdicts


def score_cells(markup: bytes, is_html: bool, text: str) -> Iterator[Finding]:
    """Yield the verdict on each table cell of a JATS or HTML file: right, or missing from under its heading."""
    if is_html:
        root = etree.fromstring(markup.decode(errors="replace").encode(), etree.HTMLParser(encoding="utf-8"))
        tables = root.xpath("//table[(.//th or thead) and not(.//table)]")
    else:
        root = etree.fromstring(markup, etree.XMLParser(resolve_entities=False, no_network=True))
        tables = root.xpath("//table[not(ancestor::sub-article)]")
    got = Counter[tuple[int, str, str]]()
    for block in re.findall(r"(?m)(?:^\| .* \|$\n?)+", text):
        rows = [re.split(r"(?<= )\|(?= )", line[1:-1]) for line in block.splitlines()]
        got.update((column, _key(heading), _key(cell)) for column, heading, cell in _headed(rows))
    for grid in dict.fromkeys(map(_expanded, tables)):  # a page may hold a table twice
        for column, heading, cell in _headed([list(row) for row in grid]):
            key = (column, _key(heading), _key(cell))
            yield Finding("right" if got[key] > 0 else "missing", cell, f"column {column + 1}, under {heading!r}")
            got[key] -= 1


def _expanded(table: Any) -> tuple[tuple[str, ...], ...]:
    """Return the rows that have text, with a cell in each place that it spans, but once if it fills its row."""
    rows = table.xpath("thead/tr") + table.xpath("tr | tbody/tr") + table.xpath("tfoot/tr")
    places: dict[Any, dict[int, Any]] = {row: {} for row in rows}
    for row in rows:
        for cell in row.xpath("td | th"):
            first = min(set(range(len(places[row]) + 1)) - set(places[row]))
            for below in [row, *row.itersiblings("tr")][: int(cell.get("rowspan") or 1) or None]:
                for column in range(first, first + max(1, int(cell.get("colspan") or 1))):
                    places[below][column] = cell
    width = max((max(row, default=0) + 1 for row in places.values()), default=0)
    grid = []
    for row in places.values():
        cells = [row.get(column) for column in range(width)]
        cells = cells[:1] if len(set(cells)) == 1 else cells
        texts = ("" if cell is None else _written(cell).replace(_UNCOUNTED, "") for cell in cells)
        grid.append(tuple(" ".join(text.split()) for text in texts))
    return tuple(row for row in grid if any(row))


def _headed(rows: list[list[str]]) -> Iterator[tuple[int, str, str]]:
    for row in rows[1:]:
        for column, cell in enumerate(row):
            if _key(cell):
                yield column, rows[0][min(column, len(rows[0]) - 1)], cell


def _key(cell: str) -> str:
    text = _plain(cell)
    return re.sub("[^A-Za-z0-9]", "", text) or re.sub(r"[\s^_}]", "", text)
