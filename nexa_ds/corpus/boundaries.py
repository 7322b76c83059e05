"""Compute marks: one byte per token, holding the strength of the text boundary before it and a loss-mask bit."""

import numpy as np

from nexa_ds.corpus.tokenizer import Tokenizer

WORD, LINE, SENTENCE, PARAGRAPH, SECTION = 1, 2, 3, 4, 5
STRENGTH = 0x07
UNTRAINED = 0x80


class BoundaryFinder:
    """Finds word, line, sentence, paragraph and section boundaries from token ids, so encoding needs no offsets."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Decoded after a letter, since some decoders drop a leading space.
        letter = tokenizer.encode("a")
        pairs = tokenizer.backend.decode_batch([[*letter, token] for token in range(tokenizer.size)], False)
        skip = len(tokenizer.decode(letter))
        texts = [text[skip:] for text in pairs]
        self._spaced = np.array([text[:1].isspace() for text in texts])
        self._blank = np.array([text.isspace() for text in texts])
        self._newlines = np.array([min(2, text[len(text.rstrip()) :].count("\n")) for text in texts], np.uint8)
        self._stop = np.array([text.rstrip("\"')]*”’").endswith((".", "!", "?", "。")) for text in texts])
        self._hash = np.array([text.startswith("#") for text in texts])
        self._commands = [tokenizer.encode(f"\\{name}") for name in ("chapter", "section", "subsection")]

    def marks(self, ids: np.ndarray) -> np.ndarray:
        """Return the strength of the boundary before each token, or 0 for none."""
        newlines, blank, spaced = self._newlines[ids], self._blank[ids], self._spaced[ids]
        newlines[1:] += newlines[:-1] * blank[1:]
        before = _shifted(newlines) * ~blank  # line ends directly before each token
        after_stop = _shifted(self._stop[ids])
        marks = spaced.astype(np.uint8) * WORD
        marks[before > 0] = LINE
        marks[(after_stop & spaced & ~blank) | ((before > 0) & _shifted(after_stop))] = SENTENCE
        marks[before > 1] = PARAGRAPH
        starts = np.flatnonzero(before)
        marks[starts[self._hash[ids[starts]]]] = SECTION
        for command in self._commands:
            following = ids.take(starts[:, None] + np.arange(len(command)), mode="clip")
            marks[starts[(following == command).all(1)]] = SECTION
        return marks


def _shifted(values: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(1, values.dtype), values[:-1]])
