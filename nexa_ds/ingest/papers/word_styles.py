"""What a Word document does not spell out: inherited formatting, and the numbers of lists."""

import re
from typing import Any

from nexa_ds.ingest.papers.elements import tag_of
from nexa_ds.ingest.papers.text import roman
from nexa_ds.ingest.papers.word_tree import attribute, child


class Styles:
    """A document's styles and lists. Either part may be None."""

    def __init__(self, styles: Any, numbering: Any) -> None:
        self._styles = _by_id(styles, "style", "styleId")
        self._lists = _by_id(numbering, "num", "numId")
        self._schemes = _by_id(numbering, "abstractNum", "abstractNumId")
        self._counts: dict[str, dict[int, int]] = {}
        self._begun: set[tuple[str, int]] = set()

    def name(self, paragraph: Any) -> str:
        """The name of a paragraph's style. Unlike its id, that of a built-in style is English in every language."""
        key = attribute(child(paragraph, "pPr/pStyle"))
        return attribute(child(self._styles.get(key), "name"), default=key).lower()

    def formatting(self, element: Any, kind: str, paragraph: Any = None) -> dict[str, Any]:
        """The settings of a run (`kind` "rPr") or paragraph ("pPr") by name: its own, and those of its styles."""
        holders = [element]
        for reference in (child(element, "rPr/rStyle"), child(paragraph, "pPr/pStyle")):
            style = self._styles.get(attribute(reference))
            while style is not None and style not in holders:
                holders.append(style)
                style = self._styles.get(attribute(child(style, "basedOn")))
        return {tag_of(one): one for holder in reversed(holders) for one in holder.iterfind(f"{{*}}{kind}/*")}

    def next_label(self, numbering: Any) -> str:
        """Count an item of the list that `numbering` names. Returns its label, "-" for a bullet, or "" for no list."""
        key, depth = attribute(child(numbering, "numId")), int(attribute(child(numbering, "ilvl"), default="0"))
        if key not in self._lists:
            return ""
        scheme = attribute(child(self._lists[key], "abstractNumId"))
        levels = _by_id(self._schemes.get(scheme), "lvl", "ilvl") | _by_id(self._lists[key], "lvl", "ilvl")
        starts = {int(level): int(attribute(child(one, "start"), default="1")) for level, one in levels.items()}
        counts = {level: count for level, count in self._counts.get(scheme, {}).items() if level <= depth}
        counts[depth] = counts[depth] + 1 if depth in counts else starts.get(depth, 1)
        restart = child(_by_id(self._lists[key], "lvlOverride", "ilvl").get(str(depth)), "startOverride")
        if restart is not None and (key, depth) not in self._begun:
            counts[depth] = int(attribute(restart))
        self._begun.add((key, depth))
        self._counts[scheme] = counts

        def number(place: re.Match[str]) -> str:
            level = int(place[1]) - 1
            return _numeral((starts | counts).get(level, 1), attribute(child(levels.get(str(level)), "numFmt")))

        if attribute(child(levels.get(str(depth)), "numFmt"), default="bullet") == "bullet":
            return "-"
        return re.sub(r"%(\d)", number, attribute(child(levels[str(depth)], "lvlText"))).strip()


def _by_id(root: Any, tag: str, key: str) -> dict[str, Any]:
    return {} if root is None else {attribute(one, key): one for one in root.iter("{*}" + tag)}


def _numeral(number: int, form: str) -> str:
    text = "" if form == "none" else str(number)
    if form.endswith("Letter") and 0 < number <= 26:
        text = chr(ord("a") + number - 1)
    elif form.endswith("Roman") and 0 < number < 100:
        text = roman(number)
    return text.upper() if form.startswith("upper") else text
