"""Join a PDF's lines into running text: broken words made whole, and ligatures and accents as letters."""

import re
import unicodedata
from itertools import pairwise

from nexa_ds.ingest.papers.pdf_characters import BREAK
from nexa_ds.ingest.papers.pdf_glyphs import UNREADABLE
from nexa_ds.ingest.streams import UNKNOWN

_ACCENTS = {"¨": "\u0308", "´": "\u0301", "ˆ": "\u0302", "˜": "\u0303", "ˇ": "\u030c", "˚": "\u030a"}
_LOOSE_ACCENT = re.compile(f"([{''.join(_ACCENTS)}])([aeiouıcnszAEIOU])")
# Spaces, hyphens, ligatures, and the italic letters of formulas, which PDFium gives as two halves each.
_TYPOGRAPHIC = re.compile("[\xa0\u2000-\u200a\u2010\u2011\u202f\ufb00-\ufb06\u210e\ud800-\udfff][\udc00-\udfff]?")
_SPLIT_SCRIPT = re.compile(r"([\^_])\{[^{}]*\}(?:\1\{[^{}]*\})+")  # as by a change of font
_FRACTION = re.compile(r"([=≈<>≤≥+−×(] ?)\^(\{[^{}]*\}) ?_(\{[^{}]*\})(?![A-Z])")  # scripts with no base
_RAISED_SIGN = re.compile(r"\^\{([′″°◦∘]+)\}")
_LINE_END = re.compile(f"[-\xad{BREAK}]$")
_NOT_IN_A_WORD = re.compile(r"[^\w-]")
_ENDING = re.compile("(ally|able|ably|less|ness|ment|ship|hood|ward|wise|ful|ion|ing|ant|ate|age|ability)s?")


class _Vocabulary:
    """The words that a paper has unbroken, which tell a compound's hyphen from the typesetter's."""

    def __init__(self, lines: list[str]) -> None:
        whole = " ".join(lines).replace(BREAK + " ", BREAK).replace("\xad ", BREAK).replace("- ", BREAK)
        self._words = {word.strip(".,;:()[]").lower() for word in set(whole.split()) if BREAK not in word}
        self._halves = {half for word in self._words if "-" in word for half in word.split("-") if len(half) > 2}

    def is_compound(self, head: str, tail: str) -> bool:
        if not (head[-1:].isalpha() and tail[:1].isalpha()):
            return True
        has_capital = tail[0].isupper() and not head[-1].isupper()
        head, tail = head.lower(), tail.lower()
        if head + tail in self._words:
            return False
        if f"{head}-{tail}" in self._words or has_capital:
            return True
        if len(tail) <= 3 or _ENDING.fullmatch(tail):
            return False
        return {head, tail} <= self._halves or (len(head) > 3 and {head, tail} <= self._words)


def unwrapped(paragraphs: list[list[str]]) -> str:
    paragraphs = [[line if line.isascii() else _TYPOGRAPHIC.sub(_plain, line) for line in own] for own in paragraphs]
    vocabulary = _Vocabulary([line for lines in paragraphs for line in lines])
    texts = (
        "".join(_ended(line, following, vocabulary) for line, following in pairwise([*lines, ""])).strip()
        for lines in paragraphs
    )
    text = "\n\n".join(filter(None, texts)).replace(BREAK, "-").replace("\xad", "")
    text = _SPLIT_SCRIPT.sub(lambda found: found[0].replace("}" + found[1] + "{", ""), text)
    text = _FRACTION.sub(r"\1\\frac\2\3", text)
    text = _RAISED_SIGN.sub(lambda found: re.sub("[◦∘]", "°", found[1]), text)
    return UNREADABLE.sub(UNKNOWN, _LOOSE_ACCENT.sub(_accented, text))


def _ended(line: str, following: str, vocabulary: _Vocabulary) -> str:
    """A line with what joins it to the next: a space, a hyphen or nothing."""
    is_attached = bool(line[-2:-1].strip())
    if following and is_attached and _LINE_END.match(line[-1]):
        head = _NOT_IN_A_WORD.split(line[:-1].rpartition(" ")[2])[-1]
        tail = _NOT_IN_A_WORD.split(following, maxsplit=1)[0]
        return line[:-1] + ("-" if vocabulary.is_compound(head, tail) else "")
    return line if is_attached and line.endswith(("–", "—", "/", BREAK + "}")) else line + " "


def _plain(found: re.Match[str]) -> str:
    whole = found[0].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return unicodedata.normalize("NFKC", whole).replace("‐", "-")


def _accented(found: re.Match[str]) -> str:
    """TeX's older fonts draw an accent, and then its letter."""
    return unicodedata.normalize("NFC", found[2].replace("ı", "i") + _ACCENTS[found[1]])
