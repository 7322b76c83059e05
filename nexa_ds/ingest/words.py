"""Compare an answer with a text, word by word."""

import re
import unicodedata

_NUMBER = r"(?:(?<![\w)])-(?=\d))?\d+(?:[.,]\d+)*"
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # in Chinese and Japanese each character counts as a word
_INDIC = "\u0900-\u0963\u0980-\u0dff"  # their vowel signs are no letters to `re`
_WORD = re.compile(rf"{_NUMBER}|[<>≤≥{_UNSPACED}]|(?:[^\W\d_{_UNSPACED}]|[{_INDIC}])+")
# Ways to write one number: a dash as its sign, 1,000, .05 and 2.50. A power stays apart from its base.
_SPELLINGS = (
    (r"−|(?<!\S)–(?=\d)", "-"),
    (r"(?<=\d),(?=\d{3}(?!\d))", ""),
    (r"(?<![\w.)])\.(?=\d)", "0."),
    (r"(?<![\d.])(\d+)(?:\.0+|(\.\d*[1-9])0+)(?!\.?\d)", r"\1\2"),
    (r"(?<=[0-9])(?=[⁻⁰¹²³⁴-⁹])", " "),
)
_ARTICLES = ("a", "an", "the")
_COUNTING = """two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion"""
_IN_WORDS = dict(
    zip(_COUNTING.split(), map(str, [*range(2, 20), *range(20, 101, 10), 1000, 10**6, 10**9]), strict=True)
)


def words_of(text: str) -> list[str]:
    """The words, without case and punctuation. A number keeps its sign and its point, so 5 is not found in -2.5."""
    for pattern, plain in _SPELLINGS:
        text = re.sub(pattern, plain, text)
    return _WORD.findall(unicodedata.normalize("NFKC", text).replace("−", "-").casefold())


def numbers_in(text: str) -> set[str]:
    """Also those in English words, as digits. "One" is left out, since it is as often no number."""
    return {_IN_WORDS.get(word, word) for word in words_of(text) if word[-1].isdigit() or word in _IN_WORDS}


def holds(text: str, answer: str) -> bool:
    """Whether the text has the answer's words in a row, apart from articles. The A of "vitamin A" is none."""
    wanted, found = words_of(answer), words_of(text)
    articles = set(_ARTICLES) - set(wanted[-1:])
    wanted, found = ([word for word in words if word not in articles] for words in (wanted, found))
    return bool(wanted) and f" {' '.join(wanted)} " in f" {' '.join(found)} "
