"""The signs of Symbol and other fonts that stand outside Unicode, as Word and HTML store them."""

import re

from nexa_ds.ingest.streams import UNKNOWN

_SYMBOL_ROWS = {
    0x20: " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼",
    0xA0: " ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑",
    0xF1: "⟩∫",
}
_SYMBOL = {code: sign for first, row in _SYMBOL_ROWS.items() for code, sign in enumerate(row, first)}
_PICTURE_FONTS = re.compile(r"(?i)wingdings|webdings|.*dingbats|mt extra")


def in_unicode(text: str, font: str) -> str:
    """Symbol fonts store a sign as a byte, or as that byte plus U+F000. One that cannot be told becomes `UNKNOWN`."""
    if font.lower() in ("symbol", "symbolmt", "symbol mt"):
        text = re.sub("[!-\xff\uf020-\uf0ff]", lambda sign: _SYMBOL.get(ord(sign[0]) % 256, UNKNOWN), text)
    elif _PICTURE_FONTS.match(font):
        text = re.sub("[!-\xff]", UNKNOWN, text)
    return re.sub("[\ue000-\uf8ff]", UNKNOWN, text.replace("\uf020", " "))
