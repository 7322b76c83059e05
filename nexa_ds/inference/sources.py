"""`--sources`: find the passages that best match a question, by BM25, and put them into its prompt."""

import sqlite3
from collections.abc import Sequence
from typing import Self

from nexa_ds.errors import InputError
from nexa_ds.ingest.documents import Reading
from nexa_ds.ingest.excerpts import Passage, read_passages, sentences_of
from nexa_ds.terminal import say

_SHOWN = 2  # passages
_MOST_TERMS = 256
_COMMON = "a an and are as at be by did do does for from how in is it of on or that the to was were what which who with"


class Sources:
    """An index in SQLite's FTS5, which stems English words."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self._passages, self._index = passages, sqlite3.connect(":memory:")
        self._index.execute("CREATE VIRTUAL TABLE passages USING fts5(text, tokenize='porter unicode61', content='')")
        texts = (f"{passage.title}\n{passage.text}" for passage in passages)
        self._index.executemany("INSERT INTO passages (rowid, text) VALUES (?, ?)", enumerate(texts))

    @classmethod
    def read(cls, inputs: Sequence[str]) -> Self:
        try:
            return cls(read_passages(inputs, Reading(), say))
        except InputError as error:
            if " --" not in str(error):
                raise
            raise InputError(
                f"{error} That flag is for `nexa prepare`. Give --sources the corpus that it writes."
            ) from None

    def search(self, question: str) -> list[Passage]:
        """The best first. There are none if the question shares only common words with the papers."""
        terms = dict.fromkeys("".join(letter if letter.isalnum() else " " for letter in question.lower()).split())
        telling = [term for term in terms if term not in _COMMON.split()]
        query = " OR ".join(f'"{term}"' for term in telling[:_MOST_TERMS]) or '""'
        found = self._index.execute(
            "SELECT rowid FROM passages WHERE passages MATCH ? ORDER BY rank, rowid LIMIT ?", (query, _SHOWN)
        )
        return [self._passages[index] for (index,) in found]


def with_passages(question: str, passages: Sequence[Passage]) -> str:
    """The best passage comes last, and then its closest sentence, since a small model makes most of what is near."""
    shown = [f"From {passage.paper}:\n{passage.text}" for passage in passages[::-1]]
    return "\n\n".join([*shown, with_closest(question, passages[0]) if passages else question])


def with_closest(question: str, passage: Passage) -> str:
    sentence = closest_sentence(question, passage)
    return f"The closest sentence: {sentence}\n\n{question}" if sentence else question


def closest_sentence(question: str, passage: Passage) -> str:
    """By BM25 among the passage's sentences, or "" if only its title or a heading matches."""
    sentences = (text for text in sentences_of(passage.text) if not text.startswith("#"))
    found = Sources([passage._replace(title="", text=text) for text in sentences]).search(question)
    return found[0].text if found else ""
