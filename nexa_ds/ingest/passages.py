"""Choose passages to hold out of long documents, so that a small corpus has validation text and loses no paper.

A passage begins at the sentence that holds a randomly drawn run of words. The draw is a hash of those words, so the
same passages are chosen whatever the tokenizer, and mostly when files are added or removed. Where another document has
the same passage, it is held out of that one too.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nexa_ds.corpus.blocks import concatenated_ranges
from nexa_ds.corpus.sketches import GRAM_WORDS, Sketches, gram_hashes, sketch_words, uniform, word_hashes_of
from nexa_ds.tokenizer.encoding import SENTENCE, STRENGTH, Encoded
from nexa_ds.tokenizer.tokenizer import Tokenizer

LONG_WORDS = 250  # a document of this length gives passages
_PASSAGE_WORDS = 100
_LONGEST_SENTENCE = 80  # in words. A longer one may be cut between any two
_RUN_WORDS = 8  # shorter than a gram, to find a passage in a copy whose formulas are written differently
_COPY_WORDS, _GAP_WORDS = 20, 30  # a copy is this long, and has no longer stretch that differs
_MOST_COPIES = 8  # text that comes more often is boilerplate


class Cut(NamedTuple):
    """A document without its held-out passages, and then each of those. `sketches` is in the same order."""

    pieces: list[Encoded]
    sketches: Sketches


class LongDocuments:
    """Documents as one row of sentences, of which some get held out."""

    def __init__(self, documents: Sequence[Encoded], domains: Sequence[int], tokenizer: Tokenizer) -> None:
        self._documents, self._domains, self._start = documents, np.array(domains), len(tokenizer.start_ids)
        self._cuts, words, counts = zip(*(_sentences(*one, tokenizer) for one in documents), strict=True)
        self._words, self._counts = np.concatenate(words), np.concatenate(counts)
        self._edges = np.append(0, self._counts.cumsum())  # each sentence's first word
        self._firsts = np.cumsum([0, *map(len, counts)])  # each document's first sentence
        self._owners = np.arange(len(documents)).repeat(list(map(len, counts)))  # each sentence's document
        self._lengths = np.array(list(map(len, words)))
        self._runs = gram_hashes(self._words, _RUN_WORDS)
        self._order = self._runs.argsort()
        self._sorted_runs = self._runs[self._order]
        self._is_held = np.zeros(len(self._counts), bool)

    def hold_out(self, fraction: float, is_trained_elsewhere: Callable[[Sketches], np.ndarray]) -> dict[int, Cut]:
        """Hold out about `fraction` of each domain's words. Returns the documents that were cut, by their index."""
        draws, word_domains = uniform(self._runs), self._domains.repeat(self._lengths)[: len(self._runs)]
        drawn = fraction / _PASSAGE_WORDS
        few = np.flatnonzero(draws < max(8 * drawn, 0.01))
        candidates = []
        for domain in np.unique(self._domains).tolist():
            wanted = fraction * self._lengths[self._domains == domain].sum()
            own = few[word_domains[few] == domain]
            own = own[np.sort(np.unique(self._runs[own], return_index=True)[1])]
            for word in own[draws[own].argsort()][: 50 + int(8 * wanted / _PASSAGE_WORDS)].tolist():
                candidates.append((domain, wanted, draws[word], self._passage_at(word)))
        is_trained = is_trained_elsewhere(sketch_words([self._words_of(passage) for *_, passage in candidates]))
        held = dict.fromkeys(self._domains.tolist(), 0)
        for (domain, wanted, draw, passage), is_unfit in zip(candidates, is_trained, strict=True):
            is_needed = draw < drawn or held[domain] < wanted / 2
            if is_needed and not is_unfit and self._hold(passage):
                held[domain] += len(self._words_of(passage))
        return {index: self._cut(index) for index in np.unique(self._owners[self._is_held]).tolist()}

    def _passage_at(self, word: int) -> range:
        first = int(self._sentence_of(word))
        owner = self._owners[first]
        length = min(_PASSAGE_WORDS, self._lengths[owner] // 5)
        return range(first, min(self._edges.searchsorted(self._edges[first] + length), self._firsts[owner + 1]))

    def _hold(self, passage: range) -> bool:
        """Hold a passage out with its copies, unless some of it would still be trained on."""
        if not _COPY_WORDS <= len(self._words_of(passage)) <= 4 * _PASSAGE_WORDS:
            return False
        sentences = np.array(passage)
        if (matches := self._matches(sentences)) is None:
            return False
        for copy in np.split(matches, np.flatnonzero(np.diff(matches) > _GAP_WORDS) + 1):
            if (stop := copy[-1] + _RUN_WORDS) - copy[0] >= _COPY_WORDS:
                touched, shared = np.unique(self._sentence_of(np.arange(copy[0], stop)), return_counts=True)
                copied = touched[(shared >= _RUN_WORDS) | (2 * shared >= self._counts[touched])]
                sentences = np.union1d(sentences, np.arange(copied[0], copied[-1] + 1))
        if (matches := self._matches(sentences)) is None:
            return False
        is_held = self._is_held.copy()
        is_held[sentences] = True
        left = matches[~is_held[self._sentence_of(matches)] & ~is_held[self._sentence_of(matches + _RUN_WORDS - 1)]]
        in_a_row = GRAM_WORDS - _RUN_WORDS
        if (left[in_a_row:] - left[:-in_a_row] == in_a_row).any():
            return False
        for owner in np.unique(self._owners[sentences]):
            own = slice(self._firsts[owner], self._firsts[owner + 1])
            if 2 * self._counts[own][is_held[own]].sum() > self._lengths[owner]:
                return False
        self._is_held = is_held
        return True

    def _matches(self, sentences: np.ndarray) -> np.ndarray | None:
        """Where the runs of words in these sentences stand in any document, in order. None if in too many places."""
        words = concatenated_ranges(self._edges[sentences], self._counts[sentences])
        whole = words[: 1 - _RUN_WORDS][words[_RUN_WORDS - 1 :] - words[: 1 - _RUN_WORDS] == _RUN_WORDS - 1]
        runs = np.unique(self._runs[whole])
        firsts, stops = (self._sorted_runs.searchsorted(runs, side) for side in ("left", "right"))
        if (stops - firsts).sum() > _MOST_COPIES * len(runs):
            return None
        return np.sort(self._order[concatenated_ranges(firsts, stops - firsts)])

    def _cut(self, index: int) -> Cut:
        (tokens, marks), cuts, first = self._documents[index], self._cuts[index], self._firsts[index]
        is_held = self._is_held[first : self._firsts[index + 1]]
        passages = np.flatnonzero(np.diff(is_held, prepend=False, append=False)).reshape(-1, 2).tolist()
        stays = np.ones(len(tokens), bool)
        pieces = []
        for start, stop in passages:
            stays[cuts[start] : cuts[stop]] = False
            taken = np.r_[: self._start, cuts[start] : cuts[stop], -1]  # with the start and end tokens
            pieces.append((tokens[taken], np.append(np.uint8(0), marks[taken[1:]])))
        own = np.flatnonzero(~is_held) + first
        rest = self._words[concatenated_ranges(self._edges[own], self._counts[own])]
        words = [self._words_of(range(first + start, first + stop)) for start, stop in passages]
        return Cut([(tokens[stays], marks[stays]), *pieces], sketch_words([rest, *words]))

    def _words_of(self, sentences: range) -> np.ndarray:
        return self._words[self._edges[sentences.start] : self._edges[sentences.stop]]

    def _sentence_of(self, words: np.ndarray | int) -> np.ndarray:
        return np.asarray(self._edges.searchsorted(words, "right") - 1)


def _sentences(tokens: np.ndarray, marks: np.ndarray, tokenizer: Tokenizer) -> tuple[np.ndarray, ...]:
    """The tokens at which a document can be cut, its word hashes, and the number of words between two cuts."""
    start, end, strengths, ids = len(tokenizer.start_ids), len(tokens) - 1, marks & STRENGTH, tokens.tolist()
    may_cut = strengths >= SENTENCE

    def split() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        cuts = np.r_[start, np.flatnonzero(may_cut[start + 1 : end]) + start + 1, end]
        texts = (tokenizer.backend.decode(ids[first:stop], False) for first, stop in pairwise(cuts.tolist()))
        return cuts, *word_hashes_of(texts)

    cuts, words, counts = split()
    if not (too_long := np.flatnonzero(counts > _LONGEST_SENTENCE)).size:
        return cuts, words, counts
    inside = concatenated_ranges(cuts[too_long], np.diff(cuts)[too_long])
    may_cut[inside] |= strengths[inside] > 0
    return split()
