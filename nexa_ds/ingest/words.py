"""Compare an answer with a text, word by word."""

import re
import unicodedata

_NUMBER = r"(?:(?<![\w)])-(?=\d))?\d+(?:[.,]\d+)*"
_ARTICLES = ("a", "an", "the")


def words_of(text: str) -> list[str]:
    """The words, without case and punctuation. A number keeps its sign and its point, so 5 is not found in -2.5."""
    plain = unicodedata.normalize("NFKC", text.replace("−", "-")).casefold()
    return re.findall(rf"{_NUMBER}|[^\W\d_]+", re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", plain))


def numbers_in(text: str) -> set[str]:
    return {word for word in words_of(text) if word[-1].isdigit()}


def holds(text: str, answer: str) -> bool:
    """Whether the text has the answer's words in a row. Articles count only if the answer is nothing else."""
    wanted, found = words_of(answer), words_of(text)
    if set(wanted) - set(_ARTICLES):
        wanted, found = ([word for word in words if word not in _ARTICLES] for words in (wanted, found))
    return bool(wanted) and f" {' '.join(wanted)} " in f" {' '.join(found)} "
