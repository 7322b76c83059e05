"""`--sources`: find the passages that best match a question, by BM25, and put them into its prompt."""

import sqlite3
from collections.abc import Sequence
from typing import Self

from nexa_ds.errors import InputError
from nexa_ds.ingest.documents import Reading
from nexa_ds.ingest.excerpts import Passage, read_passages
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
    """The best passage comes last, next to the question, where a small model makes most of it."""
    return "\n\n".join([*(f"From {passage.paper}:\n{passage.text}" for passage in passages[::-1]), question])
