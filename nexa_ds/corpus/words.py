"""Hash a text's words and runs of words, whatever their case, punctuation, line breaks and line numbers."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import pairwise
from zlib import crc32

import numpy as np

from nexa_ds.corpus.tokenizer import _pieces

_ODD = np.uint64(0x9E3779B97F4A7C15)
_FOLDED = bytes(ord(chr(code).lower()) if chr(code).isalnum() or code > 127 else 32 for code in range(128))
_FOLDED += bytes(range(128, 256))
_LINE_NUMBER = re.compile(r"\n[ \t]*(\d{1,6})(?=\s|$)")
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")


def word_hashes(text: str) -> np.ndarray:
    """A word is a run of letters and digits, or one Chinese or Japanese character. Apostrophes do not part it."""
    return np.concatenate([word_hashes_of([piece])[0] for piece in _pieces(text)])


def word_hashes_of(texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """The word hashes of many short texts, end to end, and the number that each text has."""
    texts = list(texts)
    if _has_line_numbers("".join(texts)):
        texts = [_LINE_NUMBER.sub("\n", f"\n{text}") for text in texts]
    words: list[bytes] = []
    ends = [0]
    for text in texts:
        plain = text if text.isascii() else _BEYOND_ASCII.sub(_folded, unicodedata.normalize("NFC", text))
        words += plain.encode().translate(_FOLDED, b"'").split()
        ends.append(len(words))
    return np.fromiter(map(crc32, words), np.uint32, len(words)), np.diff(ends)


def gram_hashes(words: np.ndarray, length: int) -> np.ndarray:
    """A 64-bit hash of each run of `length` words."""
    grams = np.ones(max(0, len(words) - length + 1), np.uint64)
    wide = words.astype(np.uint64)
    for offset in range(length):
        grams += wide[offset : offset + len(grams)]
        grams *= _ODD
    return grams


def _folded(run: re.Match[str]) -> str:
    text = unicodedata.normalize("NFKC", re.sub("[’‘ʼ\xad]", "", run[0])).casefold()
    return re.sub("[\u3040-\u30ff\u3400-\u9fff]", r" \g<0> ", re.sub(r"\W", " ", text))


def _has_line_numbers(text: str) -> bool:
    """Whether most lines begin with a number that counts up, as in a manuscript for review, and go on with words."""
    numbers = list(map(int, _LINE_NUMBER.findall(text)))
    in_order = sum(second == first + 1 for first, second in pairwise(numbers))
    return in_order >= max(3, text.count("\n") / 3) and text.count(" ") > 4 * in_order
