"""Made-up papers in which no run of words comes twice by chance, their twins, and a count of what two texts share."""

import random
import re
import textwrap

from papers import JATS, LATEX

VOCABULARY = [
    first + second for first in "ba ko mi tu re sa no li da pe".split() for second in "n l ra to s mu".split()
]


def paragraphs(seed, count=8):
    """Each has about 55 words."""
    rng = random.Random(seed)

    def sentence():
        return " ".join(rng.choices(VOCABULARY, k=rng.randint(7, 15))).capitalize() + "."

    return [" ".join(sentence() for _ in range(5)) for _ in range(count)]


def paper(seed, count=8):
    return "\n\n".join(paragraphs(seed, count))


def with_header(text):
    return "txt", f"Preprint, second version, posted on 3 March with a new acknowledgement.\n\n{text}"


def rewrapped(text):
    return "md", "\r\n\r\n".join("\r\n".join(textwrap.wrap(one, 47)) for one in text.split("\n\n"))


def as_latex(text):
    return "tex", LATEX % ("\\title{A study}", text)


def as_jats(text):
    return "nxml", JATS % ("A study", "".join(f"<p>{one}</p>" for one in text.split("\n\n")))


TWINS = (with_header, rewrapped, as_latex, as_jats)


def sequences(texts):
    """Every run of 13 words."""
    each = (re.findall(r"[a-z]+", text.lower()) for text in texts)
    return [tuple(words[start : start + 13]) for words in each for start in range(len(words) - 12)]


def trained_share(scored, trained):
    """The share of the runs of 13 words in the texts `scored` that lie in the texts `trained`."""
    known, own = set(sequences(trained)), sequences(scored)
    assert own
    return sum(one in known for one in own) / len(own)
