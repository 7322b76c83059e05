"""Tokenize documents in parallel, keeping their order."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import accumulate
from typing import TypeVar

import numpy as np

from nexa_ds.corpus.boundaries import UNTRAINED, BoundaryFinder
from nexa_ds.corpus.fields import Document
from nexa_ds.corpus.tokenizer import Tokenizer
from nexa_ds.errors import InputError, NexaError

Encoded = tuple[np.ndarray, np.ndarray]
Tag = TypeVar("Tag")


def token_dtype(tokenizer: Tokenizer) -> str:
    """Return the on-disk dtype of token ids: 16 bits if the vocabulary fits, or else 32."""
    return "<u2" if tokenizer.size <= 2**16 else "<u4"


class Encoder:
    """Turns documents into token ids, with their start and end tokens, and marks (boundaries and the loss mask)."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._boundaries = BoundaryFinder(tokenizer)
        self._start = np.array(tokenizer._start_ids, np.int64)
        vocabulary = tokenizer.backend.get_vocab()
        self._letters = np.array([vocabulary.get(chr(code), -1) for code in range(128)])

    def encode(self, documents: list[Document]) -> list[Encoded]:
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
                own = self._spell(document.text) if document.residues else self._without_end(next(encodings).ids)
                spans = [(self._start, True), (own, document.spans[0].trained)]
            if not (document.templated and spans[-1][0][-1:].tolist() == [tokenizer.end_id]):
                spans.append((np.array([tokenizer.end_id]), True))
            pieces += [own for own, _ in spans]
            flags += [0 if trained else UNTRAINED for _, trained in spans]
            lengths.append(sum(len(own) for own, _ in spans))
        ids, ends = np.concatenate(pieces), np.cumsum(lengths)[:-1]
        marks = self._boundaries.marks(ids) | np.repeat(np.array(flags, np.uint8), list(map(len, pieces)))
        marks[ends] &= UNTRAINED  # a document's first mark must not depend on its neighbour in the batch
        marks[0] &= UNTRAINED
        return list(zip(np.split(ids.astype(token_dtype(self._tokenizer)), ends), np.split(marks, ends), strict=True))

    def _conversation(self, document: Document) -> list[tuple[np.ndarray, bool]]:
        """Encode a conversation as one text, as a server does. Returns each span's ids, and whether it is trained."""
        spans = document.templated or document.spans
        backend = self._tokenizer._served if document.templated else self._tokenizer.backend
        encoding = backend.encode("".join(span.text for span in spans), add_special_tokens=False)
        # A token that lies across two spans goes with the trained one.
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        borders = zip(spans[:-1], accumulate(len(span.text) for span in spans), strict=False)
        cuts = [starts.searchsorted(at) if span.trained else ends.searchsorted(at, "right") for span, at in borders]
        parts = np.split(np.array(encoding.ids, np.int64), np.maximum.accumulate(cuts))
        parts = parts if document.templated else [self._without_end(part.tolist()) for part in parts]
        return [(part, span.trained) for part, span in zip(parts, spans, strict=True)]

    def _spell(self, text: str) -> np.ndarray:
        """Encode a biological sequence as one token per residue."""
        ids = self._letters[np.frombuffer(text.encode("ascii"), np.uint8)]
        if (ids < 0).any():
            missing = text[int(ids.argmin())]
            raise InputError(f"The tokenizer has no token for {missing!r} alone. Leave out --tokenizer to train one.")
        return ids

    def _without_end(self, listed: list[int]) -> np.ndarray:
        """Spell out any end token within a text: some vocabularies match it even when asked not to."""
        ids = np.array(listed, np.int64)
        for index in np.flatnonzero(ids == self._tokenizer.end_id)[::-1]:
            letters = [self._tokenizer.backend.token_to_id(letter) for letter in self._tokenizer.end_token]
            ids = np.concatenate([ids[:index], np.array([i for i in letters if i is not None], int), ids[index + 1 :]])
        return ids


_encoder: Encoder  # of a worker process


def encode_in_order(
    batches: Iterable[tuple[list[Document], Tag]], tokenizer: Tokenizer, workers: int
) -> Iterator[tuple[list[Encoded], Tag]]:
    """Tokenize batches in a process pool, and yield them in order. Only a few per worker are in memory at once."""
    waiting: deque[tuple[Future[list[Encoded]], Tag]] = deque()
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (Encoder(tokenizer), os.getpid()))
    try:
        for documents, tag in batches:
            waiting.append((pool.submit(_encode, documents), tag))
            if len(waiting) > 4 * workers:
                future, oldest = waiting.popleft()
                yield future.result(), oldest
        for future, oldest in waiting:
            yield future.result(), oldest
    except BrokenProcessPool as error:
        raise NexaError("A tokenizer process died, perhaps out of memory. Run again with fewer --workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(encoder: Encoder, parent: int) -> None:
    global _encoder
    _encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _encode(documents: list[Document]) -> list[Encoded]:
    return _encoder.encode(documents)
