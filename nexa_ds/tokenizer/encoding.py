"""Turn documents into token ids and marks.

A mark is one byte for each token. It holds the strength of the text boundary before the token, and a loss-mask bit.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer as Backend

from nexa_ds.errors import InputError
from nexa_ds.tokenizer.chat import Message, Span
from nexa_ds.tokenizer.tokenizer import PIECE_CHARS, Tokenizer, text_pieces

WORD, LINE, SENTENCE, PARAGRAPH, SECTION = 1, 2, 3, 4, 5
STRENGTH = 0x07
UNTRAINED = 0x80
Encoded = tuple[np.ndarray, np.ndarray]
_CONTEXT_TOKENS = 16  # a mark depends on no token further away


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


class Document(NamedTuple):
    """A record's text and domain. `residues` marks a biological sequence, encoded as one token per letter.

    A conversation has its `messages`, and `spans` in Nexa's chat format. `templated` has them in the model's own.
    """

    spans: tuple[Span, ...]
    domain: str
    residues: bool = False
    messages: tuple[Message, ...] = ()
    templated: tuple[Span, ...] = ()
    split: str = ""  # train, validation or test, if its data set says

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)


def token_dtype(tokenizer: Tokenizer) -> str:
    """Return the on-disk dtype of token ids: 16 bits if the vocabulary fits, or else 32."""
    return "<u2" if tokenizer.size <= 2**16 else "<u4"


class Encoder:
    """Turns documents into token ids, with their start and end tokens, and marks (boundaries and the loss mask)."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._boundaries = BoundaryFinder(tokenizer)
        self._start, self._end = np.array(tokenizer.start_ids, np.int64), np.array([tokenizer.end_id])
        vocabulary = tokenizer.backend.get_vocab()
        self._letters = np.array([vocabulary.get(chr(code), -1) for code in range(128)])

    def encode(self, documents: list[Document]) -> list[Encoded]:
        short = iter(self._encode_short([one for one in documents if not _is_long(one)]))
        return [self._encode_long(one) if _is_long(one) else next(short) for one in documents]

    def _encode_short(self, documents: list[Document]) -> list[Encoded]:
        if not documents:
            return []
        tokenizer = self._tokenizer
        texts = [one.text for one in documents if not one.residues and len(one.spans) == 1]
        encodings = iter(tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False))
        pieces, flags, lengths = [], [], []
        for document in documents:
            if len(document.spans) > 1:
                spans = self._conversation(document)
            else:
                own = self.spell(document.text) if document.residues else self._without_end(next(encodings).ids)
                spans = [(self._start, True), (own, document.spans[0].trained), (self._end, True)]
            pieces += [own for own, _ in spans]
            flags += [0 if trained else UNTRAINED for _, trained in spans]
            lengths.append(sum(len(own) for own, _ in spans))
        ids, ends = np.concatenate(pieces), np.cumsum(lengths)[:-1]
        marks = self._boundaries.marks(ids) | np.repeat(np.array(flags, np.uint8), list(map(len, pieces)))
        marks[ends] &= UNTRAINED  # a document's first mark must not depend on its neighbour in the batch
        marks[0] &= UNTRAINED
        return list(zip(np.split(ids.astype(token_dtype(self._tokenizer)), ends), np.split(marks, ends), strict=True))

    def _encode_long(self, document: Document) -> Encoded:
        """Encode a book piece by piece, so that only its ids and marks are held whole."""
        dtype, parts = token_dtype(self._tokenizer), list[np.ndarray]()
        for piece in text_pieces(document.text):
            parts.append((self.spell(piece) if document.residues else self._go_on(piece, bool(parts))).astype(dtype))
        ids = np.concatenate([self._start.astype(dtype), *parts, self._end.astype(dtype)])
        marks = np.zeros(len(ids), np.uint8)
        for start in range(0, len(ids), PIECE_CHARS):
            first = max(0, start - _CONTEXT_TOKENS)
            found = self._boundaries.marks(ids[first : start + PIECE_CHARS + _CONTEXT_TOKENS])
            marks[start : start + PIECE_CHARS] = found[start - first :][:PIECE_CHARS]
        marks[0] = 0
        return ids, marks

    def _go_on(self, piece: str, has_text_before: bool) -> np.ndarray:
        """Some tokenizers put a space before a text, so a later piece is encoded after a letter."""
        before = "" if not has_text_before else "a" if piece[0] == " " else "a\n"
        skipped, ids = self._tokenizer.encode(before), self._tokenizer.encode(before + piece)
        is_apart = ids[: len(skipped)] == skipped
        return self._without_end(ids[len(skipped) :] if is_apart else self._tokenizer.encode(piece))

    def _conversation(self, document: Document) -> list[tuple[np.ndarray, bool]]:
        """Encode a conversation as a server does. Returns each span's ids, and whether it is trained."""
        if document.templated:
            parts = self._as_one_text(document.templated, self._tokenizer.served)
            return parts + ([(self._end, parts[-1][1])] if parts[-1][0][-1:].tolist() != self._end.tolist() else [])
        size, parts = len(document.spans) if self._tokenizer.chat_template.ends_only_the_last else 2, []
        for start in range(0, len(document.spans), size):
            encoded = self._as_one_text(document.spans[start : start + size], self._tokenizer.backend)
            parts += [(self._without_end(ids.tolist()), trained) for ids, trained in encoded]
            parts.append((self._end, parts[-1][1]))
        return parts

    @staticmethod
    def _as_one_text(spans: Sequence[Span], backend: Backend) -> list[tuple[np.ndarray, bool]]:
        encoding = backend.encode("".join(span.text for span in spans), add_special_tokens=False)
        # A token that lies across two spans goes with the trained one.
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        borders = zip(spans[:-1], accumulate(len(span.text) for span in spans), strict=False)
        cuts = [starts.searchsorted(at) if span.trained else ends.searchsorted(at, "right") for span, at in borders]
        parts = np.split(np.array(encoding.ids, np.int64), np.maximum.accumulate(cuts))
        return [(part, span.trained) for part, span in zip(parts, spans, strict=True)]

    def spell(self, text: str) -> np.ndarray:
        """Encode a biological sequence as one token per residue."""
        ids = self._letters[np.frombuffer(text.encode("ascii"), np.uint8)]
        if (ids < 0).any():
            missing = text[int(ids.argmin())]
            raise InputError(
                f"The tokenizer has no token for {missing!r} alone, so it cannot spell a sequence. Use another."
            )
        return ids

    def _without_end(self, listed: list[int]) -> np.ndarray:
        """Spell out any end token within a text: some vocabularies match it even when asked not to."""
        ids = np.array(listed, np.int64)
        for index in np.flatnonzero(ids == self._tokenizer.end_id)[::-1]:
            letters = [self._tokenizer.backend.token_to_id(letter) for letter in self._tokenizer.end_token]
            ids = np.concatenate([ids[:index], np.array([i for i in letters if i is not None], int), ids[index + 1 :]])
        return ids


def _is_long(document: Document) -> bool:
    return len(document.spans) == 1 and len(document.spans[0].text) > PIECE_CHARS
