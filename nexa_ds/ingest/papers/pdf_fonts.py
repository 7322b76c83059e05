"""Which of a PDF's fonts can be believed, and what the others' characters really are."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from nexa_ds.ingest.papers.pdf_characters import NO_SPACE, Characters
from nexa_ds.ingest.papers.pdf_glyphs import UNREADABLE, identify
from nexa_ds.ingest.streams import UNKNOWN

_SIGN_FONT = re.compile(rb"[Ss]ym|Math|Greek|Pi|PSMP")
# Two hex digits name the part of a font that holds one block of Unicode.
_TEXT_FONT = re.compile(rb"Times|Arial|Helvetica|Courier|Roman|Bold|Italic|-It|[.-](B|I|BI)$|SC\d*$|^[0-9a-f]{2}$")
_DOUBTFUL = re.compile("[!-~¡-ÿďěˆ˘˜˝‘-„…-‰‹›€™]")  # what a font without a true map calls its glyphs
_JOINED = re.compile(f"[0-9%].{NO_SPACE}?[0-9]|[0-9A-Za-z].{NO_SPACE}?[A-Za-z]")


@dataclass
class Fonts:
    """What a document's pages have shown of its fonts so far."""

    of_words: set[bytes] = field(default_factory=set)  # they have set a whole line, or true digits
    of_signs: set[bytes] = field(default_factory=set)  # they have given a wrong character
    plain_boxes: set[tuple[int, int, int]] = field(default_factory=set)  # of odd runs that proved to be plain text
    _signs: dict[tuple[bytes, str, float, float], str] = field(default_factory=dict)

    def is_trusted(self, font: bytes) -> bool:
        return font in self.of_words or _is_named_for_text(font)

    def true_text(self, characters: Characters, run: range) -> str:
        """A run's text, with each sign as it is printed."""
        text = characters.spaced(run.start, run.stop)
        unreadable = set() if text.isprintable() else set(UNREADABLE.findall(text))
        if len(run) > 6 and not unreadable:
            return text
        is_trusted = self.is_trusted(characters.font(run.start))
        if len(unreadable) > (1 if is_trusted else 3) or (is_trusted and not unreadable):  # letters, mapped or not
            return text
        return "".join(
            self._sign(characters, run, index)
            if UNREADABLE.match(claimed) or (not is_trusted and _DOUBTFUL.match(claimed))
            else characters.spaced(index, index + 1)
            for index, claimed in enumerate(characters.text[run.start : run.stop], run.start)
        )

    def _sign(self, characters: Characters, run: range, index: int) -> str:
        claimed, font = characters.text[index], characters.font(index)
        size, (left, bottom, right, top) = characters.size(index), characters.textpage.get_charbox(index)
        glyph = font, claimed, round((right - left) / size, 2), round((top - bottom) / size, 2)  # fonts share names
        if glyph not in self._signs:
            is_suspect = font in self.of_signs or bool(_SIGN_FONT.search(font))
            self._signs[glyph] = identify(characters, run, index, is_suspect)
            digits = {key[1] for key, sign in self._signs.items() if key[:2] == (font, sign) and sign.isdigit()}
            if len(digits) > 2 and not is_suspect:
                self.of_words.add(font)
        sign = self._signs[glyph]
        if len(sign) > 1 and not re.search("[a-z]", characters.text[max(0, index - 1) : index + 2]):
            return UNKNOWN  # a ligature stands in a word
        if sign not in (claimed, UNKNOWN) and claimed.isprintable():
            self.of_signs.add(font)
        if sign == "−" and index and _JOINED.match(characters.text, index - 1):  # a dash looks the same
            is_dash = characters.size(index - 1) == size and self.is_trusted(characters.font(index - 1))
            return "–" if is_dash else sign
        return sign


@lru_cache(1024)
def _is_named_for_text(font: bytes) -> bool:
    return bool(_TEXT_FONT.search(font)) and not _SIGN_FONT.search(font)
