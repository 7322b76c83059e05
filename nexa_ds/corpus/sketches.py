"""Tell whether a text was trained on, from a small sketch of each document.

A sketch is an id and some grams: hashes of runs of 13 words. Of every 8 grams in a row the lowest is kept (winnowing,
Schleimer et al., 2003), so two texts that share 20 words in a row always share a gram. Neither ids nor grams depend on
a file's name, format, line breaks or tokenizer. Corpora store them, so they are computed alike in every release.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import pairwise
from typing import NamedTuple
from zlib import crc32

import numpy as np
from xxhash import xxh3_64_intdigest

from nexa_ds.tokenizer.encoding import Document
from nexa_ds.tokenizer.tokenizer import text_pieces

GRAM_WORDS = 13
ALL = 2**64 - 1
_WINDOW = 8
_KEPT_SHARE = 2 / (_WINDOW + 1)
_SEQUENCE_LETTERS = 20  # a sequence has no words, so each run of this many letters stands for one
ID_BITS = 48  # ids are lower than nearly all grams, so a sample of the lowest hashes holds them first
MOST_TRAINED = 0.04  # of a validation text's grams, or of a benchmark's questions
_ODD = np.uint64(0x9E3779B97F4A7C15)
_FOLDED = bytes(ord(chr(code).lower()) if chr(code).isalnum() or code > 127 else 32 for code in range(128))
_FOLDED += bytes(range(128, 256))
_LINE_NUMBER = re.compile(r"\n[ \t]*(\d{1,6})(?=\s|$)")
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")


class Hashes(NamedTuple):
    """Ids and grams of trained text. With a `limit`, they are a sample: all those up to it."""

    values: np.ndarray
    limit: int = ALL


class Sketches(NamedTuple):
    """The sketches of several documents. `grams` holds theirs end to end, `counts` of each."""

    ids: np.ndarray
    counts: np.ndarray
    grams: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["Sketches"]) -> "Sketches":
        empty = cls(np.zeros(0, np.uint64), np.zeros(0, np.int64), np.zeros(0, np.uint64))
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    @property
    def owners(self) -> np.ndarray:
        """Each gram's document."""
        return np.arange(len(self.ids)).repeat(self.counts)

    def where(self, chosen: np.ndarray) -> "Sketches":
        return Sketches(self.ids[chosen], self.counts[chosen], self.grams[chosen.repeat(self.counts)])

    def hashes(self) -> Hashes:
        return Hashes(np.concatenate([self.ids, self.grams]))

    def draws(self) -> np.ndarray:
        """A random number from 0 to 1 for each document. It follows the lowest gram, which near-copies mostly share."""
        keys, has_grams = self.ids.copy(), self.counts > 0
        keys[has_grams] = np.minimum.reduceat(self.grams, (self.counts.cumsum() - self.counts)[has_grams])
        return uniform(keys)


class Overlap:
    """How much of each of some documents lies in the trained text that has been added so far."""

    def __init__(self, documents: Sketches) -> None:
        self._documents = documents
        self._wanted, self._places = np.unique(documents.hashes().values, return_inverse=True)
        self.weights = np.zeros(len(self._wanted), np.float32)  # how many grams each match stands for

    def add(self, trained: Iterable[Hashes]) -> "Overlap":
        for values, limit in trained if len(self._wanted) else ():
            values = np.sort(values)  # which makes the search many times faster
            places = self._wanted.searchsorted(values).clip(max=len(self._wanted) - 1)
            found = places[self._wanted[places] == values]
            self.weights[found] = np.maximum(self.weights[found], max(1, _KEPT_SHARE * ALL / limit))
        return self

    def copy(self) -> "Overlap":
        other = copy(self)
        other.weights = self.weights.copy()
        return other

    def trained(self) -> np.ndarray:
        """Whether each document was trained on: itself, or too much of its text for it to count as held out."""
        ids, counts, _ = self._documents
        own, grams = np.split(self.weights[self._places], [len(ids)])
        return (own > 0) | (np.bincount(self._documents.owners, grams, len(ids)) > MOST_TRAINED * counts)


def sketch(documents: Sequence[Document]) -> tuple[Sketches, np.ndarray]:
    """Also returns each document's number of words, or 0 for a conversation or a sequence, which is never cut."""
    ids, compared, lengths = [], [], []
    for document in documents:
        text, length = document.text, 0
        if document.messages:  # many may share a prompt, and only the replies are learned and scored
            turns = (message["content"] for message in document.messages if message["role"] != "system")
            ids.append(id_of(word_hashes("\n".join(turns)).tobytes()))
            compared.append(word_hashes("\n".join(span.text for span in document.spans if span.trained)))
        elif text.isascii() and len(text.split(maxsplit=1)) == 1:  # a sequence, a molecule or a formula
            letters = text.strip().encode()
            ids.append(id_of(letters))
            compared.append(gram_hashes(np.frombuffer(letters, np.uint8), _SEQUENCE_LETTERS))
        else:
            compared.append(words := word_hashes(text))
            ids.append(id_of(words.tobytes() or text.encode()))
            length = len(words)
        lengths.append(length)
    return Sketches(np.array(ids, np.uint64), *_winnowed(compared)), np.array(lengths, np.int64)


def sketch_words(texts: Sequence[np.ndarray]) -> Sketches:
    """The sketches of plain texts, from their word hashes."""
    return Sketches(np.array([id_of(words.tobytes()) for words in texts], np.uint64), *_winnowed(texts))


def id_of(content: bytes) -> int:
    return xxh3_64_intdigest(content) >> (64 - ID_BITS)


def limit_for(grams: int, most: int) -> int:
    """The limit that about `most` of so many grams stay under."""
    return ALL if grams <= most else int(ALL * _KEPT_SHARE * most / grams)


def uniform(hashes: np.ndarray) -> np.ndarray:
    """Spread hashes evenly from 0 to 1, even if they were chosen for being low."""
    mixed = (hashes ^ (hashes >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed >> np.uint64(11)) / 2**53


def _winnowed(texts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each text's number of kept grams, and those grams. All texts go through NumPy at once, for speed."""
    lengths = np.array([len(words) for words in texts], np.int64)
    padding = np.zeros(GRAM_WORDS + _WINDOW, np.uint64)
    grams = gram_hashes(np.concatenate([*texts, padding]), GRAM_WORDS)
    words_left = lengths.cumsum().repeat(lengths) - np.arange(lengths.sum())
    grams[: len(words_left)][words_left < GRAM_WORDS] = ALL  # these run into the next text
    lowest = grams
    for step in (1, 2, 4):  # in the end, the lowest of the window that begins at each gram
        lowest = np.minimum(lowest[:-step], lowest[step:])
    lowest = lowest[: len(words_left)]
    is_first = words_left == lengths.repeat(lengths)
    is_new = (words_left >= GRAM_WORDS + _WINDOW - 1) & (lowest != np.roll(lowest, 1))
    kept = is_new | (is_first & (words_left >= GRAM_WORDS))
    return np.bincount(np.arange(len(texts)).repeat(lengths)[kept], minlength=len(texts)), lowest[kept]


def word_hashes(text: str) -> np.ndarray:
    """A word is a run of letters and digits, or one Chinese or Japanese character. Apostrophes do not part it."""
    return np.concatenate([word_hashes_of([piece])[0] for piece in text_pieces(text)])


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
