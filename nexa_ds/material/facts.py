"""The units that a study teaches, and cues for them, which need no writer.

A fact is a sentence, or a clause of a long one, in the paper's own words. A cue is a few of its words in the shape of a
question. Answering many different cues with the fact teaches a model to find it from whichever words a person uses.
"""

import random
from collections.abc import Iterator
from typing import NamedTuple

from nexa_ds.ingest.excerpts import Passage, sentences_of
from nexa_ds.keys import key64

_FEWEST_WORDS, _MOST_WORDS = 4, 26  # so that a fact fits a short reply
_JOINTS = ("and", "but", "which", "while", "where", "whereas", "although", "because")
_OPENINGS = (
    *("What", "What is", "What was", "What are", "What does", "What did", "What type of"),
    *("Which", "Who", "When did", "Where", "How many", "How", "Why"),
)


class Fact(NamedTuple):
    """`nearby` is the whole sentence of a clause, or the sentence before, which may name the subject."""

    passage: Passage
    text: str
    nearby: str
    sentence: str

    @property
    def reply(self) -> str:
        """With an ellipsis where its sentence goes on. One before a clause would draw a greedy reply to all clauses."""
        return self.text if self.sentence.endswith(self.text) else f"{self.text} …"


def facts_of(passage: Passage) -> Iterator[Fact]:
    before = header = ""
    for sentence in sentences_of(passage.text):
        is_row = sentence.startswith("|")
        header = (header or sentence) if is_row else ""
        if len(_words(sentence)) >= _FEWEST_WORDS and not sentence.startswith("#") and sentence != passage.title:
            clauses = [" ".join(words) for words in _clauses(sentence.split())]
            for clause in clauses:
                yield Fact(passage, clause, header or (sentence if clauses[1:] else before), " ".join(clauses))
        before = sentence


def _clauses(words: list[str]) -> list[list[str]]:
    """Cut near the middle, at punctuation or before a conjunction if there is any."""
    if len(words) <= _MOST_WORDS:
        return [words]

    def merit(at: int) -> float:
        pause = {";": 3, ":": 3, "|": 3, ",": 2}.get(words[at - 1][-1], 0) + (words[at] in _JOINTS)
        return pause - 5 * abs(at / len(words) - 0.5)

    cut = max(range(_FEWEST_WORDS + 1, len(words) - _FEWEST_WORDS), key=merit)
    return _clauses(words[:cut]) + _clauses(words[cut:])


def cue_for(fact: Fact, number: int) -> str:
    """Some of the fact's words, in a row or scattered, at times with the title or a few words from nearby."""
    chance = random.Random(key64(fact.passage.id, fact.text, number))
    words, nearby = _words(fact.text), _words(fact.nearby)
    if chance.random() < 0.5:
        length = min(len(words), chance.randint(5, 12))
        first = chance.randint(0, len(words) - length)
        chosen = [word for word in words[first : first + length] if chance.random() < 0.8]
    else:
        places = chance.sample(range(len(words)), min(len(words), chance.randint(4, 8)))
        chosen = [words[place] for place in sorted(places)]
    if chance.random() < 0.5:  # a question often turns its sentence around
        turn = chance.randint(0, len(chosen))
        chosen = chosen[turn:] + chosen[:turn]
    for context, share in ((nearby, 0.4), (_words(fact.passage.title), 0.35)):
        if context and chance.random() < share:
            first = chance.randint(0, max(0, len(context) - 3))
            chosen.insert(chance.randint(0, len(chosen)), " ".join(context[first : first + 3]))
    return f"{chance.choice(_OPENINGS)} {' '.join(chosen)}?"


def _words(text: str) -> list[str]:
    words = (word.rstrip('.,;:)"”').lstrip('("“') for word in text.split())
    return [word for word in words if any(letter.isalnum() for letter in word)]
